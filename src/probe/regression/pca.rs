//! Principal component analysis with whitening.

use nalgebra::{DMatrix, DVector};

use crate::util::Seed;

/// Subspace iteration is linear in the sample count, whereas a full decomposition is cubic. It is exact if
/// all directions are kept; otherwise this many iterations leave only the last few components inexact.
const SUBSPACE_ITERATIONS: usize = 3;
/// Components with less than this fraction of the largest variance are dropped as rounding error. So are
/// those below the f32 precision of the hidden states.
const MIN_RELATIVE_VARIANCE: f64 = 1e-10;

/// Seeds the initial basis of the subspace iteration.
const BASIS_RNG_LABEL: &str = "principal components";

pub struct Pca {
    pub mean: DVector<f64>,
    /// `[component, hidden_size]`, by descending variance, each scaled so that its projections have
    /// variance 1.
    pub axes: DMatrix<f64>,
}

impl Pca {
    /// Finds up to `max_components` components of `states`, which is `[hidden_size, sample]` and not empty.
    pub fn from_states(mut states: DMatrix<f64>, max_components: usize) -> Self {
        let ((hidden_size, sample_count), mean) = (states.shape(), states.column_mean());
        states.column_iter_mut().for_each(|mut state| state -= &mean);

        let (basis_size, rng_key) =
            (max_components.min(hidden_size).min(sample_count), Seed::new(0).with(BASIS_RNG_LABEL));
        let mut basis =
            DMatrix::from_fn(basis_size, hidden_size, |i, j| f64::from(rng_key.at(i).at(j).fraction()) - 0.5);
        for _ in 0..SUBSPACE_ITERATIONS {
            basis = (&states * (&basis * &states).transpose()).qr().q().transpose();
        }
        let projected = &basis * &states;
        let eigen = (&projected * projected.transpose() / sample_count as f64).symmetric_eigen();

        let variances = &eigen.eigenvalues;
        let min_variance =
            (variances.max() * MIN_RELATIVE_VARIANCE).max((mean.amax() * f64::from(f32::EPSILON)).powi(2));
        let mut order = Vec::from_iter((0..basis_size).filter(|&axis| variances[axis] > min_variance));
        order.sort_by(|&a, &b| variances[b].total_cmp(&variances[a]));
        let get_scaled_coefficient =
            |i: usize, j| eigen.eigenvectors[(j, order[i])] / variances[order[i]].sqrt();
        Self { mean, axes: DMatrix::from_fn(order.len(), basis_size, get_scaled_coefficient) * basis }
    }

    /// Projects `states` from `[hidden_size, sample]` to `[sample, 1 + component]`. Column 0 is all ones,
    /// for the bias.
    pub fn compute_features(&self, mut states: DMatrix<f64>) -> DMatrix<f64> {
        states.column_iter_mut().for_each(|mut state| state -= &self.mean);
        (&self.axes * states).transpose().insert_column(0, 1.0)
    }
}
