//! The engine's interface to the local models: one step in, its samples out.

use std::sync::Arc;

use crate::backend::{Batch, BatchLimits, DeviceError, Pooling, SamplerOutput, Sampling};
use crate::engine::ModelId;
use crate::model::ModelConfig;
use crate::tokenizer::{Token, Tokenizer};
use crate::util::Seed;

/// The device-independent description of a loaded model.
#[derive(Clone)]
pub struct ModelInfo {
    pub config: ModelConfig,
    pub tokenizer: Arc<Tokenizer>,
    /// The token ids that both the tokenizer and the weights have; either may be padded.
    pub usable_token_count: usize,
    /// Sorted. Every control token stops a completion, so that no agent can write a role marker into another
    /// agent's context.
    pub stop_tokens: Vec<Token>,
    pub limits: BatchLimits,
}

impl ModelInfo {
    /// Whether the model has recurrent layers.
    pub fn is_hybrid(&self) -> bool {
        self.config.get_recurrent_shape(&self.config.get_all_layers()).is_some()
    }

    pub fn is_stop_token(&self, token: Token) -> bool {
        self.stop_tokens.binary_search(&token).is_ok()
    }
}

/// One row of a step's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogitsRow {
    pub model: ModelId,
    /// An index into that model's [`Batch::logit_rows`].
    pub index: usize,
}

/// A computation on a step's logits.
#[derive(Clone, Debug)]
pub enum SamplerTask {
    /// Samples one token from the pooled distribution of `rows`, whose models share a vocabulary.
    Sample { rows: Vec<LogitsRow>, pooling: Pooling, sampling: Sampling, rng_key: Seed },
    /// The log-probability of `token`, or for `None` that of any stop token.
    Logprob { row: LogitsRow, token: Option<Token> },
}

/// The results of one step.
#[derive(Default)]
pub struct StepOutput {
    /// One per task, in order.
    pub samples: Vec<SamplerOutput>,
    /// Per model, `[Batch::hidden_state_rows][hidden_size]`.
    pub hidden_states: Vec<Vec<f32>>,
}

/// Runs all local models on their devices.
///
/// Steps execute in launch order, so a step may read the pages and states that an earlier one writes, and reuse those it reads.
pub trait ModelRunner: Send {
    fn get_models(&self) -> &[ModelInfo];

    /// 2 if a device computes while the host schedules, else 1.
    fn get_max_steps_in_flight(&self) -> usize;

    /// `batches` has one entry per model, which may have no rows.
    fn launch_step(&mut self, batches: &[Batch], tasks: &[SamplerTask]) -> Result<(), DeviceError>;

    /// Waits for the oldest launched step whose output has not been returned.
    fn wait_for_step(&mut self) -> Result<StepOutput, DeviceError>;
}
