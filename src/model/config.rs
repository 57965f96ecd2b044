//! The hyperparameters of a decoder. Architectures differ only in this data.

use std::ops::Range;

pub use crate::backend::{Activation, RopeConfig};
use crate::backend::{
    AttentionWindow, BatchLimits, DeviceMemory, ExpertShape, ExpertWeighting, KvShape, QueryScaling,
    RecurrentShape,
};

/// The limit on [`BatchLimits::max_draft_step_rows`] with experts. A draft row reads the weights of other experts,
/// which takes about half as long as a step of one row.
const MAX_EXPERT_DRAFT_STEP_ROWS: usize = 2;

/// Everything that the decoder needs besides its tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The maximum length of a sequence, in tokens.
    pub context_length: usize,
    /// With LongRoPE, the length above which a whole sequence is computed with the long frequencies.
    pub original_context_length: Option<usize>,
    pub norm_epsilon: f32,
    pub activation: Activation,
    /// Multiplies each token's embedding.
    pub embedding_scale: f32,
    /// Multiplies each block's output before it is added to the residual stream.
    pub update_scale: f32,
    /// Multiplies each logit.
    pub logit_scale: f32,
    /// Logits are soft-capped to this magnitude.
    pub logit_limit: Option<f32>,
    /// The size of the input that each layer derives from the token, if it has one.
    pub per_layer_input_size: Option<usize>,
    /// The rotary embeddings that layers refer to.
    pub ropes: Vec<RopeConfig>,
    /// The last one has attention.
    pub layers: Vec<LayerConfig>,
}

/// The per-layer hyperparameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerConfig {
    pub mixer: Mixer,
    /// The intermediate size of the dense feed-forward block. Beside `experts`, that is the shared expert.
    pub dense_size: Option<usize>,
    /// Equal in all layers that have experts.
    pub experts: Option<ExpertConfig>,
}

/// The block that mixes information across positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mixer {
    Attention(AttentionConfig),
    /// The shape of this one layer, which is equal in all such layers.
    DeltaRule(RecurrentShape),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    pub head_count: usize,
    pub kv_head_count: usize,
    /// A multiple of 16.
    pub head_size: usize,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// An index in [`ModelConfig::ropes`].
    pub rope_index: Option<usize>,
    pub window: AttentionWindow,
    pub query_scaling: Option<QueryScaling>,
    /// Whether queries and keys get an RMS norm without gains.
    pub has_unit_qk_norm: bool,
    /// Whether values get an RMS norm without gains.
    pub has_unit_value_norm: bool,
    /// Whether the query projection also yields a gate for the attention's output.
    pub has_output_gate: bool,
    /// An earlier layer whose keys and values this layer reads instead of computing its own. Such layers come last.
    pub kv_source_layer: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertConfig {
    pub shape: ExpertShape,
    pub weighting: ExpertWeighting,
}

impl LayerConfig {
    pub fn get_attention(&self) -> Option<&AttentionConfig> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaRule(_) => None,
        }
    }

    /// The shape of the keys and values that this one layer stores.
    pub(super) fn get_kv_shape(&self) -> Option<KvShape> {
        let attention = self.get_attention().filter(|attention| attention.kv_source_layer.is_none())?;
        Some(KvShape {
            layer_count: 1,
            kv_head_count: attention.kv_head_count,
            head_size: attention.head_size,
        })
    }

    /// The output sizes of the mixer's input projections.
    pub(super) fn list_projection_sizes(&self) -> Vec<usize> {
        let attention = match self.mixer {
            Mixer::Attention(attention) => attention,
            Mixer::DeltaRule(shape) => return shape.list_projection_sizes().to_vec(),
        };
        let (query_size, kv_size) = (self.get_mixer_size(), attention.kv_head_count * attention.head_size);
        match attention {
            AttentionConfig { kv_source_layer: Some(_), .. } => vec![query_size],
            AttentionConfig { has_output_gate: true, .. } => vec![query_size, kv_size, kv_size, query_size],
            _ => vec![query_size, kv_size, kv_size],
        }
    }

    /// The input size of the mixer's output projection.
    pub fn get_mixer_size(&self) -> usize {
        match self.mixer {
            Mixer::Attention(attention) => attention.head_count.saturating_mul(attention.head_size),
            Mixer::DeltaRule(shape) => shape.value_head_count * shape.head_size,
        }
    }
}

impl ModelConfig {
    pub fn get_all_layers(&self) -> Range<usize> {
        0..self.layers.len()
    }

    /// The KV caches of `layers`: one for each head configuration, in the order of first use.
    pub fn list_kv_shapes(&self, layers: &Range<usize>) -> Vec<KvShape> {
        let mut shapes: Vec<KvShape> = Vec::new();
        for shape in self.layers[layers.clone()].iter().filter_map(LayerConfig::get_kv_shape) {
            match shapes.iter_mut().find(|existing| KvShape { layer_count: 1, ..**existing } == shape) {
                Some(existing) => existing.layer_count += 1,
                None => shapes.push(shape),
            }
        }
        shapes
    }

    /// The size of one page of the KV caches of `layers`.
    pub fn count_page_bytes(&self, layers: &Range<usize>) -> usize {
        self.list_kv_shapes(layers).into_iter().map(|shape| shape.page_bytes()).sum()
    }

    /// The recurrent state of `layers`, if any of them has one.
    pub fn get_recurrent_shape(&self, layers: &Range<usize>) -> Option<RecurrentShape> {
        let shapes = self.layers[layers.clone()].iter().filter_map(|layer| match layer.mixer {
            Mixer::DeltaRule(shape) => Some(shape),
            Mixer::Attention(_) => None,
        });
        shapes.reduce(|sum, _| RecurrentShape { layer_count: sum.layer_count + 1, ..sum })
    }

    pub fn get_expert_shape(&self) -> Option<ExpertShape> {
        self.layers.iter().find_map(|layer| Some(layer.experts?.shape))
    }

    /// The step sizes of this model on `device`.
    pub fn get_batch_limits(&self, device: &dyn DeviceMemory) -> BatchLimits {
        let Some(shape) = self.get_expert_shape() else { return device.get_limits() };
        let limits = device.get_expert_limits(shape);
        BatchLimits {
            max_draft_step_rows: limits.max_draft_step_rows.min(MAX_EXPERT_DRAFT_STEP_ROWS),
            ..limits
        }
    }

    /// Whether the layers can be divided among devices, which pass on only the residual stream.
    pub fn can_split_layers(&self) -> bool {
        self.per_layer_input_size.is_none() && self.get_last_storing_layer() + 1 == self.layers.len()
    }

    /// The last layer that stores keys and values. After that, only rows with logits need to be computed.
    pub(super) fn get_last_storing_layer(&self) -> usize {
        self.layers.iter().rposition(|layer| layer.get_kv_shape().is_some()).unwrap_or(0)
    }

    /// The number of layers before the exposed hidden states: half of the layer count, rounded up, and at
    /// most the index of the last storing layer.
    pub(super) fn get_hidden_state_depth(&self) -> usize {
        self.layers.len().div_ceil(2).min(self.get_last_storing_layer())
    }
}
