//! The pipelines of the dense, row-wise operations. [`Case`](super::Case) says what each covers.

use super::pipeline::{
    EMBEDDING_SCALE, EPSILON, HIDDEN_SIZE, MAX_GAIN, Pipeline, PipelineBuilder, Projection, ResidualStream,
};
use crate::backend::{Activation, Backend, Branch, DeviceError, PerLayerInput, ResidualUpdate};
use crate::gguf::WeightType;

/// More than the 2,048 values that a GPU block covers in one pass.
const WIDE_SIZE: usize = 2100;
const INTERMEDIATE_SIZE: usize = 100;
/// With it, a gate's output exceeds f16's range in many rows.
const OVERFLOWING_GAIN: f32 = 40.0;

/// At least two chunks of a GPU's weights, and no multiple of its padding unless `weight_type` requires it.
pub fn choose_input_size(weight_type: WeightType) -> usize {
    if weight_type.block_layout().0 > 32 { 512 } else { 288 }
}

/// A norm, and a gate between two linear layers.
struct GatedBlock<'a, B: Backend> {
    backend: &'a B,
    activation: Activation,
    gains: B::Vector,
    gate_up: Projection<'a, B>,
    gated: B::LinearInput,
    down: Projection<'a, B>,
}

impl<'a, B: Backend> GatedBlock<'a, B> {
    /// With `down_type`, the last layer has that type and a bias.
    fn generate(
        builder: &mut PipelineBuilder<'a, B>,
        activation: Activation,
        [hidden_size, intermediate_size]: [usize; 2],
        max_gain: f32,
        down_type: Option<WeightType>,
    ) -> Result<Self, DeviceError> {
        // Where the hidden size allows, the second part has another type than the first, as in a Q4_K_M file.
        let up_type =
            down_type.filter(|weight_type| hidden_size.is_multiple_of(weight_type.block_layout().0));
        let gate_up = [(WeightType::F16, None), (up_type.unwrap_or(WeightType::F16), Some(1.0))].map(
            |(weight_type, bias)| builder.generate_part(weight_type, [intermediate_size, hidden_size], bias),
        );
        let down = builder.generate_part(
            down_type.unwrap_or(WeightType::F16),
            [hidden_size, intermediate_size],
            down_type.map(|_| 1.0),
        );
        Ok(Self {
            backend: builder.backend,
            activation,
            gains: builder.generate_vector(hidden_size, max_gain)?,
            gate_up: builder.load_projection(gate_up.into())?,
            gated: builder.backend.create_linear_input(intermediate_size)?,
            down: builder.load_projection(vec![down])?,
        })
    }

    fn apply(
        &mut self,
        step: &B::Step<'_>,
        stream: &mut ResidualStream<B>,
    ) -> Result<&mut B::LinearOutput, DeviceError> {
        stream.normalize(step, Some(&self.gains))?;
        let gate_up = self.gate_up.apply(step, &mut stream.normalized)?;
        self.backend.apply_gate(step, self.activation, gate_up, &mut self.gated)?;
        self.down.apply(step, &mut self.gated)
    }

    fn build_pipeline(
        mut self,
        builder: &mut PipelineBuilder<'a, B>,
        hidden_size: usize,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        builder.build(hidden_size, EMBEDDING_SCALE, move |step, stream| {
            let update = self.apply(step, stream)?;
            stream.add_update(step, update)
        })
    }
}

pub fn build_linear<'a, B: Backend>(
    builder: &mut PipelineBuilder<'a, B>,
    weight_type: WeightType,
) -> Result<Pipeline<'a, B>, DeviceError> {
    if weight_type != WeightType::F16 {
        return GatedBlock::generate(
            builder,
            Activation::Silu,
            [HIDDEN_SIZE, 1536],
            MAX_GAIN,
            Some(weight_type),
        )?
        .build_pipeline(builder, HIDDEN_SIZE);
    }
    let size = choose_input_size(weight_type);
    let part = builder.generate_part(weight_type, [size, size], Some(1.0));
    let (gains, mut linear) =
        (builder.generate_vector(size, MAX_GAIN)?, builder.load_projection(vec![part])?);
    builder.build(size, EMBEDDING_SCALE, move |step, stream| {
        stream.normalize(step, Some(&gains))?;
        let update = linear.apply(step, &mut stream.normalized)?;
        stream.add_update(step, update)
    })
}

pub fn build_norm<'a, B: Backend>(
    builder: &mut PipelineBuilder<'a, B>,
) -> Result<Pipeline<'a, B>, DeviceError> {
    let gains = builder.generate_vector(HIDDEN_SIZE, 100_000.0)?;
    let mut linear = builder.generate_projection(HIDDEN_SIZE, &[HIDDEN_SIZE])?;
    // The second update, without a norm, exposes the scale of the product. The embedding is as large as the updates.
    builder.build(HIDDEN_SIZE, 30_000.0, move |step, stream| {
        stream.normalize(step, Some(&gains))?;
        for (norm, scale) in [(Some(&gains), 0.5), (None, 0.1)] {
            let values = linear.apply(step, &mut stream.normalized)?;
            stream.add_and_normalize(
                step,
                Some(ResidualUpdate { values, norm, scale, residual_scale: 1.5 }),
                Some(&gains),
            )?;
        }
        Ok(())
    })
}

pub fn build_gate<'a, B: Backend>(
    builder: &mut PipelineBuilder<'a, B>,
    activation: Activation,
) -> Result<Pipeline<'a, B>, DeviceError> {
    let (sizes, max_gain, down_type) = match activation {
        Activation::Silu => ([WIDE_SIZE, INTERMEDIATE_SIZE], MAX_GAIN, None),
        Activation::Gelu => ([HIDDEN_SIZE, WIDE_SIZE], OVERFLOWING_GAIN, Some(WeightType::F16)),
        // About a sixth of the values are beyond the limits.
        Activation::ClampedSilu => ([HIDDEN_SIZE, INTERMEDIATE_SIZE], 1.5, None),
    };
    GatedBlock::generate(builder, activation, sizes, max_gain, down_type)?.build_pipeline(builder, sizes[0])
}

pub fn build_per_layer_gate<'a, B: Backend>(
    builder: &mut PipelineBuilder<'a, B>,
) -> Result<Pipeline<'a, B>, DeviceError> {
    const SIZE: usize = 42;
    const WIDTH: usize = 4 * SIZE;
    let (backend, table) = (builder.backend, builder.generate_table(WeightType::F16, WIDTH)?);
    let (mut embeddings, mut gated) = (backend.create_tensor(WIDTH)?, backend.create_linear_input(SIZE)?);
    let mut projections = builder.generate_projection(HIDDEN_SIZE, &[WIDTH])?;
    let mut gate = builder.generate_projection(HIDDEN_SIZE, &[SIZE])?;
    let (mut down, norm) =
        (builder.generate_projection(SIZE, &[HIDDEN_SIZE])?, builder.generate_vector(SIZE, 1.0)?);
    builder.build(HIDDEN_SIZE, 200_000.0, move |step, stream| {
        backend.embed_tokens(step, &table, 1.0, &mut embeddings)?;
        stream.normalize(step, None)?;
        let projections = projections.apply(step, &mut stream.normalized)?;
        stream.select_logit_rows(step)?;
        stream.normalize(step, None)?;
        let gate = gate.apply(step, &mut stream.normalized)?;
        let input =
            PerLayerInput { layer: 3, embeddings: &embeddings, projections, norm: &norm, epsilon: EPSILON };
        backend.apply_per_layer_gate(step, Activation::Gelu, gate, input, &mut gated)?;
        stream.add_update(step, down.apply(step, &mut gated)?)
    })
}

pub fn build_merge<'a, B: Backend>(
    builder: &mut PipelineBuilder<'a, B>,
    has_norms: bool,
) -> Result<Pipeline<'a, B>, DeviceError> {
    let mut generate_branch = || {
        let (sizes, max_gain) =
            ([HIDDEN_SIZE, INTERMEDIATE_SIZE], if has_norms { MAX_GAIN } else { OVERFLOWING_GAIN });
        let norm = has_norms.then(|| builder.generate_vector(HIDDEN_SIZE, 1.0)).transpose()?;
        Ok::<_, DeviceError>((GatedBlock::generate(builder, Activation::Gelu, sizes, max_gain, None)?, norm))
    };
    let ((mut routed, routed_norm), (mut shared, shared_norm)) = (generate_branch()?, generate_branch()?);
    let (backend, mut gate) = (builder.backend, builder.generate_projection(HIDDEN_SIZE, &[1])?);
    builder.build(HIDDEN_SIZE, 0.5, move |step, stream| {
        stream.normalize(step, None)?;
        let gate = (!has_norms).then(|| gate.apply(step, &mut stream.normalized)).transpose()?;
        let (values, shared) = (routed.apply(step, stream)?, shared.apply(step, stream)?);
        let routed = Branch { values: &mut *values, norm: routed_norm.as_ref() };
        let shared = Branch { values: shared, norm: shared_norm.as_ref() };
        backend.merge_branches(step, routed, shared, gate.as_deref(), EPSILON)?;
        stream.add_update(step, values)
    })
}

pub fn build_soft_cap<'a, B: Backend>(
    builder: &mut PipelineBuilder<'a, B>,
) -> Result<Pipeline<'a, B>, DeviceError> {
    let (backend, mut input) = (builder.backend, builder.backend.create_linear_input(HIDDEN_SIZE)?);
    let (table, mut embeddings) =
        (builder.generate_table(WeightType::F16, HIDDEN_SIZE)?, backend.create_tensor(HIDDEN_SIZE)?);
    let mut head = builder.generate_projection(HIDDEN_SIZE, &[WIDE_SIZE])?;
    builder.build(WIDE_SIZE, EMBEDDING_SCALE, move |step, stream| {
        backend.embed_tokens(step, &table, 1.0, &mut embeddings)?;
        backend.add_and_normalize(step, &mut embeddings, None, None, EPSILON, &mut input)?;
        let logits = head.apply(step, &mut input)?;
        backend.cap_logits(step, 3.0, logits)?;
        stream.add_update(step, logits)
    })
}
