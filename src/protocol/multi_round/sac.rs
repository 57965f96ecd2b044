//! Self-Anchored Consensus (arXiv 2605.09076): each agent filters its neighbours by its own scores.

use futures::future::try_join_all;

use super::{GRAPH_RNG_LABEL, MAX_ROUNDS};
use crate::engine::EngineError;
use crate::protocol::graph::{Graph, MAX_CHECKED_NODES, Shape};
use crate::protocol::{Claim, Needs, Panel, Rules, Ruling};
use crate::util::{Seed, SpecReader};

const OWN_ANSWER_PREFIX: &str = "Your earlier answer: ";
const NEIGHBOUR_ANSWERS_HEADER: &str = "Other agents' answers, each with your own rating of it from 0 to 1:";
const REVISION_INSTRUCTION: &str = "Solve the problem again, and keep or change your answer.";

pub struct Sac {
    graph: Graph,
    /// F in the paper: the maximum number of neighbours that an agent drops per round.
    fault_tolerance: usize,
    round_count: usize,
    /// The sampling temperature of revisions.
    temperature: f32,
    warning: Option<String>,
}

impl Rules for Sac {
    const NAME: &'static str = "sac";
    const WORDING: &'static [&'static str] =
        &[OWN_ANSWER_PREFIX, NEIGHBOUR_ANSWERS_HEADER, REVISION_INSTRUCTION];

    fn new(settings: &mut SpecReader, agent_count: usize, seed: Seed) -> Result<Self, String> {
        let fault_tolerance = settings.within("f", agent_count.div_ceil(2) - 1, 0..=agent_count - 1)?;
        let shape = settings.get("graph", Shape::Complete)?;
        let graph = Graph::new(shape, agent_count, fault_tolerance + 1, seed.with(GRAPH_RNG_LABEL));
        Ok(Self {
            fault_tolerance,
            round_count: settings.within("rounds", 6, 1..=MAX_ROUNDS)?,
            temperature: settings.within("temperature", 0.1, 0.0..=10.0)?,
            warning: check_robustness(&graph, shape, agent_count, fault_tolerance),
            graph,
        })
    }

    async fn deliberate(&self, panel: &Panel<'_>) -> Result<Ruling, EngineError> {
        let mut claims = panel.answer_alone().await?;
        for _ in 0..self.round_count {
            let scores = panel.rate_answers(&self.graph, &claims).await?;
            let revise = async |(agent_index, claim): (usize, &Claim)| {
                let Some(prompt) = self.build_revision_prompt(agent_index, &claims, &scores[agent_index])
                else {
                    return Ok(claim.clone());
                };
                panel.answer_again(agent_index, claim, &prompt, Some(self.temperature)).await
            };
            let revised = try_join_all(claims.iter().enumerate().map(revise)).await?;
            let note = format!(
                "Each agent drops up to {} of the neighbours that it rates below itself, and answers again.",
                self.fault_tolerance
            );
            claims = panel.close_round(&self.graph, revised, scores, note);
        }
        Ok(Ruling::Plurality)
    }

    fn needs(&self) -> Needs {
        Needs { further_replies: self.round_count, caveat: self.warning.clone(), ..Needs::default() }
    }
}

impl Sac {
    /// Lists the retained neighbours' answers by descending score. `None` if no answer is retained.
    fn build_revision_prompt(
        &self,
        agent_index: usize,
        claims: &[Claim],
        scores: &[Option<f32>],
    ) -> Option<String> {
        let own_score = scores[agent_index]?;
        let neighbours = self.graph.neighbours(agent_index).into_iter();
        let mut retained: Vec<_> =
            neighbours.filter_map(|index| Some((scores[index]?, claims[index].answer()))).collect();
        retained.sort_by(|left, right| right.0.total_cmp(&left.0).then(left.1.cmp(&right.1)));
        let lower_count = retained.iter().filter(|(score, _)| *score < own_score).count();
        retained.truncate(retained.len() - lower_count.min(self.fault_tolerance));

        let neighbour_lines: String = retained
            .iter()
            .filter_map(|&(score, answer)| Some(format!("- {} ({score:.2})\n", answer?)))
            .collect();
        let own_answer = claims[agent_index].answer();
        let own_line = own_answer.map(|answer| format!("{OWN_ANSWER_PREFIX}{answer}\n")).unwrap_or_default();
        (!neighbour_lines.is_empty())
            .then(|| format!("{own_line}{NEIGHBOUR_ANSWERS_HEADER}\n{neighbour_lines}{REVISION_INSTRUCTION}"))
    }
}

/// Returns a warning unless `graph` is known to be (F + 1)-robust, where F is `fault_tolerance`.
fn check_robustness(
    graph: &Graph,
    shape: Shape,
    agent_count: usize,
    fault_tolerance: usize,
) -> Option<String> {
    // Complete and MERG graphs are ceil(n / 2)-robust at every size.
    let closed_form = matches!(shape, Shape::Complete | Shape::Merg).then_some(agent_count.div_ceil(2));
    let robustness = graph.compute_robustness().or(closed_form);
    let upper_bound = robustness.unwrap_or_else(|| graph.compute_robustness_bound());
    let problem = if upper_bound <= fault_tolerance {
        format!(
            "is at most {upper_bound}-robust, so it cannot tolerate F = {fault_tolerance}; \
             lower f or choose another graph"
        )
    } else if robustness.is_none() {
        format!("was not checked for robustness, which is possible up to {MAX_CHECKED_NODES} agents")
    } else {
        return None;
    };
    Some(format!("sac's {shape} graph of {agent_count} agents {problem}"))
}
