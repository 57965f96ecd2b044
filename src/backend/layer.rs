//! The parameters of a decoder layer's operations.

use super::Backend;

/// The function that gates a feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
    /// gpt-oss's `g × sigmoid(1.702 g) × (u + 1)`, for the gate `g` and the up value `u`, after limiting `g` to at
    /// most 7 and `u` to `-7..=7`.
    ClampedSilu,
}

/// Which two dimensions of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// `2i` and `2i + 1`.
    Interleaved,
    /// `i` and `i + pair_count`.
    Halves,
}

/// A rotary position embedding, with any scaling already applied.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    pub pairs: RopePairs,
    /// Radians per position for each rotated pair; fewer than `head_size / 2` for a partial rotation.
    pub frequencies: Vec<f64>,
    /// The frequencies of the rows in [`Batch::uses_long_rope`](super::Batch); empty if no row can be.
    pub long_frequencies: Vec<f64>,
    /// Multiplies every sine and cosine.
    pub magnitude: f64,
}

/// A block's output, on its way into the residual stream.
pub struct ResidualUpdate<'a, B: Backend> {
    /// May be overwritten.
    pub values: &'a mut B::LinearOutput,
    /// The gains of an RMS norm that is applied to `values` first.
    pub norm: Option<&'a B::Vector>,
    /// Multiplies `values` after the norm.
    pub scale: f32,
    /// Multiplies the residual stream after the addition.
    pub residual_scale: f32,
}

/// Multiplies the queries of a position by `1 + slope × ln(1 + floor((position + offset) / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    pub slope: f32,
    /// At least 1.
    pub period: usize,
    pub offset: usize,
}

impl QueryScaling {
    pub fn compute_factor(self, position: usize) -> f32 {
        1.0 + self.slope * libm::logf(((position + self.offset) / self.period + 1) as f32)
    }
}

/// What is applied to each head before attention: an RMS norm, then for queries and keys the rotation.
pub struct QkTransform<'a, B: Backend> {
    pub query_norm: Option<&'a B::Vector>,
    pub key_norm: Option<&'a B::Vector>,
    pub value_norm: Option<&'a B::Vector>,
    pub epsilon: f32,
    pub rope: Option<&'a B::RopeTables>,
    pub query_scaling: Option<QueryScaling>,
}

/// The positions that a row attends to. They always end with its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionWindow {
    Full,
    /// This many positions, at least 1.
    Sliding(usize),
    /// From the latest multiple of this length, which is at least 1.
    Chunked(usize),
}

impl AttentionWindow {
    pub fn get_first_position(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::Sliding(length) => (position + 1).saturating_sub(length),
            Self::Chunked(length) => position - position % length,
        }
    }
}

/// The input that Gemma 4 derives from a token for one layer: `rms_norm(projection, norm) + embedding`.
///
/// Both buffers have all rows of the batch, each `[layer][size]`, where `size` is the length of `norm`.
pub struct PerLayerInput<'a, B: Backend> {
    pub layer: usize,
    pub embeddings: &'a B::Tensor,
    /// A single part.
    pub projections: &'a B::LinearOutput,
    pub norm: &'a B::Vector,
    pub epsilon: f32,
}

/// One layer's attention.
#[derive(Clone, Copy, Debug)]
pub struct AttentionParams {
    /// The layer's index in the KV cache.
    pub layer: usize,
    /// The query heads; a multiple of the cache's KV heads.
    pub head_count: usize,
    pub window: AttentionWindow,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
}
