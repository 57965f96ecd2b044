//! How checkpoints name and store their dense blocks and experts.

use super::tensor_mapping::Presence;
use super::transform::IndexMap;

#[derive(Debug)]
pub struct FeedForwardLayout {
    /// Of the gate, up and down weights, relative to the layer. The first two are equal if they are fused.
    pub source_names: [&'static str; 3],
    /// The gate's and the up projection's rows in their tensors.
    pub rows: [IndexMap; 2],
    /// The GGUF module, if gate and up stay fused.
    pub fused_gguf_module: Option<&'static str>,
    /// Whether unquantized weights are stored as `[input][output]`.
    pub is_transposed: bool,
    pub bias: Presence,
}

impl FeedForwardLayout {
    const fn new_separate(gate: &'static str, up: &'static str, down: &'static str) -> Self {
        Self {
            source_names: [gate, up, down],
            rows: [IndexMap::Identity; 2],
            fused_gguf_module: None,
            is_transposed: false,
            bias: Presence::Optional,
        }
    }

    const fn new_fused(gate_up: &'static str, down: &'static str) -> Self {
        Self { rows: [IndexMap::Half(0), IndexMap::Half(1)], ..Self::new_separate(gate_up, gate_up, down) }
    }
}

/// The layout of the modules `gate_proj`, `up_proj` and `down_proj` in `$parent`.
macro_rules! define_projections {
    ($parent:literal) => {
        FeedForwardLayout::new_separate(
            concat!($parent, ".gate_proj.weight"),
            concat!($parent, ".up_proj.weight"),
            concat!($parent, ".down_proj.weight"),
        )
    };
}

pub const DENSE: FeedForwardLayout = define_projections!("mlp");
pub const PHI3_DENSE: FeedForwardLayout = FeedForwardLayout {
    fused_gguf_module: Some("ffn_up"),
    ..FeedForwardLayout::new_fused("mlp.gate_up_proj.weight", "mlp.down_proj.weight")
};
pub const LLAMA4_DENSE: FeedForwardLayout = define_projections!("feed_forward");

#[derive(Debug)]
pub struct ExpertLayout {
    pub router_name: &'static str,
    /// A name with `{expert}` denotes one tensor per expert. Any other tensor stacks all experts.
    pub experts: FeedForwardLayout,
    pub shared_expert: FeedForwardLayout,
    /// Further vectors of `hidden_size` values, as (checkpoint name, GGUF name).
    pub hidden_vector_names: &'static [(&'static str, &'static str)],
    /// Likewise, with one value per expert.
    pub expert_vector_names: &'static [(&'static str, &'static str)],
}

pub const STACKED_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "mlp.gate.weight",
    experts: FeedForwardLayout::new_fused("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    shared_expert: define_projections!("mlp.shared_expert"),
    hidden_vector_names: &[],
    expert_vector_names: &[],
};
pub const SEPARATE_EXPERTS: ExpertLayout =
    ExpertLayout { experts: define_projections!("mlp.experts.{expert}"), ..STACKED_EXPERTS };
pub const QWEN35_STACKED_EXPERTS: ExpertLayout = ExpertLayout {
    hidden_vector_names: &[("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight")],
    ..STACKED_EXPERTS
};
pub const QWEN35_SEPARATE_EXPERTS: ExpertLayout =
    ExpertLayout { experts: SEPARATE_EXPERTS.experts, ..QWEN35_STACKED_EXPERTS };
pub const MIXTRAL_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "block_sparse_moe.gate.weight",
    experts: FeedForwardLayout::new_separate(
        "block_sparse_moe.experts.{expert}.w1.weight",
        "block_sparse_moe.experts.{expert}.w3.weight",
        "block_sparse_moe.experts.{expert}.w2.weight",
    ),
    ..STACKED_EXPERTS
};
pub const GRANITE_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "block_sparse_moe.router.layer.weight",
    experts: FeedForwardLayout::new_fused(
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
    ),
    shared_expert: FeedForwardLayout::new_fused(
        "shared_mlp.input_linear.weight",
        "shared_mlp.output_linear.weight",
    ),
    ..STACKED_EXPERTS
};
/// The names in transformers 5's memory, which it saves with `save_original_format=False`.
pub const GRANITE_RENAMED_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "block_sparse_moe.router.weight",
    experts: FeedForwardLayout::new_fused(
        "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.experts.down_proj",
    ),
    ..GRANITE_EXPERTS
};
pub const LLAMA4_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "feed_forward.router.weight",
    experts: FeedForwardLayout {
        is_transposed: true,
        ..FeedForwardLayout::new_fused("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj")
    },
    shared_expert: define_projections!("feed_forward.shared_expert"),
    ..STACKED_EXPERTS
};
pub const GPT_OSS_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "mlp.router.weight",
    experts: FeedForwardLayout {
        rows: [IndexMap::Parity(0), IndexMap::Parity(1)],
        is_transposed: true,
        bias: Presence::Required,
        ..STACKED_EXPERTS.experts
    },
    ..STACKED_EXPERTS
};
pub const GEMMA4_EXPERTS: ExpertLayout = ExpertLayout {
    router_name: "router.proj.weight",
    experts: FeedForwardLayout {
        fused_gguf_module: Some("ffn_gate_up"),
        ..FeedForwardLayout::new_fused("experts.gate_up_proj", "experts.down_proj")
    },
    hidden_vector_names: &[
        ("router.scale", "ffn_gate_inp.scale"),
        ("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
        ("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
        ("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
    ],
    expert_vector_names: &[("router.per_expert_scale", "ffn_down_exps.scale")],
    ..STACKED_EXPERTS
};
