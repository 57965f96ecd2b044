//! Input generators and assertions for the kernel tests.

use super::Isa;

/// Returns `len` uniformly distributed values in `-bound..bound`, determined by `seed`.
pub fn generate_random_floats(seed: u64, len: usize, bound: f32) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * bound).collect()
}

/// Runs `kernel` on every instruction set of this CPU, asserts that all outputs are equal, and returns one.
pub fn run_on_every_isa(kernel: impl Fn(Isa) -> Vec<f32>) -> Vec<f32> {
    let mut results = Isa::available().into_iter().map(|isa| (isa, kernel(isa)));
    let (_, expected) = results.next().expect("the portable kernels run anywhere");
    for (isa, result) in results {
        assert_identical(&result, &expected, isa.name());
    }
    expected
}

/// Asserts exact equality. On failure, prints `label` and the first difference.
pub fn assert_identical(actual: &[f32], expected: &[f32], label: &str) {
    assert_eq!(actual.len(), expected.len(), "{label}: the lengths differ");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual, expected, "{label}: first difference at index {index}");
    }
}

/// Asserts that each absolute error is at most `tolerance`.
pub fn assert_close(actual: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let expected: Vec<f64> = expected.into_iter().collect();
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(actual) - expected).abs() <= tolerance,
            "index {index}: got {actual}, expected {expected}"
        );
    }
}
