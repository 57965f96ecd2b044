//! L2-regularized logistic regression, fitted by Newton's method with a backtracking line search.

use nalgebra::{DMatrix, DVector};

use crate::protocol::sigmoid;

/// L2 penalty on the bias. It only keeps the bias finite when all labels are equal.
const BIAS_PENALTY: f64 = 0.01;
const MAX_NEWTON_STEPS: usize = 50;
/// Maximum number of step sizes that the line search tries.
const MAX_HALVINGS: i32 = 20;
/// Iteration stops when the squared Newton decrement is at most this.
const TOLERANCE: f64 = 1e-8;

/// The log loss summed over samples. `features` is `[sample, feature]`, and `labels` are 0 or 1.
pub fn compute_log_loss(features: &DMatrix<f64>, labels: &DVector<f64>, weights: &DVector<f64>) -> f64 {
    let compute_sample_loss =
        |logit: f64, label: f64| logit.max(0.0) + libm::log1p(libm::exp(-logit.abs())) - label * logit;
    (features * weights).zip_map(labels, compute_sample_loss).sum()
}

/// The weights that minimize the log loss plus `penalty / 2` times their squared norm. `features` is
/// `[sample, feature]`. Column 0 is the bias, whose penalty is [`BIAS_PENALTY`].
pub fn fit_weights(features: &DMatrix<f64>, labels: &DVector<f64>, penalty: f64) -> DVector<f64> {
    let penalties = DVector::from_fn(features.ncols(), |i, _| if i == 0 { BIAS_PENALTY } else { penalty });
    let compute_objective =
        |w: &DVector<f64>| compute_log_loss(features, labels, w) + w.component_mul(&penalties).dot(w) / 2.0;
    let transposed = features.transpose();
    let mut weights = DVector::zeros(features.ncols());
    for _ in 0..MAX_NEWTON_STEPS {
        let probabilities = (features * &weights).map(sigmoid);
        let gradient = &transposed * (&probabilities - labels) + weights.component_mul(&penalties);
        let weighted = features.map_with_location(|i, _, x| x * probabilities[i] * (1.0 - probabilities[i]));
        let hessian = &transposed * weighted + DMatrix::from_diagonal(&penalties);
        let step = hessian.cholesky().map(|factors| factors.solve(&gradient));
        let Some(step) = step.filter(|step| step.dot(&gradient) > TOLERANCE) else { break };

        let current_objective = compute_objective(&weights);
        let mut candidates = (0..MAX_HALVINGS).map(|halvings| &weights - &step * 0.5_f64.powi(halvings));
        let Some(improved) = candidates.find(|candidate| compute_objective(candidate) < current_objective)
        else {
            break;
        };
        weights = improved;
    }
    weights
}
