//! The conformance cases of attention, including the rotary embedding and the KV cache.

use std::fmt;

use super::pipeline::{EMBEDDING_SCALE, EPSILON, HIDDEN_SIZE, MAX_GAIN, Pipeline, PipelineBuilder};
use super::schedule::CAPACITY;
use crate::backend::AttentionWindow::{self, Chunked, Full, Sliding};
use crate::backend::{
    AttentionParams, Backend, DeviceError, KvShape, QkTransform, QueryScaling, RopeConfig, RopePairs,
};

#[derive(Clone, Copy, Debug)]
pub struct AttentionCase {
    head_count: usize,
    kv_head_count: usize,
    pub head_size: usize,
    window: AttentionWindow,
    variant: Variant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    WithoutRope,
    /// Rotates interleaved pairs.
    Plain,
    /// Rotates three quarters of each head in halves, normalizes all heads, scales the queries, and selects logit rows.
    /// It has sinks and an output gate.
    Gated,
    /// Like `Gated`, but instead of the sinks and the gate, the queries come from a later layer without keys.
    SharedCache,
}

impl AttentionCase {
    /// The other head sizes of real models, one that a GPU's two blocks do not divide, and more heads per KV head than
    /// a GPU's tile has.
    pub(super) const OTHER_SHAPES: [Self; 6] = [
        Self::new([8, 2, 64], Full, Variant::WithoutRope),
        Self::new([7, 1, 96], Full, Variant::Gated),
        Self::new([2, 2, 256], Sliding(40), Variant::SharedCache),
        Self::new([1, 1, 272], Chunked(1), Variant::Gated),
        Self::new([2, 1, 512], Full, Variant::Gated),
        Self::new([36, 2, 16], Sliding(1), Variant::Plain),
    ];

    const fn new(
        [head_count, kv_head_count, head_size]: [usize; 3],
        window: AttentionWindow,
        variant: Variant,
    ) -> Self {
        Self { head_count, kv_head_count, head_size, window, variant }
    }

    /// Together they cover every option of attention.
    pub(super) fn list_for_head_size(head_size: usize) -> [Self; 3] {
        [(Full, Variant::Plain), (Sliding(21), Variant::Gated), (Chunked(43), Variant::SharedCache)]
            .map(|(window, variant)| Self::new([6, 2, head_size], window, variant))
    }

    fn build_rope(self) -> Option<RopeConfig> {
        let (pairs, pair_count) = match self.variant {
            Variant::WithoutRope => return None,
            Variant::Plain => (RopePairs::Interleaved, self.head_size / 2),
            Variant::Gated | Variant::SharedCache => (RopePairs::Halves, self.head_size * 3 / 8),
        };
        let frequencies = Vec::from_iter((0..pair_count).map(|pair| 0.9_f64.powi(pair as i32)));
        let long_frequencies = frequencies.iter().map(|frequency| frequency / 3.0).collect();
        Some(RopeConfig { pairs, frequencies, long_frequencies, magnitude: 1.25 })
    }

    pub(super) fn build_pipeline<'a, B: Backend>(
        self,
        builder: &mut PipelineBuilder<'a, B>,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        let (Self { head_count, kv_head_count, head_size, window, variant }, backend) =
            (self, builder.backend);
        let (is_gated, shares_cache) = (variant == Variant::Gated, variant == Variant::SharedCache);
        let is_extended = is_gated || shares_cache;
        let sizes = [head_count, kv_head_count, kv_head_count, head_count].map(|count| count * head_size);
        let params = AttentionParams { layer: 1, head_count, window, scale: (head_size as f32).powf(-0.5) };

        let gains = builder.generate_vector(HIDDEN_SIZE, MAX_GAIN)?;
        let mut generate_norm = || is_extended.then(|| builder.generate_vector(head_size, 2.0)).transpose();
        let norms = [generate_norm()?, generate_norm()?, generate_norm()?];
        let sinks = is_gated.then(|| builder.generate_vector(head_count, 6.0)).transpose()?;
        let mut qkv = builder.generate_projection(HIDDEN_SIZE, &sizes[..3 + usize::from(is_gated)])?;
        let mut later_queries =
            shares_cache.then(|| builder.generate_projection(HIDDEN_SIZE, &sizes[..1])).transpose()?;
        let (mut result, mut output) =
            (backend.create_linear_input(sizes[0])?, builder.generate_projection(sizes[0], &[HIDDEN_SIZE])?);
        let mut cache = backend
            .create_kv_cache(KvShape { layer_count: 2, kv_head_count, head_size }, CAPACITY.page_count)?;
        let mut rope = self.build_rope().map(|rope| backend.create_rope_tables(&rope)).transpose()?;

        builder.build(HIDDEN_SIZE, EMBEDDING_SCALE, move |step, stream| {
            rope.iter_mut().try_for_each(|tables| backend.update_rope_tables(step, tables))?;
            let [query_norm, key_norm, value_norm] = norms.each_ref().map(Option::as_ref);
            let query_scaling = is_extended.then_some(QueryScaling { slope: 0.2, period: 25, offset: 1 });
            let create_transform = || QkTransform {
                query_norm,
                key_norm,
                value_norm,
                epsilon: EPSILON,
                rope: rope.as_ref(),
                query_scaling,
            };
            stream.normalize(step, Some(&gains))?;
            let mut queries = qkv.apply(step, &mut stream.normalized)?;
            backend.store_keys_values(step, params, create_transform(), queries, &mut cache)?;
            if is_extended {
                stream.select_logit_rows(step)?;
            }
            if let Some(later_queries) = &mut later_queries {
                stream.normalize(step, Some(&gains))?;
                queries = later_queries.apply(step, &mut stream.normalized)?;
                backend.store_keys_values(step, params, create_transform(), queries, &mut cache)?;
            }
            backend.compute_attention(step, params, sinks.as_ref(), queries, &cache, &mut result)?;
            stream.add_update(step, output.apply(step, &mut result)?)
        })
    }
}

impl fmt::Display for AttentionCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attention, {}/{} heads of {}", self.head_count, self.kv_head_count, self.head_size)?;
        match self.window {
            Full => (),
            Sliding(length) => write!(f, ", window {length}")?,
            Chunked(length) => write!(f, ", chunks of {length}")?,
        }
        f.write_str(match self.variant {
            Variant::WithoutRope | Variant::Plain => "",
            Variant::Gated => ", sinks and gate",
            Variant::SharedCache => ", shared cache",
        })
    }
}
