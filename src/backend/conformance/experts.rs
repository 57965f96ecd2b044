//! The conformance case of a mixture of experts.

use super::pipeline::{Pipeline, PipelineBuilder};
use super::random::{StoredMatrix, estimate_weight_rms};
use super::schedule::ROW_COUNT;
use crate::backend::{
    Activation, Backend, DeviceError, ExpertLayer, ExpertShape, ExpertWeighting, LinearPart, LinearSpec,
    ResidualUpdate,
};
use crate::gguf::WeightType;

/// More than the lanes of a GPU's warp.
const EXPERT_COUNT: usize = 34;
/// With it, the step sizes of the checks reach every group size of a GPU.
const ACTIVE_COUNT: usize = 4;
/// A power of two, so that every backend's router gets the exact f16 embeddings and selects the same experts.
const EMBEDDING_SCALE: f32 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertCase {
    pub weight_type: WeightType,
    pub weighting: ExpertWeighting,
    /// With GELU, the input and the gate's output exceed f16's range.
    pub activation: Activation,
}

impl ExpertCase {
    pub(super) fn build_pipeline<'a, B: Backend>(
        self,
        builder: &mut PipelineBuilder<'a, B>,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        let (Self { weight_type, weighting, activation }, backend) = (self, builder.backend);
        // Where the block size allows, three chunks of a GPU's weights, and no multiple of its padding.
        let (hidden_size, intermediate_size) =
            if weight_type.block_layout().0 > 32 { (256, 256) } else { (288, 96) };
        let shape = ExpertShape {
            expert_count: EXPERT_COUNT,
            active_count: ACTIVE_COUNT,
            hidden_size,
            intermediate_size,
        };
        // For every weight type, the gate and up values have a deviation near 3, and the biases are as significant.
        let weight_rms = estimate_weight_rms(weight_type);
        let max_gain = if activation == Activation::Gelu {
            20_000.0
        } else {
            5.0 / (weight_rms * (hidden_size as f32).sqrt())
        };
        let gains = builder.generate_vector(hidden_size, max_gain)?;

        let mut load_experts = |[output_size, input_size]: [usize; 2], max_biases: &[Option<f32>]| {
            let parts = (max_biases.iter())
                .map(|&bias| {
                    builder.generate_part(weight_type, [EXPERT_COUNT * output_size, input_size], bias)
                })
                .collect();
            builder.load_linear(LinearSpec { parts, max_rows: ROW_COUNT, experts: Some(shape) })
        };
        let input_bias = (weighting != ExpertWeighting::SigmoidOnInput).then_some(1.0);
        let gate_up = load_experts([intermediate_size, hidden_size], &[input_bias; 2])?;
        let down = load_experts([hidden_size, intermediate_size], &[Some(30.0 * weight_rms)])?;
        let output_scales = builder.generate_vector(EXPERT_COUNT, 2.0)?;
        let router = generate_router(builder, hidden_size);
        let mut router = builder.load_projection(vec![router])?;
        let (mut workspace, mut output) = (
            backend.create_expert_workspace(shape)?,
            backend.create_linear_output(ROW_COUNT, &[hidden_size])?,
        );

        builder.build(hidden_size, EMBEDDING_SCALE, move |step, stream| {
            stream.normalize(step, None)?;
            let logits = router.apply(step, &mut stream.normalized)?;
            stream.normalize(step, Some(&gains))?;
            let layer = ExpertLayer {
                gate_up: &*gate_up,
                down: &*down,
                activation,
                weighting,
                output_scales: Some(&output_scales),
            };
            backend.apply_experts(
                step,
                layer,
                logits,
                &mut stream.normalized,
                &mut workspace,
                &mut output,
            )?;
            let update = ResidualUpdate {
                values: &mut output,
                norm: None,
                scale: 1.0 / weight_rms,
                residual_scale: 1.0,
            };
            stream.add_and_normalize(step, Some(update), None)
        })
    }
}

/// Most rows select expert 0, which thus fills several of a GPU's groups, and none selects expert 5. Two pairs of experts
/// have equal logits: in one lane of a GPU, and in two.
fn generate_router<B: Backend>(builder: &mut PipelineBuilder<B>, hidden_size: usize) -> LinearPart<'static> {
    let mut matrix =
        StoredMatrix::generate(builder.take_seed(), WeightType::F16, [EXPERT_COUNT, hidden_size]);
    let row_bytes = WeightType::F16.compute_stored_bytes(hidden_size);
    for (source, destination) in [(1, 33), (2, 7)] {
        matrix.bytes.copy_within(source * row_bytes..(source + 1) * row_bytes, destination * row_bytes);
    }
    // With it, the selected logits have both signs.
    let mut bias = vec![-2.0; EXPERT_COUNT];
    (bias[0], bias[5]) = (1.0, -100.0);
    LinearPart { source: Box::new(matrix), bias: Some(bias) }
}
