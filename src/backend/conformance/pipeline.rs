//! Runs an operation inside the shortest pipeline that gives it input and exposes its output: an embedding, a block with
//! the operation between two linear layers, and a residual update.

use std::rc::Rc;

use super::random::{StoredMatrix, generate_floats};
use super::schedule::{CAPACITY, ROW_COUNT, VOCAB_SIZE, build_batch};
use super::{Case, feed_forward};
use crate::backend::{Backend, DeviceError, LinearPart, LinearSpec, ResidualUpdate};
use crate::gguf::WeightType;
use crate::util::Seed;

pub const EPSILON: f32 = 1e-5;
/// Not a multiple of a GPU's padding.
pub const HIDDEN_SIZE: usize = 96;
/// Small enough that the update, not the embedding, dominates the residual that is compared.
pub const EMBEDDING_SCALE: f32 = 0.02;
/// Gives the outputs of a linear layer on [`HIDDEN_SIZE`] inputs a deviation near 1.
pub const MAX_GAIN: f32 = 0.4;

/// A case's buffers, and the operations of one step on them.
pub struct Pipeline<'a, B: Backend> {
    stream: ResidualStream<'a, B>,
    #[expect(clippy::type_complexity, reason = "an alias would be used once")]
    forward: Box<dyn FnMut(&mut B::Step<'_>, &mut ResidualStream<'a, B>) -> Result<(), DeviceError> + 'a>,
}

/// The buffers that every case has.
pub struct ResidualStream<'a, B: Backend> {
    backend: &'a B,
    residual: B::Tensor,
    /// Replaces `residual` once `has_selected_rows`.
    selected_residual: B::Tensor,
    has_selected_rows: bool,
    pub normalized: B::LinearInput,
}

impl<B: Backend> ResidualStream<'_, B> {
    /// Writes `normalized`.
    pub fn normalize(&mut self, step: &B::Step<'_>, gains: Option<&B::Vector>) -> Result<(), DeviceError> {
        self.add_and_normalize(step, None, gains)
    }

    /// Adds `values` as they are.
    pub fn add_update(
        &mut self,
        step: &B::Step<'_>,
        values: &mut B::LinearOutput,
    ) -> Result<(), DeviceError> {
        self.add_and_normalize(
            step,
            Some(ResidualUpdate { values, norm: None, scale: 1.0, residual_scale: 1.0 }),
            None,
        )
    }

    pub fn add_and_normalize(
        &mut self,
        step: &B::Step<'_>,
        update: Option<ResidualUpdate<B>>,
        gains: Option<&B::Vector>,
    ) -> Result<(), DeviceError> {
        let residual = if self.has_selected_rows { &mut self.selected_residual } else { &mut self.residual };
        self.backend.add_and_normalize(step, residual, update, gains, EPSILON, &mut self.normalized)
    }

    pub fn select_logit_rows(&mut self, step: &mut B::Step<'_>) -> Result<(), DeviceError> {
        self.has_selected_rows = true;
        self.backend.select_logit_rows(step);
        self.backend.gather_rows(step, &self.residual, &mut self.selected_residual)
    }
}

/// A linear layer and its output.
pub struct Projection<'a, B: Backend> {
    backend: &'a B,
    linear: Rc<B::Linear>,
    pub output: B::LinearOutput,
}

impl<B: Backend> Projection<'_, B> {
    pub fn apply(
        &mut self,
        step: &B::Step<'_>,
        input: &mut B::LinearInput,
    ) -> Result<&mut B::LinearOutput, DeviceError> {
        self.backend.apply_linear(step, &self.linear, input, &mut self.output).map(|()| &mut self.output)
    }
}

/// Creates the random weights and the buffers of a pipeline. The weights depend only on the order of the calls.
pub struct PipelineBuilder<'a, B: Backend> {
    pub backend: &'a B,
    seed_count: usize,
    /// By the order of the calls. A GPU takes long to load them, so the pipelines of one case share them.
    linears: Vec<Rc<B::Linear>>,
    linear_count: usize,
}

impl<'a, B: Backend> PipelineBuilder<'a, B> {
    pub fn take_seed(&mut self) -> Seed {
        self.seed_count += 1;
        Seed::new(1).at(self.seed_count)
    }

    /// Uniform in `-bound..=bound`.
    pub fn generate_vector(&mut self, len: usize, bound: f32) -> Result<B::Vector, DeviceError> {
        self.backend.load_vector(generate_floats(self.take_seed(), len, bound))
    }

    /// `shape` is `[output_size, input_size]`.
    pub fn generate_part(
        &mut self,
        weight_type: WeightType,
        shape: [usize; 2],
        max_bias: Option<f32>,
    ) -> LinearPart<'static> {
        LinearPart {
            source: Box::new(StoredMatrix::generate(self.take_seed(), weight_type, shape)),
            bias: max_bias.map(|bound| generate_floats(self.take_seed(), shape[0], bound)),
        }
    }

    pub fn load_linear(&mut self, spec: LinearSpec) -> Result<Rc<B::Linear>, DeviceError> {
        if self.linear_count == self.linears.len() {
            self.linears.extend(self.backend.load_linears(&[spec])?.into_iter().map(Rc::new));
        }
        self.linear_count += 1;
        Ok(Rc::clone(&self.linears[self.linear_count - 1]))
    }

    pub fn generate_table(
        &mut self,
        weight_type: WeightType,
        width: usize,
    ) -> Result<Rc<B::Linear>, DeviceError> {
        let parts = vec![self.generate_part(weight_type, [VOCAB_SIZE, width], None)];
        self.load_linear(LinearSpec { parts, max_rows: 0, experts: None })
    }

    pub fn load_projection(&mut self, parts: Vec<LinearPart>) -> Result<Projection<'a, B>, DeviceError> {
        let spec = LinearSpec { parts, max_rows: ROW_COUNT, experts: None };
        let output = self.backend.create_linear_output(ROW_COUNT, &spec.list_output_sizes())?;
        Ok(Projection { backend: self.backend, linear: self.load_linear(spec)?, output })
    }

    /// In F16. Only the second part has a bias.
    pub fn generate_projection(
        &mut self,
        input_size: usize,
        output_sizes: &[usize],
    ) -> Result<Projection<'a, B>, DeviceError> {
        let parts = (output_sizes.iter().enumerate())
            .map(|(index, &size)| {
                self.generate_part(WeightType::F16, [size, input_size], (index == 1).then_some(1.0))
            })
            .collect();
        self.load_projection(parts)
    }

    /// A pipeline that embeds the tokens with a table of `table_type`, and then runs `block`.
    pub fn build_with_table(
        &mut self,
        table_type: WeightType,
        hidden_size: usize,
        embedding_scale: f32,
        mut block: impl FnMut(&mut B::Step<'_>, &mut ResidualStream<'a, B>) -> Result<(), DeviceError> + 'a,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        let (backend, table) = (self.backend, self.generate_table(table_type, hidden_size)?);
        let stream = ResidualStream {
            backend,
            residual: backend.create_tensor(hidden_size)?,
            selected_residual: backend.create_tensor(hidden_size)?,
            has_selected_rows: false,
            normalized: backend.create_linear_input(hidden_size)?,
        };
        Ok(Pipeline {
            stream,
            forward: Box::new(move |step, stream| {
                stream.has_selected_rows = false;
                backend.embed_tokens(step, &table, embedding_scale, &mut stream.residual)?;
                block(step, stream)
            }),
        })
    }

    pub fn build(
        &mut self,
        hidden_size: usize,
        embedding_scale: f32,
        block: impl FnMut(&mut B::Step<'_>, &mut ResidualStream<'a, B>) -> Result<(), DeviceError> + 'a,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        self.build_with_table(WeightType::F16, hidden_size, embedding_scale, block)
    }
}

impl Case {
    /// For each list of step sizes, the residual `[row][hidden_size]` after all rows have run in steps of those sizes.
    pub(super) fn run_on_backend<B: Backend>(
        self,
        backend: &B,
        schedules: &[&[usize]],
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let mut builder = PipelineBuilder { backend, seed_count: 0, linears: Vec::new(), linear_count: 0 };
        let run_schedule = |step_sizes: &&[usize]| {
            (builder.seed_count, builder.linear_count) = (0, 0);
            let Pipeline { mut stream, mut forward } = self.build_pipeline(&mut builder)?;
            let (mut state, mut results, mut start) = (backend.create_step_state(CAPACITY), Vec::new(), 0);
            for &step_size in *step_sizes {
                let batch = build_batch(start..start + step_size.min(ROW_COUNT - start));
                backend.run_step(&mut state, &batch, |step| forward(step, &mut stream))?;
                results.extend(match stream.has_selected_rows {
                    true => backend.read_tensor(&stream.selected_residual, batch.logit_rows.len())?,
                    false => backend.read_tensor(&stream.residual, batch.rows.len())?,
                });
                start += batch.rows.len();
            }
            Ok(results)
        };
        schedules.iter().map(run_schedule).collect()
    }

    fn build_pipeline<'a, B: Backend>(
        self,
        builder: &mut PipelineBuilder<'a, B>,
    ) -> Result<Pipeline<'a, B>, DeviceError> {
        match self {
            Self::Embedding(weight_type) => {
                let hidden_size = feed_forward::choose_input_size(weight_type);
                builder.build_with_table(weight_type, hidden_size, EMBEDDING_SCALE, |_, _| Ok(()))
            }
            Self::Linear(weight_type) => feed_forward::build_linear(builder, weight_type),
            Self::Norm => feed_forward::build_norm(builder),
            Self::Gate(activation) => feed_forward::build_gate(builder, activation),
            Self::PerLayerGate => feed_forward::build_per_layer_gate(builder),
            Self::Merge { has_norms } => feed_forward::build_merge(builder, has_norms),
            Self::SoftCap => feed_forward::build_soft_cap(builder),
            Self::Attention(case) => case.build_pipeline(builder),
            Self::Experts(case) => case.build_pipeline(builder),
            Self::DeltaRule(case) => case.build_pipeline(builder),
        }
    }
}
