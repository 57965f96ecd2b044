//! Fitting a linear probe by PCA and logistic regression, with cross-validation grouped by question.

mod logistic;
mod pca;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

use crate::protocol::{Probe, ProbeWeights};
use pca::Pca;

pub const FOLD_COUNT: usize = 5;
const MAX_COMPONENTS: usize = 256;
/// The hyperparameter grid, with [`PENALTIES`]. Standardization amplifies low-variance components, so a
/// small training set may do better with few. Both lists put the simpler model first, which wins a tie.
const COMPONENT_COUNTS: [usize; 7] = [4, 8, 16, 32, 64, 128, MAX_COMPONENTS];
const PENALTIES: [f64; 7] = [3000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0];

/// One response. All samples of a fit must have the same hidden size, and together cover at least twice
/// [`FOLD_COUNT`] questions.
#[derive(Clone, Debug)]
pub struct ProbeSample {
    /// The cross-validation group. Responses to one question are correlated, so they share a fold.
    pub question_key: u64,
    pub hidden_state: Vec<f32>,
    pub is_correct: bool,
}

/// A probe and the hyperparameters that cross-validation selected for it.
pub struct ProbeFit {
    pub probe: Probe,
    pub component_count: usize,
    pub penalty: f64,
}

/// Fits a probe on all `samples`, with the component count and penalty that minimize the cross-validated
/// log loss.
pub fn fit_probe(samples: &[&ProbeSample]) -> ProbeFit {
    let candidates = Vec::from_iter(
        COMPONENT_COUNTS.into_iter().flat_map(|count| PENALTIES.map(|penalty| (count, penalty))),
    );
    let folds = assign_folds(samples);
    let compute_fold_losses = |fold| {
        let (training, held_out) = split_fold(samples, &folds, fold);
        let pca = Pca::from_states(build_state_matrix(&training), MAX_COMPONENTS);
        let [(training_features, training_labels), (held_out_features, held_out_labels)] =
            [training, held_out].map(|subset| {
                (pca.compute_features(build_state_matrix(&subset)), build_label_vector(&subset))
            });
        let compute_loss = |&(count, penalty): &(usize, f64)| {
            logistic::compute_log_loss(
                &select_leading_features(&held_out_features, count),
                &held_out_labels,
                &logistic::fit_weights(
                    &select_leading_features(&training_features, count),
                    &training_labels,
                    penalty,
                ),
            )
        };
        Vec::from_iter(candidates.iter().map(compute_loss))
    };
    let losses: Vec<_> = (0..FOLD_COUNT).into_par_iter().map(compute_fold_losses).collect();
    let sum_losses = |candidate_index: usize| losses.iter().map(|fold| fold[candidate_index]).sum::<f64>();
    let best_index = (0..candidates.len()).min_by(|&a, &b| sum_losses(a).total_cmp(&sum_losses(b)));
    let (count, penalty) = candidates[best_index.expect("the hyperparameter grid is not empty")];

    let pca = Pca::from_states(build_state_matrix(samples), MAX_COMPONENTS);
    let coefficients = logistic::fit_weights(
        &select_leading_features(&pca.compute_features(build_state_matrix(samples)), count),
        &build_label_vector(samples),
        penalty,
    );
    let component_count = coefficients.len() - 1;
    let weights =
        pca.axes.rows(0, component_count).tr_mul(&coefficients.rows(1, component_count)).map(|w| w as f32);
    // The bias uses the weights after rounding to f32. The mean hidden state is large relative to its
    // variance, so their rounding error would otherwise shift every logit.
    let bias = coefficients[0] - weights.map(f64::from).dot(&pca.mean);
    ProbeFit {
        probe: Probe { weights: ProbeWeights(weights.as_slice().to_vec()), bias },
        component_count,
        penalty,
    }
}

/// Each sample's probability of being correct, from nested cross-validation: its question affects neither
/// the weights nor the hyperparameters of the probe that predicts it.
pub fn predict_held_out(samples: &[&ProbeSample]) -> Vec<f64> {
    let folds = assign_folds(samples);
    let probes =
        Vec::from_iter((0..FOLD_COUNT).map(|fold| fit_probe(&split_fold(samples, &folds, fold).0).probe));
    samples
        .iter()
        .map(|sample| probes[folds[&sample.question_key]].predict_probability(&sample.hidden_state))
        .collect()
}

/// Maps each question key to a fold, stratified by the question's number of correct responses.
fn assign_folds(samples: &[&ProbeSample]) -> BTreeMap<u64, usize> {
    let mut correct_counts = BTreeMap::<u64, usize>::new();
    for sample in samples {
        *correct_counts.entry(sample.question_key).or_default() += usize::from(sample.is_correct);
    }
    let mut questions = Vec::from_iter(correct_counts.keys().copied());
    questions.sort_by_key(|question| correct_counts[question]);
    questions.into_iter().zip((0..FOLD_COUNT).cycle()).collect()
}

/// Returns `(training, held_out)`, where `held_out` has the samples in `fold`.
fn split_fold<'a>(
    samples: &[&'a ProbeSample],
    folds: &BTreeMap<u64, usize>,
    fold: usize,
) -> (Vec<&'a ProbeSample>, Vec<&'a ProbeSample>) {
    samples.iter().partition(|sample| folds[&sample.question_key] != fold)
}

/// `[hidden_size, sample]`
fn build_state_matrix(samples: &[&ProbeSample]) -> DMatrix<f64> {
    DMatrix::from_fn(samples[0].hidden_state.len(), samples.len(), |i, j| samples[j].hidden_state[i].into())
}

fn build_label_vector(samples: &[&ProbeSample]) -> DVector<f64> {
    DVector::from_iterator(samples.len(), samples.iter().map(|sample| f64::from(sample.is_correct)))
}

/// The bias column and the first `count` component columns of `features`.
fn select_leading_features(features: &DMatrix<f64>, count: usize) -> DMatrix<f64> {
    features.columns(0, features.ncols().min(1 + count)).into_owned()
}
