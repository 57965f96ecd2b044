use super::*;
use crate::backend::conformance::StoredMatrix;
use crate::backend::cpu::gemm::MatrixStack;
use crate::backend::cpu::test_support::{
    assert_close, assert_identical, generate_random_floats, run_on_every_isa,
};
use crate::backend::{Activation, ExpertWeighting};
use crate::gguf::WeightType;
use crate::util::Seed;

const WEIGHTINGS: [ExpertWeighting; 3] =
    [ExpertWeighting::SoftmaxOverSelected, ExpertWeighting::SoftmaxOverAll, ExpertWeighting::SigmoidOnInput];

/// Random experts, with the gate, up and down matrices in this order.
struct TestExperts {
    shape: ExpertShape,
    weighting: ExpertWeighting,
    matrices: [StoredMatrix; 3],
    biases: [Option<Vec<f32>>; 3],
    output_scales: Option<Vec<f32>>,
}

impl TestExperts {
    /// `dimensions` are those of [`ExpertShape`], in order. Only `SoftmaxOverSelected` has biases and output scales.
    fn generate(dimensions: [usize; 4], weight_types: [WeightType; 3], weighting: ExpertWeighting) -> Self {
        let [expert_count, active_count, hidden_size, intermediate_size] = dimensions;
        let [gate_shape, down_shape] = [
            [expert_count * intermediate_size, hidden_size],
            [expert_count * hidden_size, intermediate_size],
        ];
        let shapes = [gate_shape, gate_shape, down_shape];
        let generate_vector = |seed: usize, len: usize| {
            (weighting == ExpertWeighting::SoftmaxOverSelected)
                .then(|| generate_random_floats(seed as u64, len, 1.0))
        };
        Self {
            shape: ExpertShape { expert_count, active_count, hidden_size, intermediate_size },
            weighting,
            matrices: [0, 1, 2]
                .map(|part| StoredMatrix::generate(Seed::new(1).at(part), weight_types[part], shapes[part])),
            biases: [0, 1, 2].map(|part| generate_vector(part, shapes[part][0])),
            output_scales: generate_vector(3, expert_count),
        }
    }

    /// Returns `[router logits, inputs]`. The logits have many ties, and the inputs have outliers.
    fn generate_rows(&self, row_count: usize) -> [Vec<f32>; 2] {
        let logits = generate_random_floats(4, row_count * self.shape.expert_count, 3.0);
        let inputs = generate_random_floats(5, row_count * self.shape.hidden_size, 1.0);
        [logits.into_iter().map(f32::round).collect(), inputs.iter().map(|x| x / (1.01 - x.abs())).collect()]
    }

    /// Runs consecutive steps of up to `step_rows` rows in one workspace.
    fn compute_outputs(
        &self,
        cpu: &CpuBackend,
        [logits, inputs]: &[Vec<f32>; 2],
        step_rows: usize,
    ) -> Vec<f32> {
        let ExpertShape { expert_count, hidden_size, .. } = self.shape;
        let stacks =
            self.matrices.each_ref().map(|source| MatrixStack { source, matrix_count: expert_count });
        let mut gate_up =
            Vec::from_iter(Linear::load_all(cpu, &stacks).unwrap().into_iter().zip(self.biases.clone()));
        let down = gate_up.split_off(2);
        let layer = ExpertLayer {
            gate_up: &gate_up,
            down: &down,
            activation: Activation::Silu,
            weighting: self.weighting,
            output_scales: self.output_scales.as_ref(),
        };
        let (mut workspace, mut input, mut output) =
            (ExpertWorkspace::new(self.shape), LinearInput::default(), AlignedBuffer::default());
        let steps = logits.chunks(step_rows * expert_count).zip(inputs.chunks(step_rows * hidden_size));
        let outputs = steps.flat_map(|(logits, inputs)| {
            input.resize(inputs.len() / hidden_size, hidden_size).copy_from_slice(inputs);
            workspace.apply_experts(cpu, &layer, logits, &mut input, &mut output);
            output.to_vec()
        });
        outputs.collect()
    }

    /// The reference implementation for one row. Each expert's matrices are loaded as dense layers.
    fn compute_reference(&self, cpu: &CpuBackend, logits: &[f32], input: &[f32]) -> Vec<f64> {
        let mut experts = Vec::from_iter(0..logits.len());
        experts.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        let selected = &experts[..self.shape.active_count];
        let exponentiate = |expert: &usize| f64::from(logits[*expert]).exp();
        let mut sums = vec![0.0; input.len()];
        for &expert in selected {
            let odds = exponentiate(&expert);
            let (input_weight, output_weight) = match self.weighting {
                ExpertWeighting::SoftmaxOverSelected => {
                    (1.0, odds / selected.iter().map(exponentiate).sum::<f64>())
                }
                ExpertWeighting::SoftmaxOverAll => {
                    (1.0, odds / experts.iter().map(exponentiate).sum::<f64>())
                }
                ExpertWeighting::SigmoidOnInput => (odds / (1.0 + odds), 1.0),
            };
            let input = Vec::from_iter(input.iter().map(|value| value * input_weight as f32));
            let [gate, up] = [0, 1].map(|part| self.apply_matrix(cpu, part, expert, &input));
            let mut gated = vec![0.0; gate.len()];
            apply_gated_activation(cpu.isa, Activation::Silu, &gate, &up, &mut gated);
            let scale = self.output_scales.as_ref().map_or(1.0, |scales| f64::from(scales[expert]));
            for (sum, value) in sums.iter_mut().zip(self.apply_matrix(cpu, 2, expert, &gated)) {
                *sum += output_weight * scale * f64::from(value);
            }
        }
        sums
    }

    fn apply_matrix(&self, cpu: &CpuBackend, part: usize, expert: usize, values: &[f32]) -> Vec<f32> {
        let StoredMatrix { weight_type, shape, bytes } = &self.matrices[part];
        let output_size = shape[0] / self.shape.expert_count;
        let bytes = bytes.chunks(bytes.len() / self.shape.expert_count).nth(expert).unwrap().to_vec();
        let source = &StoredMatrix { weight_type: *weight_type, shape: [output_size, shape[1]], bytes };
        let (mut input, mut output) = (LinearInput::default(), AlignedBuffer::default());
        input.resize(1, values.len()).copy_from_slice(values);
        let linears = Linear::load_all(cpu, &[MatrixStack { source, matrix_count: 1 }]).unwrap();
        linears[0].multiply_input(cpu, &mut input, &mut output);
        if let Some(biases) = &self.biases[part] {
            add_in_place(cpu.isa, &mut output, &biases[expert * output_size..][..output_size]);
        }
        output.to_vec()
    }

    fn assert_matches_reference(&self, row_count: usize) {
        let (cpu, rows) = (CpuBackend::new(2).unwrap(), self.generate_rows(row_count));
        let (outputs, width) = (self.compute_outputs(&cpu, &rows, row_count), self.shape.hidden_size);
        assert_eq!(outputs.len(), row_count * width);
        let inputs = rows[0].chunks(self.shape.expert_count).zip(rows[1].chunks(width));
        for ((logits, input), actual) in inputs.zip(outputs.chunks(width)) {
            let expected = self.compute_reference(&cpu, logits, input);
            let max_magnitude =
                expected.iter().fold(0.0, |max_magnitude, value| value.abs().max(max_magnitude));
            assert_close(actual, expected, 1e-5 * max_magnitude);
        }
    }
}

#[test]
fn every_weighting_matches_reference() {
    for weighting in WEIGHTINGS {
        // No size is a multiple of a panel's outputs.
        for dimensions in [[7, 3, 20, 70], [5, 1, 20, 9], [3, 3, 65, 9], [1, 1, 3, 2]] {
            TestExperts::generate(dimensions, [WeightType::F32; 3], weighting).assert_matches_reference(9);
        }
    }
}

#[test]
fn quantized_experts_match_dense_layers() {
    use WeightType::*;
    // The first has an odd number of blocks in each dimension. In the others, the gate and up types differ.
    let cases = [
        ([4, 2, 160, 96], [Mxfp4; 3]),
        ([4, 2, 256, 32], [Q4K, Q6K, Q5_0]),
        ([4, 2, 128, 40], [Q8_0, F16, Bf16]),
    ];
    for (dimensions, weight_types) in cases {
        TestExperts::generate(dimensions, weight_types, WEIGHTINGS[0]).assert_matches_reference(7);
    }
}

#[test]
fn output_is_invariant_to_batch_size_thread_count_and_instruction_set() {
    for weight_types in [[WeightType::Q4_0, WeightType::Q4_0, WeightType::Q8_0], [WeightType::F16; 3]] {
        let experts = TestExperts::generate([9, 4, 160, 32], weight_types, WEIGHTINGS[0]);
        let row_count = MAX_PARTITION_ROUTES / 4 + 9;
        let rows = experts.generate_rows(row_count);
        let unbatched = experts.compute_outputs(&CpuBackend::new(1).unwrap(), &rows, 1);
        let batched = run_on_every_isa(|isa| {
            experts.compute_outputs(&CpuBackend::with_isa(isa, 3).unwrap(), &rows, row_count)
        });
        assert_identical(&batched, &unbatched, "one step");
        assert_identical(
            &experts.compute_outputs(&CpuBackend::new(2).unwrap(), &rows, 7),
            &unbatched,
            "7 rows",
        );
    }
}

#[test]
fn non_finite_logit_makes_only_its_row_nan() {
    let cpu = CpuBackend::new(1).unwrap();
    for weighting in WEIGHTINGS {
        let experts = TestExperts::generate([4, 2, 32, 32], [WeightType::Q8_0; 3], weighting);
        let expected = experts.compute_outputs(&cpu, &experts.generate_rows(2), 2);
        for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for indices in [0..1, 3..4, 0..4] {
                let mut rows = experts.generate_rows(2);
                rows[0][indices].fill(value);
                let outputs = experts.compute_outputs(&cpu, &rows, 2);
                assert!(outputs[..32].iter().all(|output| output.is_nan()), "{weighting:?}, {value}");
                assert_identical(&outputs[32..], &expected[32..], "the finite row");
            }
        }
    }
}

#[test]
fn partitions_skip_unused_experts_and_never_split_one() {
    let shape = ExpertShape { expert_count: 5, active_count: 1, hidden_size: 1, intermediate_size: 1 };
    let logits = [4, 1, 1, 3, 1].map(|expert| [0, 1, 2, 3, 4].map(|index| f32::from(index == expert)));
    let mut routing = Routing::default();
    routing.route_rows(&CpuBackend::new(1).unwrap(), shape, WEIGHTINGS[0], logits.as_flattened());
    assert_eq!(routing.sorted_rows, [1, 2, 4, 3, 0]);
    let partitions = routing.list_partitions(2).into_iter().map(|Partition { sorted_indices, groups }| {
        (sorted_indices, Vec::from_iter(groups.into_iter().map(|group| (group.matrix_index, group.rows))))
    });
    assert_eq!(Vec::from_iter(partitions), [(0..3, vec![(1, 0..3)]), (3..5, vec![(3, 0..1), (4, 1..2)])]);
}
