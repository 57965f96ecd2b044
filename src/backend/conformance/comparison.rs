//! The outcome of one check.

/// How far a result is from the expected one.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub name: String,
    /// NaN, which never passes, if the results cannot be compared.
    pub error: f64,
    pub tolerance: f64,
}

impl Comparison {
    /// The error is the L2 norm of the difference, relative to that of `expected`.
    pub fn from_values(name: impl Into<String>, actual: &[f32], expected: &[f32], tolerance: f64) -> Self {
        let differences: f64 = actual.iter().zip(expected).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
        let squares: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
        let error = if actual.len() == expected.len() { (differences / squares).sqrt() } else { f64::NAN };
        Self { name: name.into(), error, tolerance }
    }

    /// The error is the fraction of the conditions that are false, and none may be.
    pub fn from_conditions(name: impl Into<String>, conditions: impl IntoIterator<Item = bool>) -> Self {
        let conditions = Vec::from_iter(conditions);
        let error = conditions.iter().filter(|&&is_true| !is_true).count() as f64 / conditions.len() as f64;
        Self { name: name.into(), error, tolerance: 0.0 }
    }

    /// The error is the fraction of the values that differ at all.
    pub fn from_bits(name: impl Into<String>, actual: &[f32], expected: &[f32]) -> Self {
        let indices = 0..actual.len().max(expected.len());
        Self::from_conditions(name, indices.map(|index| actual.get(index) == expected.get(index)))
    }

    pub fn is_passing(&self) -> bool {
        self.error <= self.tolerance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_fail_if_inaccurate_missing_or_nan() {
        let results: [&[f32]; 4] = [&[3.0, 4.4], &[3.0, 4.6], &[3.0], &[3.0, f32::NAN]];
        let verdicts =
            results.map(|actual| Comparison::from_values("", actual, &[3.0, 4.0], 0.1).is_passing());
        assert_eq!(verdicts, [true, false, false, false]);
    }

    #[test]
    fn bits_fail_on_one_ulp_or_a_missing_value() {
        let results: [&[f32]; 3] = [&[1.0], &[1.0_f32.next_up()], &[]];
        assert_eq!(
            results.map(|actual| Comparison::from_bits("", actual, &[1.0]).is_passing()),
            [true, false, false]
        );
    }

    #[test]
    fn empty_conditions_fail() {
        assert!(!Comparison::from_conditions("", []).is_passing());
    }
}
