//! Constrained choice: scores fixed options by their probabilities instead of parsing generated text.

use futures::future::try_join_all;

use super::Agent;
use crate::engine::{EngineError, ModelClient};

/// The probability that `agent` starts its response with each of `options`, normalized over the options.
/// Single-token options share one forward pass.
pub async fn compute_option_probabilities(
    client: &dyn ModelClient,
    agent: &Agent,
    options: &[&str],
) -> Result<Vec<f32>, EngineError> {
    let logprobs =
        try_join_all(options.iter().map(|option| compute_response_logprob(client, agent, option))).await?;
    let max_logprob = logprobs.iter().copied().fold(f32::MIN, f32::max);
    Ok(normalize_weights(logprobs.iter().map(|logprob| libm::expf(logprob - max_logprob)).collect()))
}

/// The log-probability that `agent` starts its response with `text`.
pub(super) async fn compute_response_logprob(
    client: &dyn ModelClient,
    agent: &Agent,
    text: &str,
) -> Result<f32, EngineError> {
    let vocabulary = client.get_vocabulary(agent.model);
    let prefix = if vocabulary.has_leading_space() { " " } else { "" };
    let tokens = vocabulary.encode_completion(&format!("{prefix}{text}"))?;
    Ok(client.compute_logprobs(agent.to_sequence(&[]), &tokens, false).await?.iter().sum())
}

/// Scales `weights` to sum to 1. Returns the uniform distribution if their sum is not positive.
pub(super) fn normalize_weights(weights: Vec<f32>) -> Vec<f32> {
    let (total, uniform) = (weights.iter().sum::<f32>(), 1.0 / weights.len() as f32);
    weights.into_iter().map(|weight| if total > 0.0 { weight / total } else { uniform }).collect()
}
