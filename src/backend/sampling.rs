//! The requests that a backend's sampler serves, and their results.

use super::{DeviceError, Isa, cpu};
use crate::util::Seed;

/// How a distribution is transformed before a token is sampled.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 selects greedy decoding.
    pub temperature: f32,
    /// Nucleus sampling: keeps the smallest set of most likely tokens whose probabilities sum to at least this.
    pub top_p: f32,
}

impl Sampling {
    pub(crate) fn is_greedy(self) -> bool {
        self.temperature < f32::MIN_POSITIVE
    }
}

/// How the probabilities that several sequences give a token are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The q-th lowest, so that q sequences are needed to veto a token. 1 is the minimum.
    Lowest(usize),
    /// A product of experts.
    GeometricMean,
}

impl Default for Pooling {
    fn default() -> Self {
        Self::Lowest(1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SampledToken {
    pub token: u32,
    /// For each of several pooled rows, its total variation distance from the pooled distribution, in percent.
    /// Empty for a single row.
    pub dissent: Vec<u8>,
}

/// What to compute from the logits of a [`SamplerRequest`].
#[derive(Clone, Copy, Debug)]
pub enum SamplerOperation<'a> {
    /// Samples a token from the pooled distribution of the rows.
    Sample { pooling: Pooling, sampling: Sampling, rng_key: Seed },
    /// The log-probability that the single row gives to any of `tokens`.
    Logprob { tokens: &'a [u32] },
}

/// A computation on rows of logits, each of which a `Row` locates.
#[derive(Clone, Debug)]
pub struct SamplerRequest<'a, Row> {
    /// At least one.
    pub rows: Vec<Row>,
    /// How many leading logits of each row are real tokens.
    pub vocab_size: usize,
    pub operation: SamplerOperation<'a>,
}

/// The result of a [`SamplerRequest`].
#[derive(Clone, Debug, PartialEq)]
pub enum SamplerOutput {
    Token(SampledToken),
    Logprob(f32),
    /// The logits define no distribution.
    NonFinite,
}

/// Waits for the results of launched requests, which are in request order.
pub type PendingSamples = Box<dyn FnOnce() -> Result<Vec<SamplerOutput>, DeviceError> + Send>;

impl<'a, Row> SamplerRequest<'a, Row> {
    pub fn map_rows<'b, Other>(&'b self, convert: impl FnMut(&'b Row) -> Other) -> SamplerRequest<'a, Other> {
        SamplerRequest {
            rows: self.rows.iter().map(convert).collect(),
            vocab_size: self.vocab_size,
            operation: self.operation,
        }
    }
}

impl<Row: AsRef<[f32]>> SamplerRequest<'_, Row> {
    /// Computes the result on the calling thread. It does not depend on `isa`.
    pub fn compute_on_host(&self, isa: Isa) -> SamplerOutput {
        let rows = Vec::from_iter(self.rows.iter().map(|row| &row.as_ref()[..self.vocab_size]));
        let output = match self.operation {
            SamplerOperation::Sample { pooling, sampling, rng_key } => {
                cpu::sample_token(isa, &rows, pooling, sampling, rng_key).map(SamplerOutput::Token)
            }
            SamplerOperation::Logprob { tokens } => {
                cpu::compute_logprob(isa, rows[0], tokens).map(SamplerOutput::Logprob)
            }
        };
        output.unwrap_or(SamplerOutput::NonFinite)
    }
}
