//! The table of transformers model types that can be converted.

use super::feed_forward_layout::*;
use crate::backend::RopePairs;
use crate::model::architecture::{self, Architecture};

/// Which layers have a sliding window when `config.json` does not list `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowedLayers {
    None,
    All,
    /// All layers, if `use_sliding_window` is true.
    AllIfEnabled,
    /// Layers from index `max_window_layers`, if `use_sliding_window` is true.
    FromMaxWindowLayers,
    /// Layers without RoPE, if `use_sliding_window` is true.
    WithoutRope,
    /// All layers except the last of each group of `sliding_window_pattern`.
    Periodic,
}

/// The model types that have settings or tensors of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Standard,
    Llama4,
    GptOss,
    Gemma4,
    Qwen35,
}

/// The checkpoint layout for one value of `model_type` in `config.json`.
#[derive(Debug)]
pub struct ModelType {
    pub name: &'static str,
    pub architecture: &'static Architecture,
    /// transformers' defaults for keys that `config.json` omits, as JSON.
    pub default_config: &'static str,
    /// The only supported values of keys that GGUF does not record, as JSON.
    pub fixed_config: &'static str,
    /// Positive numbers that are copied unless they are null, as (key in `config.json`, GGUF key).
    pub copied_keys: &'static [(&'static str, &'static str)],
    pub variant: Variant,
    pub windowed_layers: WindowedLayers,
    /// Whether the Q, K and V projections are fused into one matrix.
    pub has_fused_qkv: bool,
    /// The rotated pairs in the checkpoint's queries and keys.
    pub rope_layout: RopePairs,
    /// Whether `partial_rotary_factor` may be below 1.
    pub allows_partial_rope: bool,
    /// Whether RMSNorm is applied to each query and key head.
    pub has_qk_norm: bool,
    /// A layer's hidden-state norms, as (checkpoint name, GGUF name).
    pub norm_names: &'static [(&'static str, &'static str)],
    /// The constant that transformers adds to each norm weight at run time. GGUF stores the sum.
    pub norm_offset: f32,
    pub dense_layout: FeedForwardLayout,
    /// The layouts that a checkpoint may have, the published one first. Empty if the model type has no experts.
    pub expert_layouts: &'static [ExpertLayout],
}

const LLAMA: ModelType = ModelType {
    name: "llama",
    architecture: &architecture::LLAMA,
    default_config: r#"{"max_position_embeddings": 2048}"#,
    fixed_config: "{}",
    copied_keys: &[],
    variant: Variant::Standard,
    windowed_layers: WindowedLayers::None,
    has_fused_qkv: false,
    rope_layout: RopePairs::Halves,
    allows_partial_rope: false,
    has_qk_norm: false,
    norm_names: &[("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm")],
    norm_offset: 0.0,
    dense_layout: DENSE,
    expert_layouts: &[],
};
const GRANITE: ModelType = ModelType {
    name: "granite",
    architecture: &architecture::GRANITE,
    default_config: r#"{"max_position_embeddings": 2048, "attention_multiplier": 1, "embedding_multiplier": 1,
        "residual_multiplier": 1, "logits_scaling": 1, "num_experts": 8, "num_experts_per_tok": 2}"#,
    copied_keys: &[
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ],
    ..LLAMA
};
const GRANITE_MOE: ModelType = ModelType {
    name: "granitemoe",
    architecture: &architecture::GRANITE_MOE,
    expert_layouts: &[GRANITE_EXPERTS, GRANITE_RENAMED_EXPERTS],
    ..GRANITE
};
const MISTRAL: ModelType = ModelType {
    name: "mistral",
    default_config: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}"#,
    windowed_layers: WindowedLayers::All,
    ..LLAMA
};
const GEMMA3: ModelType = ModelType {
    name: "gemma3_text",
    architecture: &architecture::GEMMA3,
    // The published multimodal checkpoints omit most of these keys.
    default_config: r#"{"max_position_embeddings": 131072, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "query_pre_attn_scalar": 256, "rope_theta": 1e6, "sliding_window": 4096,
        "sliding_window_pattern": 6, "tie_word_embeddings": true}"#,
    copied_keys: &[("final_logit_softcapping", "final_logit_softcapping")],
    windowed_layers: WindowedLayers::Periodic,
    has_qk_norm: true,
    norm_names: &[
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "ffn_norm"),
        ("post_feedforward_layernorm", "post_ffw_norm"),
    ],
    norm_offset: 1.0,
    ..LLAMA
};
const POST_ATTENTION_NORM_NAMES: &[(&str, &str)] =
    &[("input_layernorm", "attn_norm"), ("post_attention_layernorm", "post_attention_norm")];
const QWEN35: ModelType = ModelType {
    name: "qwen3_5_text",
    architecture: &architecture::QWEN35,
    default_config: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4}"#,
    variant: Variant::Qwen35,
    allows_partial_rope: true,
    has_qk_norm: true,
    norm_names: POST_ATTENTION_NORM_NAMES,
    norm_offset: 1.0,
    ..LLAMA
};

/// Multimodal model types, of which only the text model is converted, with its default model type.
pub const WRAPPER_TYPES: [(&str, &str); 6] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("llama4", "llama4_text"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
];

pub const MODEL_TYPES: [ModelType; 19] = [
    LLAMA,
    MISTRAL,
    ModelType {
        name: "smollm3",
        architecture: &architecture::SMOLLM3,
        default_config: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
            "no_rope_layer_interval": 4, "tie_word_embeddings": true}"#,
        windowed_layers: WindowedLayers::WithoutRope,
        ..LLAMA
    },
    ModelType {
        name: "qwen2",
        architecture: &architecture::QWEN2,
        default_config: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
            "max_window_layers": 28}"#,
        windowed_layers: WindowedLayers::FromMaxWindowLayers,
        ..LLAMA
    },
    ModelType {
        name: "qwen3",
        architecture: &architecture::QWEN3,
        default_config: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
            "max_window_layers": 28, "head_dim": 128}"#,
        windowed_layers: WindowedLayers::FromMaxWindowLayers,
        has_qk_norm: true,
        ..LLAMA
    },
    ModelType {
        name: "phi3",
        architecture: &architecture::PHI3,
        default_config: r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5}"#,
        windowed_layers: WindowedLayers::All,
        has_fused_qkv: true,
        dense_layout: PHI3_DENSE,
        allows_partial_rope: true,
        ..LLAMA
    },
    GEMMA3,
    GRANITE,
    GRANITE_MOE,
    ModelType { name: "granitemoeshared", ..GRANITE_MOE },
    ModelType { name: "ministral", ..MISTRAL },
    ModelType {
        name: "ministral3",
        architecture: &architecture::MISTRAL3,
        default_config: r#"{"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
            "rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
            "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1}}"#,
        ..MISTRAL
    },
    ModelType {
        name: "mixtral",
        default_config: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2}"#,
        expert_layouts: &[MIXTRAL_EXPERTS, STACKED_EXPERTS],
        ..MISTRAL
    },
    ModelType {
        name: "qwen3_moe",
        architecture: &architecture::QWEN3_MOE,
        default_config: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            "norm_topk_prob": false}"#,
        fixed_config: r#"{"decoder_sparse_step": 1, "mlp_only_layers": []}"#,
        windowed_layers: WindowedLayers::AllIfEnabled,
        has_qk_norm: true,
        expert_layouts: &[SEPARATE_EXPERTS, STACKED_EXPERTS],
        ..LLAMA
    },
    ModelType {
        name: "llama4_text",
        architecture: &architecture::LLAMA4,
        default_config: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 128,
            "rms_norm_eps": 1e-5, "rope_theta": 5e5, "intermediate_size_mlp": 16384, "num_experts": 16,
            "num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "no_rope_layer_interval": 4,
            "attention_chunk_size": 8192, "use_qk_norm": true, "attn_temperature_tuning": true,
            "floor_scale": 8192, "attn_scale": 0.1}"#,
        variant: Variant::Llama4,
        rope_layout: RopePairs::Interleaved,
        dense_layout: LLAMA4_DENSE,
        expert_layouts: &[LLAMA4_EXPERTS],
        ..LLAMA
    },
    ModelType {
        name: "gpt_oss",
        architecture: &architecture::GPT_OSS,
        default_config: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
            "rms_norm_eps": 1e-5, "rope_theta": 150000, "sliding_window": 128, "sliding_window_pattern": 2,
            "num_experts": 128, "num_experts_per_tok": 4, "rope_parameters": {"rope_type": "yarn",
            "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}}"#,
        fixed_config: r#"{"swiglu_alpha": 1.702, "swiglu_limit": 7}"#,
        variant: Variant::GptOss,
        windowed_layers: WindowedLayers::Periodic,
        norm_names: POST_ATTENTION_NORM_NAMES,
        expert_layouts: &[GPT_OSS_EXPERTS],
        ..LLAMA
    },
    ModelType {
        name: "gemma4_text",
        architecture: &architecture::GEMMA4,
        default_config: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256,
            "global_head_dim": 512, "hidden_size_per_layer_input": 256, "enable_moe_block": false,
            "sliding_window": 512, "sliding_window_pattern": 6, "tie_word_embeddings": true,
            "rope_parameters": {"full_attention": {"rope_type": "proportional",
            "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
        variant: Variant::Gemma4,
        norm_offset: 0.0,
        expert_layouts: &[GEMMA4_EXPERTS],
        ..GEMMA3
    },
    QWEN35,
    ModelType {
        name: "qwen3_5_moe_text",
        architecture: &architecture::QWEN35_MOE,
        default_config: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256,
            "partial_rotary_factor": 0.25, "full_attention_interval": 4, "num_experts": 256,
            "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}"#,
        expert_layouts: &[QWEN35_STACKED_EXPERTS, QWEN35_SEPARATE_EXPERTS],
        ..QWEN35
    },
];
