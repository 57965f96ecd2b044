//! The parameters of a mixture-of-experts block.

use super::{Activation, Backend};

/// How router logits weight the selected experts. Those are always the ones with the largest logits, and of equal
/// logits the one with the lower index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertWeighting {
    /// The softmax of the selected logits multiplies each expert's output.
    SoftmaxOverSelected,
    /// The softmax of all logits multiplies each expert's output, so the weights sum to less than 1.
    SoftmaxOverAll,
    /// The sigmoid of its logit multiplies each expert's input. The gate and up matrices have no bias then, so a
    /// backend may multiply their results instead.
    SigmoidOnInput,
}

/// The dimensions of every mixture-of-experts block of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertShape {
    /// In `1..=MAX_EXPERT_COUNT`.
    pub expert_count: usize,
    /// The experts that each row is routed to, in `1..=min(expert_count, MAX_ACTIVE_EXPERT_COUNT)`.
    pub active_count: usize,
    pub hidden_size: usize,
    /// Of one expert.
    pub intermediate_size: usize,
}

pub const MAX_EXPERT_COUNT: usize = 1024;
pub const MAX_ACTIVE_EXPERT_COUNT: usize = 32;

/// One layer's experts. Expert `e` computes `down[e] × activation(gate[e] × input, up[e] × input)`.
pub struct ExpertLayer<'a, B: Backend> {
    /// Two parts, from a [`LinearSpec`](super::LinearSpec) with `experts`.
    pub gate_up: &'a B::Linear,
    /// One part, likewise.
    pub down: &'a B::Linear,
    pub activation: Activation,
    pub weighting: ExpertWeighting,
    /// One more factor for each expert's output.
    pub output_scales: Option<&'a B::Vector>,
}

/// One of two feed-forward blocks whose outputs are summed.
pub struct Branch<'a, B: Backend> {
    /// A single part. It may be overwritten.
    pub values: &'a mut B::LinearOutput,
    /// The gains of an RMS norm that is applied to `values` first.
    pub norm: Option<&'a B::Vector>,
}
