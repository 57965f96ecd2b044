//! Classification metrics of a probe's cross-validated predictions.

use super::regression::ProbeSample;
use crate::analysis::stats::{compute_auc, compute_mean};
use crate::store::HeldOutMetrics;

impl HeldOutMetrics {
    /// `probabilities` has the held-out prediction for each of `samples`. Returns `None` unless there are both
    /// correct and incorrect samples.
    pub(super) fn new(samples: &[&ProbeSample], probabilities: &[f64]) -> Option<Self> {
        let mut predictions = Vec::from_iter(samples.iter().copied().zip(probabilities.iter().copied()));
        predictions.sort_by_key(|(sample, _)| sample.question_key);
        let correct_rate = compute_mean(samples.iter().map(|sample| f64::from(sample.is_correct)))?;
        let by_question = predictions.chunk_by(|(a, _), (b, _)| a.question_key == b.question_key);
        let matches_label =
            predictions.iter().map(|&(sample, probability)| sample.is_correct == (probability > 0.5));
        Some(Self {
            accuracy: compute_mean(matches_label.map(f64::from))?,
            majority_rate: correct_rate.max(1.0 - correct_rate),
            auc: compute_sample_auc(&predictions)?,
            auc_within_questions: compute_mean(by_question.filter_map(compute_sample_auc)),
        })
    }
}

fn compute_sample_auc(predictions: &[(&ProbeSample, f64)]) -> Option<f64> {
    let collect_probabilities = |is_correct| {
        let matching = predictions.iter().filter(|(sample, _)| sample.is_correct == is_correct);
        Vec::from_iter(matching.map(|&(_, probability)| probability))
    };
    compute_auc(&collect_probabilities(true), collect_probabilities(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn within_question_auc_ignores_question_difficulty() {
        let samples =
            [(1, true), (2, false), (1, true), (2, false), (1, false), (2, true), (3, false), (3, false)]
                .map(|(question_key, is_correct)| ProbeSample {
                    question_key,
                    hidden_state: Vec::new(),
                    is_correct,
                });
        let metrics =
            HeldOutMetrics::new(&Vec::from_iter(&samples), &[0.8, 0.3, 0.8, 0.3, 0.8, 0.3, 0.1, 0.1]);
        let expected = HeldOutMetrics {
            accuracy: 0.75,
            majority_rate: 0.625,
            auc: 12.0 / 15.0,
            auc_within_questions: Some(0.5),
        };
        assert_eq!(metrics, Some(expected));
    }
}
