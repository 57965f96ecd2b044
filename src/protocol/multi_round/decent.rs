//! DecentLLMs (arXiv 2507.14928): every agent scores every response, and the geometric median of the
//! score vectors selects the winner.

use std::cmp::Reverse;

use futures::future::try_join_all;

use crate::engine::EngineError;
use crate::protocol::geometric_median::compute_geometric_median;
use crate::protocol::graph::{Graph, Shape};
use crate::protocol::{Claim, Needs, Panel, Rules, Ruling, Scores};
use crate::util::{Seed, SpecReader};

const MAX_CRITERION_SCORE: f64 = 20.0;
/// Scores are compared at this resolution, which is the tolerance of the geometric median.
const SCORE_RESOLUTION: f32 = 1e5;
/// The paper's five criteria. Their common text comes first, so that it is prefilled once.
const CRITERIA: [&str; 5] = [
    "Reply Yes or No. Is that solution factually accurate?",
    "Reply Yes or No. Is that solution free of made-up facts?",
    "Reply Yes or No. Is that solution what was asked for?",
    "Reply Yes or No. Is that solution consistent with the problem?",
    "Reply Yes or No. Is that solution logically sound?",
];

pub struct Decent {
    complete_graph: Graph,
}

impl Rules for Decent {
    const NAME: &'static str = "decent";
    const WORDING: &'static [&'static str] = &CRITERIA;

    fn new(_: &mut SpecReader, agent_count: usize, seed: Seed) -> Result<Self, String> {
        Ok(Self { complete_graph: Graph::new(Shape::Complete, agent_count, 1, seed) })
    }

    async fn deliberate(&self, panel: &Panel<'_>) -> Result<Ruling, EngineError> {
        let (claims, agent_indices) = (panel.answer_alone().await?, 0..panel.size());
        let requests = CRITERIA.map(|query| panel.review_replies(&self.complete_graph, &claims, query));
        let reviews = try_join_all(requests).await?;

        let compute_median_score = |agent| {
            let vectors: Vec<_> = agent_indices
                .clone()
                .filter_map(|judge| build_score_vector(&reviews, judge, agent))
                .collect();
            (!vectors.is_empty()).then(|| normalize_score(&compute_geometric_median(&vectors)))
        };
        let median_scores: Vec<_> = agent_indices.clone().map(compute_median_score).collect();

        let compute_judge_scores = |judge| {
            let vectors = agent_indices.clone().map(|agent| build_score_vector(&reviews, judge, agent));
            vectors.map(|vector| vector.as_deref().map(normalize_score)).collect()
        };
        let scores: Scores = agent_indices.clone().map(compute_judge_scores).collect();
        let select_claim = |(judge_scores, own_claim): (&Vec<_>, &Claim)| {
            find_best_claim(panel, &claims, judge_scores).unwrap_or(own_claim).clone()
        };
        let selected = scores.iter().zip(&claims).map(select_claim).collect();
        panel.close_round(&self.complete_graph, selected, scores, format_round_note(&median_scores));

        let winner = find_best_claim(panel, &claims, &median_scores);
        Ok(winner.map_or(Ruling::Plurality, |claim| Ruling::For(claim.clone())))
    }

    fn needs(&self) -> Needs {
        Needs { further_replies: 3, ..Needs::default() }
    }
}

/// One integer score per criterion, from `reviews[criterion][judge][agent]`. `None` if the judge abstains.
fn build_score_vector(reviews: &[Scores], judge: usize, agent: usize) -> Option<Vec<f64>> {
    let scale_score =
        |scores: &Scores| Some((MAX_CRITERION_SCORE * f64::from(scores[judge][agent]?)).round());
    reviews.iter().map(scale_score).collect()
}

/// The sum of a score vector as a fraction of the maximum.
fn normalize_score(vector: &[f64]) -> f32 {
    (vector.iter().sum::<f64>() / (MAX_CRITERION_SCORE * CRITERIA.len() as f64)) as f32
}

/// The highest-scoring claim that has an answer.
fn find_best_claim<'a>(panel: &Panel, claims: &'a [Claim], scores: &[Option<f32>]) -> Option<&'a Claim> {
    claims
        .iter()
        .zip(scores)
        .filter_map(|(claim, score)| claim.answer().and(Some((claim, (*score)?))))
        .max_by_key(|(claim, score)| ((score * SCORE_RESOLUTION).round() as u32, Reverse(panel.lot(claim))))
        .map(|(claim, _)| claim)
}

fn format_round_note(median_scores: &[Option<f32>]) -> String {
    let percentages = median_scores.iter().map(|score| format!("{:.1}", 100.0 * score.unwrap_or(0.0)));
    format!(
        "Each agent backs the reply that it scores highest. The medians decide; of 100 they give {}.",
        Vec::from_iter(percentages).join(", ")
    )
}
