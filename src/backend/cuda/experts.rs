//! A mixture of experts. Routing stays on the GPU, and every grid depends only on the row count, so graphs replay it.
//!
//! routing.cu defines assignments, entries and groups.

use std::sync::Arc;

use half::f16;

use super::CudaBackend;
use super::driver::Argument::{Count, Float, Pointer};
use super::driver::{Address, DeviceBuffer};
use super::linear::Linear;
use super::modules::{Kernels, ModuleKind};
use super::operations::launch_gate;
use super::packing::{PADDING, pad_width};
use super::step::Step;
use super::tensor::{InputScale, LinearInput, LinearOutput, Matrix, get_optional_values};
use crate::backend::{DeviceError, ExpertLayer, ExpertShape};

/// The size of `ExpertGroup` in common.cuh.
const GROUP_BYTES: usize = 12;

/// The buffers of [`Backend::apply_experts`](crate::backend::Backend). All but `groups` have a row per assignment.
pub struct ExpertWorkspace {
    shape: ExpertShape,
    kernels: Arc<Kernels>,
    experts: DeviceBuffer,
    input_factors: DeviceBuffer,
    output_factors: DeviceBuffer,
    entries: DeviceBuffer,
    /// A group is never empty, so one per assignment suffices.
    groups: DeviceBuffer,
    gate_up: LinearOutput,
    gated: LinearInput,
    outputs: Matrix<f32>,
}

/// How the assignments of a step are divided among blocks. It changes no result.
#[derive(Clone, Copy, Debug)]
struct Grouping {
    assignment_count: usize,
    kernel: &'static str,
    group_size: usize,
    /// The weight tiles of one warp.
    warp_tiles: usize,
    /// Over all routings.
    max_group_count: usize,
}

impl Grouping {
    fn new(ExpertShape { expert_count, active_count, .. }: ExpertShape, row_count: usize) -> Self {
        let assignment_count = row_count * active_count;
        // Routing is uneven, so a group should have capacity for twice the mean. No expert has more than all rows.
        let (kernel, group_size, warp_tiles) = match (2 * assignment_count / expert_count).min(row_count) {
            ..=8 => ("multiply_groups_of_8", 8, 1),
            9..=24 => ("multiply_groups_of_16", 16, 1),
            _ => ("multiply_groups_of_64", 64, 2),
        };
        // An expert's first entry starts a group, and after that only every `group_size`-th does.
        let used_count = expert_count.min(assignment_count);
        let max_group_count = used_count + (assignment_count - used_count) / group_size;
        Self { assignment_count, kernel, group_size, warp_tiles, max_group_count }
    }
}

impl ExpertWorkspace {
    pub(super) fn new(backend: &CudaBackend, shape: ExpertShape) -> Result<Self, DeviceError> {
        let (driver, capacity) = (&backend.driver, backend.limits.max_rows * shape.active_count);
        let create_words = || DeviceBuffer::new(driver, 4 * capacity);
        Ok(Self {
            shape,
            kernels: backend.load_kernels(ModuleKind::Routing)?,
            experts: create_words()?,
            input_factors: create_words()?,
            output_factors: create_words()?,
            entries: create_words()?,
            groups: DeviceBuffer::new(driver, GROUP_BYTES * capacity)?,
            gate_up: LinearOutput::new(driver, capacity, &[shape.intermediate_size; 2])?,
            gated: LinearInput::new(driver, capacity, shape.intermediate_size)?,
            outputs: Matrix::new(driver, capacity, &[shape.hidden_size])?,
        })
    }

    /// What [`Self::new`] allocates.
    pub(super) fn count_bytes(shape: ExpertShape, max_rows: usize) -> usize {
        let [hidden_size, intermediate_size] = [shape.hidden_size, shape.intermediate_size].map(pad_width);
        let float_count = 2 * intermediate_size + hidden_size + 5;
        max_rows * shape.active_count * (4 * float_count + size_of::<f16>() * intermediate_size + GROUP_BYTES)
    }

    pub(super) fn apply_experts(
        &mut self,
        step: &Step,
        layer: ExpertLayer<CudaBackend>,
        router_logits: &LinearOutput,
        input: &LinearInput,
        output: &mut LinearOutput,
    ) -> Result<(), DeviceError> {
        let (ExpertShape { active_count, .. }, grouping) =
            (self.shape, Grouping::new(self.shape, step.row_count));
        let (count, stride) = (grouping.assignment_count, self.outputs.stride);
        let InputScale::Uniform(input_scale) = input.scale else { panic!("`input` is not normalized") };
        self.route_rows(step, &layer, router_logits, input_scale, grouping)?;

        let scaled_input = (&input.values, &self.input_factors);
        self.multiply_groups(layer.gate_up, grouping, active_count, scaled_input, &self.gate_up.values)?;
        launch_gate(step, count, layer.activation, &self.gate_up, &mut self.gated)?;
        self.multiply_groups(
            layer.down,
            grouping,
            1,
            (&self.gated.values, &self.gated.row_scales),
            &self.outputs,
        )?;

        output.pending_scales = None;
        let arguments = [
            Pointer(output.values.get_rows(step.row_count, stride)),
            Pointer(self.outputs.get_rows(count, stride)),
            Pointer(self.output_factors.get_address(0, 4 * count)),
            Pointer(self.experts.get_address(0, 4 * count)),
            Count(active_count),
            Count(stride / 4),
        ];
        // SAFETY: the extents are checked above.
        unsafe { self.kernels.launch("sum_experts", [step.row_count, 1], &arguments) }
    }

    fn route_rows(
        &self,
        step: &Step,
        layer: &ExpertLayer<CudaBackend>,
        logits: &LinearOutput,
        input_scale: f32,
        Grouping { assignment_count, group_size, max_group_count, .. }: Grouping,
    ) -> Result<(), DeviceError> {
        let ExpertShape { expert_count, active_count, .. } = self.shape;
        let [experts, input_factors, output_factors, entries] =
            [&self.experts, &self.input_factors, &self.output_factors, &self.entries]
                .map(|buffer| Pointer(buffer.get_address(0, 4 * assignment_count)));
        let routing = [
            experts,
            input_factors,
            output_factors,
            Pointer(logits.get_rows(step.row_count, pad_width(expert_count))),
            Pointer(get_optional_values(layer.output_scales, expert_count)),
            Pointer(step.metadata),
            Pointer(step.row_indices),
            Count(step.row_count),
            Count(pad_width(expert_count)),
            Count(expert_count),
            Count(active_count),
            Count(layer.weighting as usize),
            Float(input_scale),
        ];
        let grouping = [
            Pointer(self.groups.get_address(0, GROUP_BYTES * max_group_count)),
            entries,
            experts,
            Count(assignment_count),
            Count(expert_count),
            Count(group_size),
            Count(max_group_count),
        ];
        // SAFETY: the extents are checked above, and the row indices by `encode_batch`. The first kernel selects experts
        // below `expert_count` for any logits.
        unsafe {
            self.kernels.launch(
                "route_rows",
                [step.row_count.div_ceil(self.kernels.count_warps()), 1],
                &routing,
            )?;
            self.kernels.launch("group_assignments", [1, 1], &grouping)
        }
    }

    /// Each assignment reads the row of `input` at its index divided by `assignments_per_row`, and its own `input_scales`.
    fn multiply_groups(
        &self,
        linear: &Linear,
        Grouping { assignment_count, kernel, warp_tiles, max_group_count, .. }: Grouping,
        assignments_per_row: usize,
        (input, input_scales): (&Matrix<f16>, &DeviceBuffer),
        output: &Matrix<f32>,
    ) -> Result<(), DeviceError> {
        let (expert_count, &Linear { input_size, output_size, .. }) = (self.shape.expert_count, linear);
        let biases = linear.bias.as_ref().map(|biases| biases.get_address(0, 4 * expert_count * output_size));
        for segment in &linear.segments {
            let (output_offset, output_count) = (4 * segment.outputs.start as Address, segment.outputs.len());
            let weight_bytes = expert_count * segment.format.count_bytes(output_count, input_size);
            let arguments = [
                Pointer(output.get_rows(assignment_count, output_size) + output_offset),
                Pointer(input.get_rows(assignment_count / assignments_per_row, input_size)),
                Pointer(input_scales.get_address(0, 4 * assignment_count)),
                Pointer(segment.weights.get_address(0, weight_bytes)),
                Pointer(biases.map_or(0, |biases| biases + output_offset)),
                Pointer(self.groups.get_address(0, GROUP_BYTES * max_group_count)),
                Pointer(self.entries.get_address(0, 4 * assignment_count)),
                Count(assignments_per_row),
                Count(input_size / PADDING),
                Count(output_size),
            ];
            let grid = [max_group_count, segment.count_blocks(output_count) / warp_tiles];
            // SAFETY: the extents are checked above, and `route_rows` has filled the groups and entries for `grouping`.
            unsafe { segment.kernels.launch(kernel, grid, &arguments) }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::conformance::{Comparison, StoredMatrix};
    use crate::backend::{
        Activation, AttentionRow, Backend, Batch, CacheCapacity, CpuBackend, ExpertWeighting, LinearPart,
        LinearSpec, MAX_ACTIVE_EXPERT_COUNT, MAX_EXPERT_COUNT,
    };
    use crate::gguf::WeightType;
    use crate::util::Seed;

    const SIZE: usize = 16;

    /// The output of a block with one expert per `router_bias`, for `row_count` rows.
    fn run_experts<B: Backend>(
        backend: &B,
        router_bias: &[f32],
        active_count: usize,
        row_count: usize,
    ) -> Vec<f32> {
        let expert_count = router_bias.len();
        let shape = ExpertShape { expert_count, active_count, hidden_size: SIZE, intermediate_size: SIZE };
        let create_part = |seed, output_size, bias| LinearPart {
            source: Box::new(StoredMatrix::generate(Seed::new(seed), WeightType::F16, [output_size, SIZE])),
            bias,
        };
        let create_stack = |seed| create_part(seed, expert_count * SIZE, None);
        let specs = [
            (vec![create_part(0, row_count, None)], None),
            (vec![create_part(1, expert_count, Some(router_bias.into()))], None),
            (vec![create_stack(2), create_stack(3)], Some(shape)),
            (vec![create_stack(4)], Some(shape)),
        ];
        let linears = backend
            .load_linears(&specs.map(|(parts, experts)| LinearSpec { parts, max_rows: row_count, experts }))
            .unwrap();
        let (gains, mut residual) =
            (backend.load_vector(vec![1.0; SIZE]).unwrap(), backend.create_tensor(SIZE).unwrap());
        let (mut input, mut workspace) =
            (backend.create_linear_input(SIZE).unwrap(), backend.create_expert_workspace(shape).unwrap());
        let [mut logits, mut output] =
            [expert_count, SIZE].map(|size| backend.create_linear_output(row_count, &[size]).unwrap());
        let rows = vec![AttentionRow { position: 0, pages: &[0] }; row_count];
        let batch = Batch { tokens: (0..row_count as u32).collect(), rows, ..Batch::default() };
        let mut state = backend.create_step_state(CacheCapacity::from_pages(1));
        let result = backend.run_step(&mut state, &batch, |step| {
            backend.embed_tokens(step, &linears[0], 1.0, &mut residual)?;
            backend.add_and_normalize(step, &mut residual, None, None, 0.0, &mut input)?;
            backend.apply_linear(step, &linears[1], &mut input, &mut logits)?;
            backend.add_and_normalize(step, &mut residual, None, Some(&gains), 1e-5, &mut input)?;
            let (activation, weighting) = (Activation::Silu, ExpertWeighting::SoftmaxOverSelected);
            let layer = ExpertLayer {
                gate_up: &linears[2],
                down: &linears[3],
                activation,
                weighting,
                output_scales: None,
            };
            backend.apply_experts(step, layer, &logits, &mut input, &mut workspace, &mut output)
        });
        result.unwrap();
        (0..row_count).flat_map(|row| backend.read_logits(&output, row).unwrap()).collect()
    }

    #[test]
    #[ignore = "needs a C++ compiler"]
    fn extreme_shapes_match_the_cpu() {
        let (cpu, cuda) = (CpuBackend::new(1).unwrap(), CudaBackend::create_emulator(1 << 30));
        for (expert_count, active_count, row_count) in
            [(1, 1, 1), (2, 2, cuda.limits.max_rows), (MAX_EXPERT_COUNT, MAX_ACTIVE_EXPERT_COUNT, 3)]
        {
            let bias = vec![0.0; expert_count];
            let (actual, expected) = (
                run_experts(&cuda, &bias, active_count, row_count),
                run_experts(&cpu, &bias, active_count, row_count),
            );
            let comparison =
                Comparison::from_values(format!("{expert_count} experts"), &actual, &expected, 4e-3);
            assert!(comparison.is_passing(), "{comparison:?}");
        }
    }

    #[test]
    #[ignore = "needs a C++ compiler"]
    fn non_finite_router_logits_give_nan() {
        let cuda = CudaBackend::create_emulator(1 << 30);
        let min_nan = f32::from_bits(u32::MAX);
        for bias in
            [[0.0, f32::NAN, 0.0], [min_nan; 3], [f32::INFINITY, 0.0, 0.0], [0.0, 0.0, f32::NEG_INFINITY]]
        {
            assert!(run_experts(&cuda, &bias, 2, 3).iter().all(|value| value.is_nan()), "{bias:?}");
        }
    }

    #[test]
    fn max_group_count_bounds_every_routing() {
        for trial in 0..300 {
            let seed = Seed::new(trial);
            let (expert_count, row_count) = (1 + seed.at(0).below(40), 1 + seed.at(1).below(200));
            let active_count = 1 + seed.at(2).below(expert_count.min(8));
            let shape = ExpertShape { expert_count, active_count, hidden_size: 1, intermediate_size: 1 };
            let grouping = Grouping::new(shape, row_count);
            // The worst case: each expert has one entry more than a multiple of `group_size`.
            let mut counts = vec![0_usize; expert_count];
            for index in 0..grouping.assignment_count {
                let expert =
                    index.checked_sub(expert_count).map_or(index, |index| index / grouping.group_size);
                counts[expert % expert_count] += 1;
            }
            let group_count: usize = counts.iter().map(|count| count.div_ceil(grouping.group_size)).sum();
            assert_eq!(group_count, grouping.max_group_count, "{grouping:?}");
        }
    }
}
