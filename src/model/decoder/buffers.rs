//! The caches and activation buffers of a decoder. Layers with equal dimensions share their activation buffers.

use std::ops::Range;

use crate::backend::{Backend, CacheCapacity, DeviceError, ExpertShape, KvShape};
use crate::model::ModelConfig;
use crate::model::config::{LayerConfig, Mixer};

/// The buffers that a step writes. Each activation buffer is `[row][width]`.
pub struct Buffers<B: Backend> {
    /// One per [`ModelConfig::list_kv_shapes`].
    pub kv_caches: Vec<B::KvCache>,
    pub recurrent_states: Option<B::RecurrentStates>,
    /// One per [`ModelConfig::ropes`].
    pub rope_tables: Vec<B::RopeTables>,
    pub residual: B::Tensor,
    /// The residual of the logit rows, from the last storing layer's attention onward.
    pub logit_residual: B::Tensor,
    pub hidden_states: B::Tensor,
    pub normalized: B::LinearInput,
    pub blocks: Vec<BlockBuffers<B>>,
    pub experts: Option<ExpertBuffers<B>>,
    pub per_layer_inputs: Option<PerLayerBuffers<B>>,
    /// The output of the latest block, which is added to `residual`.
    pub update: B::LinearOutput,
    pub logits: B::LinearOutput,
    /// One per layer of the decoder.
    pub layers: Vec<LayerBuffers>,
}

/// The values between the two linear layers of a mixer or of a feed-forward block.
pub struct BlockBuffers<B: Backend> {
    /// The output sizes of the first linear layer, and the input size of the second.
    sizes: (Vec<usize>, usize),
    pub projections: B::LinearOutput,
    pub result: B::LinearInput,
}

pub struct ExpertBuffers<B: Backend> {
    pub router_logits: B::LinearOutput,
    pub workspace: B::ExpertWorkspace,
    pub shared_gate: B::LinearOutput,
    pub shared_update: B::LinearOutput,
}

pub struct PerLayerBuffers<B: Backend> {
    /// `[row][layer][per_layer_input_size]`, as is `projections`.
    pub embeddings: B::Tensor,
    pub projections: B::LinearOutput,
    pub block: BlockBuffers<B>,
}

/// Which of the shared buffers a layer uses.
#[derive(Clone, Copy)]
pub struct LayerBuffers {
    /// An index in [`Buffers::blocks`], as is `dense`.
    pub mixer: usize,
    pub dense: Option<usize>,
    /// An index in [`Buffers::kv_caches`]; unused by a recurrent layer.
    pub kv_cache: usize,
    /// The layer's index in that KV cache, or in the recurrent states.
    pub cache_layer: usize,
}

impl<B: Backend> Buffers<B> {
    pub fn new(
        backend: &B,
        config: &ModelConfig,
        layers: &Range<usize>,
        CacheCapacity { page_count, state_count }: CacheCapacity,
    ) -> Result<Self, DeviceError> {
        let &ModelConfig { vocab_size, hidden_size, .. } = config;
        let limits = config.get_batch_limits(backend);
        let max_logit_rows =
            if layers.end == config.layers.len() { limits.get_max_logit_rows(vocab_size) } else { 0 };
        let create_output = |size| backend.create_linear_output(limits.max_rows, &[size]);

        let (kv_shapes, layer_configs) = (config.list_kv_shapes(layers), &config.layers[layers.clone()]);
        let mut blocks = Vec::new();
        let mut layer_buffers = Vec::new();
        for (offset, layer) in layer_configs.iter().enumerate() {
            let mut find_block =
                |sizes| BlockBuffers::find_or_create(backend, limits.max_rows, &mut blocks, sizes);
            let source_layer = layer.get_attention().and_then(|attention| attention.kv_source_layer);
            let source_offset = source_layer.map_or(offset, |index| index - layers.start);
            let (kv_cache, cache_layer) = locate_cache(layer_configs, source_offset, &kv_shapes);
            layer_buffers.push(LayerBuffers {
                mixer: find_block((layer.list_projection_sizes(), layer.get_mixer_size()))?,
                dense: layer.dense_size.map(|size| find_block((vec![size; 2], size))).transpose()?,
                kv_cache,
                cache_layer,
            });
        }

        let create_expert_buffers = |shape: ExpertShape| {
            Ok::<_, DeviceError>(ExpertBuffers {
                router_logits: create_output(shape.expert_count)?,
                workspace: backend.create_expert_workspace(shape)?,
                shared_gate: create_output(1)?,
                shared_update: create_output(hidden_size)?,
            })
        };
        let create_per_layer_buffers = |size: usize| {
            Ok::<_, DeviceError>(PerLayerBuffers {
                embeddings: backend.create_tensor(config.layers.len() * size)?,
                projections: create_output(config.layers.len() * size)?,
                block: BlockBuffers::new(backend, limits.max_rows, (vec![size], size))?,
            })
        };
        Ok(Self {
            kv_caches: (kv_shapes.iter())
                .map(|&shape| backend.create_kv_cache(shape, page_count))
                .collect::<Result<_, _>>()?,
            recurrent_states: (config.get_recurrent_shape(layers))
                .map(|shape| backend.create_recurrent_states(shape, state_count))
                .transpose()?,
            rope_tables: (config.ropes.iter())
                .map(|rope| backend.create_rope_tables(rope))
                .collect::<Result<_, _>>()?,
            residual: backend.create_tensor(hidden_size)?,
            logit_residual: backend.create_tensor(hidden_size)?,
            hidden_states: backend.create_tensor(hidden_size)?,
            normalized: backend.create_linear_input(hidden_size)?,
            blocks,
            experts: config.get_expert_shape().map(create_expert_buffers).transpose()?,
            per_layer_inputs: config.per_layer_input_size.map(create_per_layer_buffers).transpose()?,
            update: create_output(hidden_size)?,
            logits: backend.create_linear_output(max_logit_rows, &[vocab_size])?,
            layers: layer_buffers,
        })
    }
}

impl<B: Backend> BlockBuffers<B> {
    fn new(backend: &B, max_rows: usize, sizes: (Vec<usize>, usize)) -> Result<Self, DeviceError> {
        Ok(Self {
            projections: backend.create_linear_output(max_rows, &sizes.0)?,
            result: backend.create_linear_input(sizes.1)?,
            sizes,
        })
    }

    /// Returns the index in `blocks` of the buffers with `sizes`.
    fn find_or_create(
        backend: &B,
        max_rows: usize,
        blocks: &mut Vec<Self>,
        sizes: (Vec<usize>, usize),
    ) -> Result<usize, DeviceError> {
        if let Some(index) = blocks.iter().position(|block| block.sizes == sizes) {
            return Ok(index);
        }
        blocks.push(Self::new(backend, max_rows, sizes)?);
        Ok(blocks.len() - 1)
    }
}

/// Returns [`LayerBuffers::kv_cache`] and [`LayerBuffers::cache_layer`] of `layers[index]`, which has its own state.
fn locate_cache(layers: &[LayerConfig], index: usize, kv_shapes: &[KvShape]) -> (usize, usize) {
    let earlier_layers = layers[..index].iter();
    let Some(shape) = layers[index].get_kv_shape() else {
        return (0, earlier_layers.filter(|layer| matches!(layer.mixer, Mixer::DeltaRule(_))).count());
    };
    let kv_cache =
        kv_shapes.iter().take_while(|&&cache| KvShape { layer_count: 1, ..cache } != shape).count();
    (kv_cache, earlier_layers.filter(|layer| layer.get_kv_shape() == Some(shape)).count())
}
