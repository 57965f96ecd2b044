//! The delta rule against an f64 reference, and its independence of runs, threads and instruction sets.

use std::ops::Range;

use super::{Projections, RecurrentStates};
use crate::backend::cpu::test_support::{
    assert_close, assert_identical, generate_random_floats, run_on_every_isa,
};
use crate::backend::{
    AttentionRow, Batch, CpuBackend, DeltaRuleLayer, Isa, RecurrentShape, StateRun, StateSlot, StateSource,
};

const EPSILON: f32 = 1e-2;
const SLOT_COUNT: usize = 3;
const TOKEN_COUNT: usize = 40;
const SHAPE: RecurrentShape = RecurrentShape {
    layer_count: 2,
    key_head_count: 2,
    value_head_count: 4,
    head_size: 32,
    convolution_width: 4,
};

/// One layer's weights, and the four projections of each token id.
struct TestLayer {
    shape: RecurrentShape,
    convolution: Vec<f32>,
    decay_rates: Vec<f32>,
    decay_biases: Vec<f32>,
    norm: Vec<f32>,
    projections: Vec<[Vec<f32>; 4]>,
}

fn create_run(rows: Range<usize>, source: StateSource, destination: Option<StateSlot>) -> StateRun {
    StateRun { rows, source, destination }
}

impl TestLayer {
    fn new(shape: RecurrentShape) -> Self {
        let create_projections = |token: usize| {
            let sizes = shape.list_projection_sizes();
            std::array::from_fn(|part| {
                generate_random_floats((10 + 4 * token + part) as u64, sizes[part], 3.0)
            })
        };
        Self {
            shape,
            convolution: generate_random_floats(1, shape.count_channels() * shape.convolution_width, 0.7),
            decay_rates: (0..shape.value_head_count).map(|head| -0.02 * 5_f32.powi(head as i32)).collect(),
            decay_biases: generate_random_floats(2, shape.value_head_count, 2.0),
            norm: generate_random_floats(3, shape.head_size, 1.5),
            projections: (0..TOKEN_COUNT).map(create_projections).collect(),
        }
    }

    /// Slots that contain NaN, which no output may depend on.
    fn create_states(&self) -> RecurrentStates {
        let mut states = RecurrentStates::new(self.shape, SLOT_COUNT).unwrap();
        states.memory.fill(0xff);
        states
    }

    /// Runs one step of the last layer, with a row for each of `tokens`.
    fn run_step(
        &self,
        cpu: &CpuBackend,
        states: &mut RecurrentStates,
        tokens: &[usize],
        state_chains: Vec<Vec<StateRun>>,
    ) -> Vec<f32> {
        let [mut channels, gates, betas, alphas]: [Vec<f32>; 4] = std::array::from_fn(|part| {
            tokens.iter().flat_map(|&token| self.projections[token][part].clone()).collect()
        });
        let weights = DeltaRuleLayer {
            layer: self.shape.layer_count - 1,
            convolution: &self.convolution,
            decay_rates: &self.decay_rates,
            decay_biases: &self.decay_biases,
            norm: &self.norm,
            epsilon: EPSILON,
        };
        let rows = vec![AttentionRow { position: 0, pages: &[] }; tokens.len()];
        let (batch, mut output) = (Batch { rows, state_chains, ..Batch::default() }, vec![0.0; gates.len()]);
        let projections =
            Projections { channels: &mut channels, gates: &gates, betas: &betas, alphas: &alphas };
        states.apply_delta_rule(cpu, &batch, weights, projections, &mut output);
        output
    }

    /// The outputs of `tokens` as one run.
    fn run_sequence(&self, isa: Isa, tokens: &[usize]) -> Vec<f32> {
        let chains = vec![vec![create_run(0..tokens.len(), StateSource::Zero, None)]];
        self.run_step(&CpuBackend::with_isa(isa, 1).unwrap(), &mut self.create_states(), tokens, chains)
    }

    /// The outputs of the sequence of all token ids.
    fn compute_reference(&self) -> Vec<f64> {
        let RecurrentShape { key_head_count, value_head_count, head_size, convolution_width, .. } =
            self.shape;
        let compute_sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let compute_dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        // `[head][value dimension][key dimension]`.
        let mut matrices = vec![vec![vec![0.0; head_size]; head_size]; value_head_count];
        let mut output = Vec::new();
        for (position, [_, gates, betas, alphas]) in self.projections.iter().enumerate() {
            let convolve_channel = |channel: usize| {
                let taps = self.convolution[channel * convolution_width..][..convolution_width].iter().rev();
                let inputs = self.projections[..=position].iter().rev().map(|parts| parts[0][channel]);
                let sum: f64 = taps.zip(inputs).map(|(&tap, input)| f64::from(tap) * f64::from(input)).sum();
                sum * compute_sigmoid(sum)
            };
            let channels = Vec::from_iter((0..self.shape.count_channels()).map(convolve_channel));
            let heads = Vec::from_iter(channels.chunks(head_size));
            let normalize_head = |head: &[f64]| {
                let norm = (compute_dot(head, head) + 1e-6).sqrt();
                Vec::from_iter(head.iter().map(|value| value / norm))
            };
            for (head, matrix) in matrices.iter_mut().enumerate() {
                let [query, key] =
                    [0, key_head_count].map(|start| normalize_head(heads[start + head % key_head_count]));
                let alpha = f64::from(alphas[head]) + f64::from(self.decay_biases[head]);
                let decay = (f64::from(self.decay_rates[head]) * alpha.exp().ln_1p()).exp();
                let mut products = Vec::new();
                for (column, value) in matrix.iter_mut().zip(heads[2 * key_head_count + head]) {
                    column.iter_mut().for_each(|state| *state *= decay);
                    let delta = compute_sigmoid(betas[head].into()) * (value - compute_dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(state, key)| *state += key * delta);
                    products.push(compute_dot(column, &query) / (head_size as f64).sqrt());
                }
                let rms = (compute_dot(&products, &products) / head_size as f64 + f64::from(EPSILON)).sqrt();
                output.extend(products.iter().enumerate().map(|(index, product)| {
                    let gate = f64::from(gates[head * head_size + index]);
                    product / rms * f64::from(self.norm[index]) * gate * compute_sigmoid(gate)
                }));
            }
        }
        output
    }
}

#[test]
fn outputs_match_reference_on_every_isa() {
    let shapes = [
        SHAPE,
        RecurrentShape {
            key_head_count: 1,
            value_head_count: 3,
            head_size: 16,
            convolution_width: 2,
            ..SHAPE
        },
        RecurrentShape {
            key_head_count: 1,
            value_head_count: 1,
            head_size: 128,
            convolution_width: 3,
            ..SHAPE
        },
    ];
    for layer in shapes.map(TestLayer::new) {
        let actual = run_on_every_isa(|isa| layer.run_sequence(isa, &Vec::from_iter(0..TOKEN_COUNT)));
        // Outputs reach about 15, and the RMS norm amplifies the rounding of small products.
        assert_close(&actual, layer.compute_reference(), 1e-4);
    }
}

#[test]
fn outputs_are_independent_of_runs_steps_and_threads() {
    let (layer, isa, tokens) = (TestLayer::new(SHAPE), Isa::available()[0], Vec::from_iter(0..TOKEN_COUNT));
    let expected = layer.run_sequence(isa, &tokens);
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (cpu, mut states) = (CpuBackend::with_isa(isa, rng.usize(1..=3)).unwrap(), layer.create_states());
        let (mut actual, mut source) = (Vec::new(), StateSource::Zero);
        for step_tokens in tokens.chunks([1, 2, 7, 19][seed as usize % 4]) {
            let (mut chain, mut start) = (Vec::new(), 0);
            while start < step_tokens.len() {
                let end = rng.usize(start + 1..=step_tokens.len());
                let is_last = end == step_tokens.len();
                let destination = (is_last || rng.bool()).then(|| rng.usize(..SLOT_COUNT));
                chain.push(create_run(start..end, source, destination));
                source = destination
                    .filter(|_| is_last || rng.bool())
                    .map_or(StateSource::PreviousRun, StateSource::Slot);
                start = end;
            }
            actual.extend(layer.run_step(&cpu, &mut states, step_tokens, vec![chain]));
        }
        assert_identical(&actual, &expected, &format!("seed {seed}"));
    }
}

#[test]
fn forks_match_separate_sequences() {
    let (layer, isa) = (TestLayer::new(SHAPE), Isa::available()[0]);
    let (cpu, mut states) = (CpuBackend::with_isa(isa, 2).unwrap(), layer.create_states());
    layer.run_step(&cpu, &mut states, &[0, 1], vec![vec![create_run(0..2, StateSource::Zero, Some(0))]]);
    // Both chains read slot 0. The second forks after token 4, and its rows are not in execution order.
    let chains = vec![
        vec![create_run(0..1, StateSource::Slot(0), None)],
        vec![
            create_run(2..4, StateSource::Slot(0), Some(1)),
            create_run(4..5, StateSource::PreviousRun, Some(2)),
            create_run(1..2, StateSource::Slot(1), Some(1)),
        ],
    ];
    let actual = layer.run_step(&cpu, &mut states, &[2, 6, 3, 4, 5], chains);
    let sequences: [&[usize]; 5] =
        [&[0, 1, 2], &[0, 1, 3, 4, 6], &[0, 1, 3], &[0, 1, 3, 4], &[0, 1, 3, 4, 5]];
    for (row, tokens) in actual.chunks(actual.len() / sequences.len()).zip(sequences) {
        let expected = layer.run_sequence(isa, tokens);
        assert_identical(row, &expected[expected.len() - row.len()..], &format!("{tokens:?}"));
    }
}

#[test]
#[should_panic(expected = "state slot 0 is written by one chain and accessed by another")]
fn dependent_chains_panic() {
    let layer = TestLayer::new(SHAPE);
    let chains = vec![
        vec![create_run(0..1, StateSource::Slot(0), None)],
        vec![create_run(1..2, StateSource::Zero, Some(0))],
    ];
    layer.run_step(&CpuBackend::new(1).unwrap(), &mut layer.create_states(), &[0, 1], chains);
}
