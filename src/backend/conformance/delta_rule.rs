//! The conformance case of the gated delta rule.

use super::pipeline::{EMBEDDING_SCALE, EPSILON, HIDDEN_SIZE, MAX_GAIN, Pipeline, PipelineBuilder};
use super::random::generate_floats;
use super::schedule::CAPACITY;
use crate::backend::{Backend, DeltaRuleLayer, DeviceError, RecurrentShape};

/// From a state that lasts for a whole sequence to one that lasts for a few positions.
const DECAY_RATES: [f32; 4] = [-0.0001, -0.03, -0.2, -1.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRuleCase {
    pub head_size: usize,
    pub convolution_width: usize,
}

impl DeltaRuleCase {
    pub(super) fn build_pipeline<'a, B: Backend>(
        self,
        builder: &mut PipelineBuilder<'a, B>,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        let (Self { head_size, convolution_width }, backend) = (self, builder.backend);
        let value_head_count = DECAY_RATES.len();
        let shape = RecurrentShape {
            layer_count: 2,
            key_head_count: 2,
            value_head_count,
            head_size,
            convolution_width,
        };
        let (gains, norm) =
            (builder.generate_vector(HIDDEN_SIZE, MAX_GAIN)?, builder.generate_vector(head_size, 2.0)?);
        let convolution = builder.generate_vector(shape.count_channels() * convolution_width, 1.0)?;
        // The first is so large that a naive softplus overflows.
        let mut decay_biases = generate_floats(builder.take_seed(), value_head_count, 2.0);
        decay_biases[0] = 100.0;
        let (decay_rates, decay_biases) =
            (backend.load_vector(DECAY_RATES.into())?, backend.load_vector(decay_biases)?);
        let mut projections = builder.generate_projection(HIDDEN_SIZE, &shape.list_projection_sizes())?;
        let mut result = backend.create_linear_input(value_head_count * head_size)?;
        let mut output = builder.generate_projection(value_head_count * head_size, &[HIDDEN_SIZE])?;
        let mut states = backend.create_recurrent_states(shape, CAPACITY.state_count)?;

        builder.build(HIDDEN_SIZE, EMBEDDING_SCALE, move |step, stream| {
            let layer = DeltaRuleLayer {
                layer: 1,
                convolution: &convolution,
                decay_rates: &decay_rates,
                decay_biases: &decay_biases,
                norm: &norm,
                epsilon: EPSILON,
            };
            stream.normalize(step, Some(&gains))?;
            let projections = projections.apply(step, &mut stream.normalized)?;
            backend.apply_delta_rule(step, layer, projections, &mut states, &mut result)?;
            stream.add_update(step, output.apply(step, &mut result)?)
        })
    }
}
