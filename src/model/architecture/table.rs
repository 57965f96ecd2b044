//! The supported architectures, with the properties that their GGUF metadata does not record.

use super::FIXED_FACTORS_TENSOR;
use crate::backend::{Activation, ExpertWeighting, RopePairs};

#[derive(Debug)]
pub struct Architecture {
    /// The value of `general.architecture`.
    pub name: &'static str,
    pub rope_layout: RopePairs,
    pub activation: Activation,
    /// Whether embeddings are multiplied by `sqrt(hidden_size)`.
    pub(super) scales_embeddings: bool,
    /// Whether the metadata has Granite's scales for embeddings, updates and logits, and its switch for RoPE.
    pub(super) has_multipliers: bool,
    /// Layers whose 1-based index is a multiple of this period skip RoPE.
    pub no_rope_period: Option<usize>,
    /// Layers whose 1-based index is a multiple of this period use full attention, without the window.
    pub global_attention_period: Option<usize>,
    /// The default RoPE base of sliding-window layers, if they have a separate one. Their frequencies are
    /// never scaled.
    pub local_rope_base: Option<f64>,
    /// Whether YaRN rounds the ends of its ramp to whole pairs by default.
    pub(super) truncates_yarn: bool,
    pub(super) attention: AttentionKind,
    /// The tensor with the gains of the norm before a layer's feed-forward block.
    pub feed_forward_norm: &'static str,
    /// `None` if the architecture cannot have experts.
    pub(super) expert_weighting: Option<ExpertWeighting>,
    pub shared_expert: SharedExpert,
    /// Groups of tensors that other architectures may omit. The name of a layer's tensor has no `blk.N.` prefix.
    pub required_tensors: &'static [&'static [&'static str]],
}

/// The variations of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AttentionKind {
    Standard,
    /// The 27B model derives its scale from `hidden_size / head_count` instead of `head_size`.
    Gemma3,
    /// Scores are unscaled and values normalized. Windowed layers have their own head size, and the last layers may
    /// read the keys and values of earlier ones.
    Gemma4,
    /// Layers with RoPE attend within chunks and may normalize queries and keys. The others scale their queries by
    /// the position.
    Llama4,
    /// Every layer may scale its queries by the position.
    Mistral3,
    /// The output is gated, and most layers have the delta rule instead.
    Qwen35,
}

/// The dense block beside a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedExpert {
    Optional,
    Required,
    /// Required, and weighted by a sigmoid of the input.
    Gated,
    /// The layer keeps its ordinary dense block. That block, the router and the experts each have their own norms.
    DenseBlock,
}

const QK_NORMS: &[&str] = &["attn_q_norm.weight", "attn_k_norm.weight"];
const POST_NORMS: &[&str] = &["post_attention_norm.weight", "post_ffw_norm.weight"];
const ATTENTION_BIASES: &[&str] =
    &["attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias", "attn_output.bias"];
const EXPERT_BIASES: &[&str] =
    &["ffn_gate_inp.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"];

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    rope_layout: RopePairs::Interleaved,
    activation: Activation::Silu,
    scales_embeddings: false,
    has_multipliers: false,
    no_rope_period: None,
    global_attention_period: None,
    local_rope_base: None,
    truncates_yarn: true,
    attention: AttentionKind::Standard,
    feed_forward_norm: "ffn_norm.weight",
    expert_weighting: Some(ExpertWeighting::SoftmaxOverSelected),
    shared_expert: SharedExpert::Optional,
    required_tensors: &[],
};
pub const SMOLLM3: Architecture =
    Architecture { name: "smollm3", no_rope_period: Some(4), expert_weighting: None, ..LLAMA };
pub const MISTRAL3: Architecture =
    Architecture { name: "mistral3", attention: AttentionKind::Mistral3, ..LLAMA };
pub const GRANITE: Architecture = Architecture { name: "granite", has_multipliers: true, ..LLAMA };
pub const GRANITE_MOE: Architecture = Architecture { name: "granitemoe", ..GRANITE };
pub const LLAMA4: Architecture = Architecture {
    name: "llama4",
    no_rope_period: Some(4),
    global_attention_period: Some(4),
    attention: AttentionKind::Llama4,
    expert_weighting: Some(ExpertWeighting::SigmoidOnInput),
    shared_expert: SharedExpert::Required,
    ..LLAMA
};
pub const QWEN2: Architecture =
    Architecture { name: "qwen2", rope_layout: RopePairs::Halves, expert_weighting: None, ..LLAMA };
pub const QWEN3: Architecture = Architecture { name: "qwen3", required_tensors: &[QK_NORMS], ..QWEN2 };
pub const QWEN3_MOE: Architecture =
    Architecture { name: "qwen3moe", expert_weighting: LLAMA.expert_weighting, ..QWEN3 };
pub const QWEN35: Architecture = Architecture {
    name: "qwen35",
    attention: AttentionKind::Qwen35,
    feed_forward_norm: "post_attention_norm.weight",
    ..QWEN3
};
pub const QWEN35_MOE: Architecture = Architecture {
    name: "qwen35moe",
    expert_weighting: LLAMA.expert_weighting,
    shared_expert: SharedExpert::Gated,
    ..QWEN35
};
pub const PHI3: Architecture = Architecture { name: "phi3", ..QWEN2 };
pub const GPT_OSS: Architecture = Architecture {
    name: "gpt-oss",
    activation: Activation::ClampedSilu,
    global_attention_period: Some(2),
    truncates_yarn: false,
    required_tensors: &[ATTENTION_BIASES, EXPERT_BIASES, &["attn_sinks.weight", "output.weight"]],
    feed_forward_norm: "post_attention_norm.weight",
    ..QWEN3_MOE
};
pub const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    activation: Activation::Gelu,
    scales_embeddings: true,
    global_attention_period: Some(6),
    local_rope_base: Some(10_000.0),
    attention: AttentionKind::Gemma3,
    required_tensors: &[QK_NORMS, POST_NORMS],
    ..QWEN2
};
pub const GEMMA4: Architecture = Architecture {
    name: "gemma4",
    attention: AttentionKind::Gemma4,
    expert_weighting: LLAMA.expert_weighting,
    shared_expert: SharedExpert::DenseBlock,
    required_tensors: &[QK_NORMS, POST_NORMS, &[FIXED_FACTORS_TENSOR]],
    ..GEMMA3
};

pub(super) const ARCHITECTURES: [&Architecture; 15] = [
    &LLAMA,
    &SMOLLM3,
    &QWEN2,
    &QWEN3,
    &PHI3,
    &GEMMA3,
    &MISTRAL3,
    &GRANITE,
    &GRANITE_MOE,
    &LLAMA4,
    &QWEN3_MOE,
    &QWEN35,
    &QWEN35_MOE,
    &GPT_OSS,
    &GEMMA4,
];
