//! The parameters of a linear-attention layer: the gated delta rule, whose state has a fixed size.

use super::Backend;

/// The dimensions of a model's recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentShape {
    pub layer_count: usize,
    /// Of queries and keys. Value head `h` uses query and key head `h % key_head_count`.
    pub key_head_count: usize,
    /// A multiple of `key_head_count`.
    pub value_head_count: usize,
    /// Of queries, keys and values: a multiple of 16, at most [`MAX_RECURRENT_HEAD_SIZE`].
    pub head_size: usize,
    /// The positions that the causal convolution covers, in `2..=MAX_CONVOLUTION_WIDTH`.
    pub convolution_width: usize,
}

pub const MAX_RECURRENT_HEAD_SIZE: usize = 128;
pub const MAX_CONVOLUTION_WIDTH: usize = 4;
/// Of the norm of queries and keys. It is a constant of the architecture, unlike that of the RMS norms.
pub const L2_NORM_EPSILON: f32 = 1e-6;

impl RecurrentShape {
    /// The convolution's channels: the query heads, the key heads, then the value heads.
    pub fn count_channels(&self) -> usize {
        (2 * self.key_head_count + self.value_head_count) * self.head_size
    }

    /// The f32 values of one layer's state: a matrix per value head, and the convolution's preceding inputs.
    pub fn count_layer_values(&self) -> usize {
        self.value_head_count * self.head_size.pow(2) + (self.convolution_width - 1) * self.count_channels()
    }

    /// The size of one sequence's state in all layers.
    pub fn state_bytes(&self) -> usize {
        self.layer_count * self.count_layer_values() * size_of::<f32>()
    }

    /// The output sizes of a layer's four projections: the channels, the output gate, beta and alpha.
    pub fn list_projection_sizes(&self) -> [usize; 4] {
        let head_count = self.value_head_count;
        [self.count_channels(), head_count * self.head_size, head_count, head_count]
    }
}

/// One layer's weights besides its projections. For each position and value head, with a state `S` that is
/// `[head_size][head_size]` and starts at zero:
///
/// 1. `q`, `k` and `v` are the SiLU of the convolved channels. `q` and `k` are divided by
///    `sqrt(sum of squares + L2_NORM_EPSILON)`, and `q` also by `sqrt(head_size)`.
/// 2. `S *= exp(decay_rate × softplus(alpha + decay_bias))`, then `S += k (sigmoid(beta) × (v - Sᵀk))ᵀ`.
/// 3. The output is `rms_norm(Sᵀq, norm) × silu(gate)`.
pub struct DeltaRuleLayer<'a, B: Backend> {
    /// The layer's index in the recurrent state.
    pub layer: usize,
    /// `[channel][convolution_width]`. The last weight multiplies the current position.
    pub convolution: &'a B::Vector,
    /// `[value head]`, at most 0.
    pub decay_rates: &'a B::Vector,
    /// `[value head]`.
    pub decay_biases: &'a B::Vector,
    /// `[head_size]`.
    pub norm: &'a B::Vector,
    pub epsilon: f32,
}
