//! A decoder's weights: located in a GGUF file with checked shapes, and then loaded onto a backend.

mod finder;
mod layout;
mod tensor_rows;
#[cfg(test)]
mod tests;

use super::config::AttentionConfig;
use super::{LoadMonitor, ModelError};
use crate::backend::{Backend, ExpertWeighting, LinearSpec};
use crate::gguf::Gguf;

/// An index in [`Weights::vectors`].
pub type VectorIndex = usize;
/// An index in [`Weights::linears`].
pub type LinearIndex = usize;

/// One layer's weights. The optional ones exist only in some architectures.
pub struct LayerWeights {
    pub mixer_norm: VectorIndex,
    pub mixer_block: BlockWeights,
    pub mixer: MixerWeights,
    pub post_mixer_norm: Option<VectorIndex>,
    pub feed_forward_norm: VectorIndex,
    pub dense: Option<BlockWeights>,
    pub experts: Option<ExpertWeights>,
    pub post_feed_forward_norm: Option<VectorIndex>,
    pub per_layer_input: Option<PerLayerWeights>,
    /// Multiplies the residual stream after the layer.
    pub output_scale: f32,
}

/// The projections from the hidden size and back to it.
#[derive(Clone, Copy)]
pub struct BlockWeights {
    pub first: LinearIndex,
    pub second: LinearIndex,
}

pub enum MixerWeights {
    Attention(AttentionConfig, AttentionWeights),
    DeltaRule(DeltaRuleWeights),
}

pub struct AttentionWeights {
    pub query_norm: Option<VectorIndex>,
    pub key_norm: Option<VectorIndex>,
    pub value_norm: Option<VectorIndex>,
    pub sinks: Option<VectorIndex>,
}

/// The fields of a [`DeltaRuleLayer`](crate::backend::DeltaRuleLayer).
pub struct DeltaRuleWeights {
    pub convolution: VectorIndex,
    pub decay_rates: VectorIndex,
    pub decay_biases: VectorIndex,
    pub norm: VectorIndex,
}

pub struct ExpertWeights {
    /// Yields the logit of the shared expert's weight.
    pub shared_gate: Option<LinearIndex>,
    /// Replaces the layer's feed-forward norm for the router, as `input_norm` does for the routed experts.
    pub router_norm: Option<VectorIndex>,
    pub router: LinearIndex,
    pub weighting: ExpertWeighting,
    pub input_norm: Option<VectorIndex>,
    pub block: BlockWeights,
    pub output_scales: Option<VectorIndex>,
    /// Applied to the sum of the routed experts, as `shared_norm` is to the shared expert's output.
    pub routed_norm: Option<VectorIndex>,
    pub shared_norm: Option<VectorIndex>,
}

/// The block that adds a layer's own input.
pub struct PerLayerWeights {
    pub block: BlockWeights,
    pub post_norm: VectorIndex,
}

/// The weights that derive every layer's [`PerLayerInput`](crate::backend::PerLayerInput) from a token.
pub struct PerLayerEmbedding {
    pub table: LinearIndex,
    /// Multiplies the rows of `table`.
    pub scale: f32,
    pub projection: LinearIndex,
    pub norm: VectorIndex,
    pub epsilon: f32,
}

pub struct HeadWeights {
    pub norm: VectorIndex,
    pub linear: LinearIndex,
}

/// The weights of a range of layers: either located in a file, or loaded on a backend.
pub struct Weights<Vector, Linear> {
    pub vectors: Vec<Vector>,
    /// The layers' and the head's in the order of their use, then the rest.
    pub linears: Vec<Linear>,
    /// Present if the range starts at the first layer. It equals the head's index if the two are tied.
    pub embedding: Option<LinearIndex>,
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    pub layers: Vec<LayerWeights>,
    /// Present if the range ends at the last layer.
    pub head: Option<HeadWeights>,
}

/// Vectors and biases are in memory, and matrices in the file.
pub type StoredWeights<'a> = Weights<Vec<f32>, LinearSpec<'a>>;

impl StoredWeights<'_> {
    pub fn load<B: Backend>(
        self,
        gguf: &Gguf,
        backend: &B,
        monitor: &LoadMonitor,
    ) -> Result<Weights<B::Vector, B::Linear>, ModelError> {
        let Self { vectors, linears, embedding, per_layer_embedding, layers, head } = self;
        let add_path = |cause| ModelError::from_device(gguf.path(), cause);
        let vectors = vectors.into_iter().map(|values| backend.load_vector(values));
        let linears = Vec::from_iter(linears.into_iter().map(|spec| monitor.attach_to_linear(spec)));
        Ok(Weights {
            vectors: vectors.collect::<Result<_, _>>().map_err(add_path)?,
            linears: backend.load_linears(&linears).map_err(add_path)?,
            embedding,
            per_layer_embedding,
            layers,
            head,
        })
    }
}
