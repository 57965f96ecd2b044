//! The confidence interval of a single rate.

use super::{Interval, compute_critical_value};

/// Wilson's score interval for the mean `rate` of `count` scores from 0 to 1. It is conservative for
/// fractional scores, which have less variance than binary ones with the same mean.
pub fn compute_wilson_interval(rate: f64, count: usize) -> Interval {
    // z² / n
    let shrinkage = compute_critical_value(1).powi(2) / count as f64;
    let centre = rate + shrinkage / 2.0;
    let radius = (shrinkage * rate * (1.0 - rate) + shrinkage * shrinkage / 4.0).sqrt();
    // Clamping keeps a `rate` of 0 or 1 inside its interval despite rounding errors.
    Interval {
        low: ((centre - radius) / (1.0 + shrinkage)).clamp(0.0, rate),
        high: ((centre + radius) / (1.0 + shrinkage)).clamp(rate, 1.0),
    }
}
