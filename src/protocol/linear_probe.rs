//! The hidden-state probe of CP-WBFT, which predicts from a middle layer whether a response is correct.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::Agent;
use crate::engine::{EngineError, ModelClient, Sequence};
use crate::tokenizer::Token;

/// PCA, standardization and logistic regression, folded into `sigmoid(weights · hidden_state + bias)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub(crate) weights: ProbeWeights,
    pub(crate) bias: f64,
}

impl Probe {
    /// The length of the hidden states that the probe accepts.
    pub fn hidden_size(&self) -> usize {
        self.weights.0.len()
    }

    /// The probability that `agent`'s `response` is correct; 0 if it is empty.
    pub async fn compute_confidence(
        &self,
        client: &dyn ModelClient,
        agent: &Agent,
        response: &[Token],
    ) -> Result<f32, EngineError> {
        if response.is_empty() {
            return Ok(0.0);
        }
        let hidden_state = Self::compute_hidden_state(client, agent, response).await?;
        if hidden_state.len() != self.hidden_size() {
            return Err(EngineError::BadRequest);
        }
        Ok(self.predict_probability(&hidden_state) as f32)
    }

    /// The probe's input: the residual stream after the middle layer, averaged over the tokens of
    /// `response`.
    pub async fn compute_hidden_state(
        client: &dyn ModelClient,
        agent: &Agent,
        response: &[Token],
    ) -> Result<Vec<f32>, EngineError> {
        let sequence = Sequence { model: agent.model, prompt: &agent.prompt, completion: &[] };
        let hidden_state = client.compute_mean_hidden_state(sequence, response).await?;
        if hidden_state.iter().all(|value| value.is_finite()) {
            Ok(hidden_state)
        } else {
            Err(EngineError::NotANumber)
        }
    }

    pub(crate) fn predict_probability(&self, hidden_state: &[f32]) -> f64 {
        let products =
            self.weights.0.iter().zip(hidden_state).map(|(&weight, &x)| f64::from(weight) * f64::from(x));
        sigmoid(self.bias + products.sum::<f64>())
    }
}

/// Finite weights, serialized as Base64 of little-endian f32 values, which is exact and compact.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ProbeWeights(pub(crate) Vec<f32>);

impl From<ProbeWeights> for String {
    fn from(weights: ProbeWeights) -> Self {
        BASE64_STANDARD.encode(Vec::from_iter(weights.0.into_iter().flat_map(f32::to_le_bytes)))
    }
}

impl TryFrom<String> for ProbeWeights {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).map_err(|_| "the probe weights are not valid Base64")?;
        let (chunks, remainder) = bytes.as_chunks();
        let weights = Vec::from_iter(chunks.iter().copied().map(f32::from_le_bytes));
        let is_valid = remainder.is_empty() && weights.iter().all(|weight| weight.is_finite());
        is_valid.then_some(Self(weights)).ok_or("the probe weights are not all finite f32 values")
    }
}

pub fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-logit))
}
