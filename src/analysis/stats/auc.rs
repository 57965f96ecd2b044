//! The area under the ROC curve.

use super::compute_ratio;

/// The probability that a random element of `positives` exceeds a random element of `negatives`, with ties
/// counting half. `None` if either is empty.
pub fn compute_auc(positives: &[f64], mut negatives: Vec<f64>) -> Option<f64> {
    negatives.sort_by(f64::total_cmp);
    let count_half_wins = |&score: &f64| {
        negatives.partition_point(|&other| other < score) + negatives.partition_point(|&other| other <= score)
    };
    compute_ratio(
        positives.iter().map(count_half_wins).sum::<usize>() as f64 / 2.0,
        (positives.len() * negatives.len()) as f64,
    )
}
