use nalgebra::{DMatrix, DVector};

use super::logistic;
use super::pca::Pca;
use super::*;

const HIDDEN_SIZE: usize = 40;

/// Uniform noise around a large mean, as in a hidden state. In a correct sample, every even element is
/// offset by `signal`.
fn generate_samples(rng: &mut fastrand::Rng, count: u64, signal: f32) -> Vec<ProbeSample> {
    let build_sample = |question_key| {
        let is_correct = rng.bool();
        let get_offset = |i: usize| if is_correct && i.is_multiple_of(2) { signal } else { 0.0 };
        ProbeSample {
            question_key,
            hidden_state: (0..HIDDEN_SIZE).map(|i| 500.0 + rng.f32() + get_offset(i)).collect(),
            is_correct,
        }
    };
    (0..count).map(build_sample).collect()
}

fn compute_accuracy(samples: &[ProbeSample], probabilities: impl IntoIterator<Item = f64>) -> f64 {
    let correct_predictions = samples
        .iter()
        .zip(probabilities)
        .filter(|(sample, probability)| sample.is_correct == (*probability > 0.5));
    correct_predictions.count() as f64 / samples.len() as f64
}

#[test]
fn components_are_standardised_and_ordered_by_variance() {
    let mut rng = fastrand::Rng::with_seed(1);
    let get_scale = |i| [1.0, 1000.0, 1.0, 30.0].get(i).copied().unwrap_or(1.0);
    for (count, max_components, expected) in [(200, 5, 5), (12, 256, 11)] {
        let states = DMatrix::from_fn(HIDDEN_SIZE, count, |i, _| 7.0 + get_scale(i) * rng.f64());
        let pca = Pca::from_states(states.clone(), max_components);
        assert_eq!([0, 1].map(|axis| pca.axes.row(axis).transpose().iamax()), [1, 3]);
        // Because of the bias column, identity second moments also imply that each component has mean 0.
        let features = pca.compute_features(states);
        let moments = features.transpose() * &features / count as f64;
        assert!((moments - DMatrix::identity(1 + expected, 1 + expected)).amax() < 1e-6);
    }
}

fn fit_binary_feature(penalty: f64) -> DVector<f64> {
    // The positive rate is 1/4 in the 1,000 samples at x = 0, and 9/10 in the 1,000 at x = 1.
    let features = DMatrix::from_fn(2000, 2, |i, j| f64::from(j == 0 || i >= 1000));
    let labels = DVector::from_fn(2000, |i, _| f64::from(!(250..1100).contains(&i)));
    logistic::fit_weights(&features, &labels, penalty)
}

#[test]
fn logistic_regression_recovers_log_odds() {
    let weights = fit_binary_feature(1e-6);
    assert!((weights[0] + 3_f64.ln()).abs() < 1e-3, "{weights}");
    assert!((weights[1] - 27_f64.ln()).abs() < 1e-3, "{weights}");
}

#[test]
fn large_penalty_shrinks_weight_to_zero() {
    assert!(fit_binary_feature(1e6)[1].abs() < 1e-3);
}

#[test]
fn probe_generalizes_with_fewer_samples_than_dimensions() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (training, test_samples) =
        (generate_samples(&mut rng, 30, 0.4), generate_samples(&mut rng, 200, 0.4));
    let probe = fit_probe(&Vec::from_iter(&training)).probe;
    assert!(
        compute_accuracy(
            &test_samples,
            test_samples.iter().map(|sample| probe.predict_probability(&sample.hidden_state))
        ) > 0.95
    );
}

#[test]
fn probe_round_trips_through_json() {
    let samples = generate_samples(&mut fastrand::Rng::with_seed(2), 30, 0.4);
    let probe = fit_probe(&Vec::from_iter(&samples)).probe;
    assert_eq!(serde_json::from_str::<Probe>(&serde_json::to_string(&probe).unwrap()).unwrap(), probe);
}

#[test]
fn invalid_probe_weights_are_rejected() {
    // A NaN, a partial float, and invalid Base64.
    for weights in ["AADAfw==", "AAA=", "?"] {
        assert!(serde_json::from_value::<Probe>(serde_json::json!({"weights": weights, "bias": 0})).is_err());
    }
}

#[test]
fn cross_validation_does_not_leak_within_question() {
    let noise = generate_samples(&mut fastrand::Rng::with_seed(3), 40, 0.0);
    let repeated = Vec::from_iter(noise.iter().flat_map(|sample| std::iter::repeat_n(sample.clone(), 4)));
    let cross_validate =
        |samples: &[ProbeSample]| compute_accuracy(samples, predict_held_out(&Vec::from_iter(samples)));
    assert!(cross_validate(&repeated) < 0.7);
    // With a separate group per sample, duplicates leak across folds and the noise is memorized.
    let ungrouped =
        repeated.into_iter().zip(0..).map(|(sample, question_key)| ProbeSample { question_key, ..sample });
    assert!(cross_validate(&Vec::from_iter(ungrouped)) > 0.9);
}

#[test]
fn constant_hidden_states_predict_base_rate() {
    let build_sample = |question_key| ProbeSample {
        question_key,
        hidden_state: vec![3.0; HIDDEN_SIZE],
        is_correct: question_key < 5,
    };
    let samples = Vec::from_iter((0..20).map(build_sample));
    let ProbeFit { probe, component_count, .. } = fit_probe(&Vec::from_iter(&samples));
    assert_eq!(component_count, 0);
    assert!((probe.predict_probability(&[9.0; HIDDEN_SIZE]) - 0.25).abs() < 0.01);
}
