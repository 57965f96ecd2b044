//! The difference between two rates measured on the same questions.

use std::f64::consts::SQRT_2;

use serde::{Deserialize, Serialize};
use statrs::function::erf::erfc;

use super::{Interval, compute_critical_value, compute_ratio};

/// A mean paired difference, with Tango's continuity-corrected score interval.
///
/// Unlike a t interval or a bootstrap, the interval does not collapse when few or no pairs are discordant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairedDifference {
    pub mean: f64,
    /// Bonferroni-corrected for `family` comparisons.
    pub interval: Interval,
    /// The p-value of McNemar's continuity-corrected test, multiplied by `family`. It is below 0.05 exactly
    /// when `interval` excludes zero.
    pub p_value: f64,
    /// The number of comparisons that share the 5% error rate.
    pub family: usize,
}

impl PairedDifference {
    /// The mean of `first - second` over `pairs` of scores from 0 to 1; `None` if there are no pairs.
    pub fn from_pairs(pairs: impl IntoIterator<Item = (f64, f64)>, family: usize) -> Option<Self> {
        let mut table = DiscordanceTable::default();
        for (first, second) in pairs {
            table.wins += (first - second).max(0.0);
            table.losses += (second - first).max(0.0);
            table.pair_count += 1.0;
        }
        let mean = compute_ratio(table.wins - table.losses, table.pair_count)?;
        let critical_value = compute_critical_value(family);
        Some(Self {
            mean,
            interval: Interval {
                low: table.find_confidence_limit(mean, -1.0, critical_value),
                high: table.find_confidence_limit(mean, 1.0, critical_value),
            },
            p_value: (erfc(table.compute_score_statistic(0.0) / SQRT_2) * family as f64).min(1.0),
            family,
        })
    }

    /// Whether the difference is significantly positive.
    pub fn is_gain(&self) -> bool {
        self.interval.low > 0.0
    }

    /// Whether the difference is significantly negative.
    pub fn is_loss(&self) -> bool {
        self.interval.high < 0.0
    }

    /// `[mean, low, high]` in percentage points.
    pub fn to_percentage_points(self) -> [f64; 3] {
        [self.mean, self.interval.low, self.interval.high].map(|fraction| 100.0 * fraction)
    }
}

/// The discordant counts of a paired 2×2 table. A fractional difference counts as that fraction of a win or
/// loss, which overestimates its variance.
#[derive(Default)]
struct DiscordanceTable {
    wins: f64,
    losses: f64,
    pair_count: f64,
}

impl DiscordanceTable {
    /// The absolute score statistic for the null hypothesis that the true difference is `delta`.
    fn compute_score_statistic(&self, delta: f64) -> f64 {
        let Self { wins, losses, pair_count } = *self;
        let corrected_deviation = (wins - losses - pair_count * delta).abs() - 1.0;
        if corrected_deviation <= 0.0 {
            return 0.0;
        }
        // Given `delta`, the maximum-likelihood probability of a loss is the larger root of a quadratic.
        let linear_coefficient = (2.0 * pair_count - wins + losses) * delta - wins - losses;
        let discriminant =
            linear_coefficient * linear_coefficient + 8.0 * pair_count * losses * delta * (1.0 - delta);
        let loss_probability = (discriminant.max(0.0).sqrt() - linear_coefficient) / (4.0 * pair_count);
        corrected_deviation / (pair_count * (2.0 * loss_probability + delta * (1.0 - delta))).max(0.0).sqrt()
    }

    /// Finds by bisection the difference at which the score statistic equals `critical_value`. It lies
    /// between `inside`, which is in the interval, and `outside`.
    fn find_confidence_limit(&self, mut inside: f64, mut outside: f64, critical_value: f64) -> f64 {
        for _ in 0..f64::MANTISSA_DIGITS {
            let middle = inside.midpoint(outside);
            if self.compute_score_statistic(middle) <= critical_value {
                inside = middle;
            } else {
                outside = middle;
            }
        }
        outside
    }
}
