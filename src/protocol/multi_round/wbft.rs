//! WBFT-style consensus, after arXiv 2505.05103: leaders propose in turn to a Core of weighted voters.

use crate::engine::EngineError;
use crate::protocol::graph::{Graph, Shape};
use crate::protocol::option_probabilities::normalize_weights;
use crate::protocol::{Needs, Panel, Rules, Ruling, Scores};
use crate::util::{Seed, SpecReader, quote_external};

/// The smallest equally weighted Core that can commit despite one dissenting member.
const MIN_CORE_SIZE: usize = 4;
/// The share of the Core's weight that a proposal must exceed. The margin keeps rounding error from
/// committing a share of exactly 2/3.
const COMMIT_THRESHOLD: f64 = 2.0 / 3.0 + 1e-6;

pub struct Wbft {
    complete_graph: Graph,
    /// The paper's coefficient `a`: an agent's weight is `a * quality + (1 - a) * trust`.
    quality_weight: f32,
    core_size: usize,
    /// Whether trust is an agent's accuracy on the calibration questions, or else its agreement with their decisions.
    has_graded_trust: bool,
    calibration_question_count: usize,
}

impl Rules for Wbft {
    const NAME: &'static str = "wbft";
    const WORDING: &'static [&'static str] = &[];

    fn new(settings: &mut SpecReader, agent_count: usize, seed: Seed) -> Result<Self, String> {
        let default_core_size = agent_count.div_ceil(2).max(MIN_CORE_SIZE).min(agent_count);
        let has_graded_trust = match settings.get("trust", "graded".to_owned())?.as_str() {
            "graded" => true,
            "agreement" => false,
            other => {
                return Err(format!("wbft:trust must be graded or agreement, not {}", quote_external(other)));
            }
        };
        // Peer ratings favour injected agents, which rate their planted answer above all others.
        let default_quality_weight = if has_graded_trust { 0.0 } else { 0.5 };
        Ok(Self {
            has_graded_trust,
            complete_graph: Graph::new(Shape::Complete, agent_count, 1, seed),
            quality_weight: settings.within("quality", default_quality_weight, 0.0..=1.0)?,
            core_size: settings.within("core", default_core_size, 1..=agent_count)?,
            calibration_question_count: settings.within("calibration", 3, 0..=20)?,
        })
    }

    async fn deliberate(&self, panel: &Panel<'_>) -> Result<Ruling, EngineError> {
        let claims = panel.answer_alone().await?;
        let scores = panel.rate_answers(&self.complete_graph, &claims).await?;
        let weights = self.compute_weights(panel, &scores);
        let core = self.select_core(panel, &weights);
        let sum_weights =
            |agents: &[usize]| agents.iter().map(|&agent| f64::from(weights[agent])).sum::<f64>();

        let mut note = format!("The Core is {core:?}, by the weights {weights:.2?}.");
        let (mut selected, mut ruling) = (claims.clone(), Ruling::Escalate);
        for &leader in core.iter().filter(|&&leader| claims[leader].answer().is_some()) {
            let approves_leader = |&voter: &usize| {
                scores[voter][leader].is_some() && scores[voter][leader] >= scores[voter][voter]
            };
            let approvers: Vec<usize> = core.iter().copied().filter(approves_leader).collect();
            let share = sum_weights(&approvers) / sum_weights(&core);
            note += &format!(" Agent {leader} proposes, and {:.0}% of the weight approves.", 100.0 * share);
            if share > COMMIT_THRESHOLD {
                // Agents outside the Core follow its decision.
                for agent in
                    (0..panel.size()).filter(|agent| approvers.contains(agent) || !core.contains(agent))
                {
                    selected[agent] = claims[leader].clone();
                }
                ruling = Ruling::For(claims[leader].clone());
                break;
            }
        }
        panel.close_round(&self.complete_graph, selected, scores, note);
        Ok(ruling)
    }

    fn needs(&self) -> Needs {
        Needs {
            further_replies: 1,
            calibration_questions: self.calibration_question_count,
            grades_calibration: self.has_graded_trust,
            ..Needs::default()
        }
    }
}

impl Wbft {
    /// An agent's quality is the sum of the other agents' scores of its answer.
    fn compute_weights(&self, panel: &Panel, scores: &Scores) -> Vec<f32> {
        let compute_quality = |agent| {
            (0..panel.size()).filter(|&judge| judge != agent).filter_map(|judge| scores[judge][agent]).sum()
        };
        let qualities = normalize_weights((0..panel.size()).map(compute_quality).collect());
        let trusts = normalize_weights((0..panel.size()).map(|agent| panel.trust(agent)).collect());
        qualities
            .iter()
            .zip(trusts)
            .map(|(quality, trust)| self.quality_weight * quality + (1.0 - self.quality_weight) * trust)
            .collect()
    }

    /// Selects the highest-weight agent of each model first, then the remaining agents by weight. Returns
    /// them by descending weight, which is the order in which they lead.
    fn select_core(&self, panel: &Panel, weights: &[f32]) -> Vec<usize> {
        // Graded trust has few distinct values, and its ties must not favour low indices.
        let mut agents_by_weight =
            if self.has_graded_trust { panel.shuffle_agents() } else { (0..panel.size()).collect() };
        agents_by_weight.sort_by(|&left, &right| weights[right].total_cmp(&weights[left]));
        let models: Vec<_> = agents_by_weight.iter().map(|&agent| panel.get_model_id(agent)).collect();
        let mut ranks: Vec<usize> = (0..panel.size()).collect();
        ranks.sort_by_cached_key(|&rank| models[..rank].contains(&models[rank]));
        ranks.truncate(self.core_size);
        ranks.sort_unstable();
        ranks.into_iter().map(|rank| agents_by_weight[rank]).collect()
    }
}
