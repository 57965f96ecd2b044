//! The x axis of a chart: its range, ticks and mapping to pixels.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};
use plotters::coord::types::RangedCoordf64;

/// With more distinct x values than this, a linear axis uses round ticks instead of one tick per value.
const MAX_DATA_TICKS: usize = 12;
const MAX_ROUND_TICKS: usize = 9;
/// The minimum distance between ticks, as a fraction of the axis length: the width of a three-digit label.
const MIN_TICK_SPACING: f64 = 0.06;

#[derive(Clone, Copy, PartialEq)]
pub enum AxisScale {
    /// Linear, with a tick at each data point.
    Integer,
    /// Logarithmic, with a tick at each data point.
    LogInteger,
    /// Linear from zero, with round ticks.
    Continuous,
}

/// A plotters coordinate with explicit ticks, so that all [`AxisScale`]s share one chart type.
pub struct Axis {
    is_log: bool,
    range: Range<f64>,
    ticks: Vec<f64>,
}

impl Axis {
    /// An axis that covers `values` with padding at both ends.
    pub fn new(scale: AxisScale, mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        values.dedup();
        let (min, max) = (values.first().copied().unwrap_or(1.0), values.last().copied().unwrap_or(1.0));
        let padding = (0.04 * (max - min)).max(0.15);
        let range = match scale {
            AxisScale::Integer => min - padding..max + padding,
            AxisScale::LogInteger => min.max(1.0) / 1.2..max.max(1.0) * 1.2,
            AxisScale::Continuous => 0.0..(1.1 * max).max(1.0),
        };
        let is_log = scale == AxisScale::LogInteger;
        let has_round_ticks = scale == AxisScale::Continuous || (!is_log && values.len() > MAX_DATA_TICKS);
        let mut ticks = if has_round_ticks {
            RangedCoordf64::from(range.clone()).key_points(MAX_ROUND_TICKS)
        } else {
            values
        };
        let axis = Self { is_log, range, ticks: Vec::new() };
        ticks.dedup_by(|tick, previous| {
            axis.normalize_value(*tick) - axis.normalize_value(*previous) < MIN_TICK_SPACING
        });
        Self { ticks, ..axis }
    }

    /// Maps `value` to `0.0..=1.0`, from the left end of the axis to the right.
    fn normalize_value(&self, value: f64) -> f64 {
        let [value, start, end] =
            [value, self.range.start, self.range.end].map(|x| if self.is_log { x.ln() } else { x });
        ((value - start) / (end - start)).clamp(0.0, 1.0)
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (left, right): (i32, i32)) -> i32 {
        left + (self.normalize_value(*value) * f64::from(right - left)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}
