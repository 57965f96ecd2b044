//! Confidence intervals and significance tests over per-question scores.

mod auc;
mod paired;
#[cfg(test)]
mod tests;
mod wilson;
mod windows;

pub use auc::compute_auc;
pub use paired::PairedDifference;
pub use wilson::compute_wilson_interval;
pub use windows::compute_window_credits;

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, Normal};

/// The significance level, which is also the family-wise error rate.
const ALPHA: f64 = 0.05;

/// A 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    /// The lower bound.
    pub low: f64,
    /// The upper bound.
    pub high: f64,
}

/// The standard normal quantile for `family_size` simultaneous two-sided intervals (Bonferroni).
fn compute_critical_value(family_size: usize) -> f64 {
    Normal::standard().inverse_cdf(1.0 - ALPHA / (2 * family_size) as f64)
}

/// `None` if `values` is empty.
pub fn compute_mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    compute_ratio(sum, count)
}

/// `None` unless `denominator` is positive.
pub fn compute_ratio(numerator: f64, denominator: f64) -> Option<f64> {
    (denominator > 0.0).then(|| numerator / denominator)
}
