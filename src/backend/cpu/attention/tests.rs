use half::f16;

use super::*;
use crate::backend::AttentionWindow::{Chunked, Full, Sliding};
use crate::backend::cpu::test_support::{
    assert_close, assert_identical, generate_random_floats, run_on_every_isa,
};
use crate::backend::{AttentionRow, AttentionWindow, KvShape, PAGE_TOKENS, PageCopy};

const LAYER: usize = 1;
const SCALE: f32 = 0.3;
/// The positions of each sequence after the fork.
const SUFFIX_LENGTHS: [usize; 2] = [12, 43];

struct AttentionCase {
    shape: KvShape,
    head_count: usize,
    window: AttentionWindow,
    /// The position at which sequence 1 diverges from sequence 0. It is inside a page, which sequence 1 copies.
    fork_position: usize,
    /// `(sequence, position)` of each row.
    row_positions: Vec<(usize, usize)>,
    sinks: Option<Vec<f32>>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl AttentionCase {
    fn new(
        head_count: usize,
        kv_head_count: usize,
        head_size: usize,
        window: AttentionWindow,
        fork_position: usize,
    ) -> Self {
        let row_positions: Vec<_> = (0..fork_position + SUFFIX_LENGTHS[0])
            .map(|position| (0, position))
            .chain((fork_position..fork_position + SUFFIX_LENGTHS[1]).map(|position| (1, position)))
            .collect();
        let generate_heads = |seed, head_count| {
            generate_random_floats(seed, row_positions.len() * head_count * head_size, 2.0)
        };
        let (queries, keys, values) = (
            generate_heads(1, head_count),
            generate_heads(2, kv_head_count),
            generate_heads(3, kv_head_count),
        );
        Self {
            shape: KvShape { layer_count: 2, kv_head_count, head_size },
            head_count,
            window,
            fork_position,
            row_positions,
            sinks: None,
            queries,
            keys,
            values,
        }
    }

    /// Stores all keys and values, then computes attention for `batch_size` rows at a time.
    fn compute_in_batches(&self, cpu: &CpuBackend, batch_size: usize) -> Vec<f32> {
        let shared_count = self.fork_position / PAGE_TOKENS;
        let mut page_ids = Vec::from_iter(0..shared_count + 8);
        fastrand::Rng::with_seed(4).shuffle(&mut page_ids);
        let (shared_pages, own_pages) = page_ids.split_at(shared_count);
        let page_tables =
            [&own_pages[..4], &own_pages[4..]].map(|own_pages| [shared_pages, own_pages].concat());
        let rows: Vec<_> = self
            .row_positions
            .iter()
            .map(|&(sequence, position)| AttentionRow { position, pages: &page_tables[sequence] })
            .collect();
        let mut pages = KvPages::new(self.shape, page_ids.len()).unwrap();
        let copy = PageCopy {
            source: own_pages[0],
            destination: own_pages[4],
            token_count: self.fork_position % PAGE_TOKENS,
        };
        pages.store_kv(cpu, LAYER, &rows, &self.keys, &self.values, &[copy]);
        let batch_len = batch_size * self.head_count * self.shape.head_size;
        let mut output = vec![f32::NAN; self.queries.len()];
        for ((rows, queries), output) in
            rows.chunks(batch_size).zip(self.queries.chunks(batch_len)).zip(output.chunks_mut(batch_len))
        {
            pages.compute_attention(
                cpu,
                LAYER,
                &AttentionPlan::new(self.shape, self.head_count, self.window, rows),
                (SCALE, self.sinks.as_deref()),
                queries,
                output,
            );
        }
        output
    }

    /// Computes attention in `f64` without paging. `round` converts each key and value.
    fn compute_reference(&self, round: fn(f32) -> f64) -> Vec<f64> {
        let KvShape { kv_head_count, head_size, .. } = self.shape;
        let mut output = Vec::new();
        for (index, query) in self.queries.chunks(head_size).enumerate() {
            let (sequence, position) = self.row_positions[index / self.head_count];
            let kv_head = index % self.head_count / (self.head_count / kv_head_count);
            let read_stored = |cache: &[f32], key_position: usize, dimension: usize| {
                let row = if sequence == 1 && key_position >= self.fork_position {
                    key_position + SUFFIX_LENGTHS[0]
                } else {
                    key_position
                };
                round(cache[(row * kv_head_count + kv_head) * head_size + dimension])
            };
            let visible_positions = match self.window {
                Full => 0..=position,
                Sliding(length) => position.saturating_sub(length - 1)..=position,
                Chunked(length) => position / length * length..=position,
            };
            let compute_score = |key_position| {
                (0..head_size)
                    .map(|dimension| {
                        f64::from(query[dimension] * SCALE) * read_stored(&self.keys, key_position, dimension)
                    })
                    .sum::<f64>()
            };
            let weights: Vec<f64> =
                visible_positions.clone().map(|key_position| compute_score(key_position).exp()).collect();
            let sink_weight =
                self.sinks.as_ref().map_or(0.0, |sinks| f64::from(sinks[index % self.head_count]).exp());
            let denominator = sink_weight + weights.iter().sum::<f64>();
            output.extend((0..head_size).map(|dimension| {
                visible_positions
                    .clone()
                    .zip(&weights)
                    .map(|(key_position, weight)| weight * read_stored(&self.values, key_position, dimension))
                    .sum::<f64>()
                    / denominator
            }));
        }
        output
    }
}

fn create_cases() -> [AttentionCase; 10] {
    [
        AttentionCase::new(2, 2, 64, Full, 85),
        AttentionCase::new(6, 2, 16, Sliding(21), 85),
        AttentionCase::new(7, 1, 112, Full, 85),
        AttentionCase::new(26, 1, 16, Sliding(1), 85),
        // Work items with several KV heads.
        AttentionCase::new(11, 11, 32, Full, 38),
        // Several chunks of positions, and a window that leaves the first chunk.
        AttentionCase::new(1, 1, 16, Full, 1030),
        AttentionCase::new(2, 1, 16, Sliding(20), 503),
        AttentionCase::new(4, 2, 16, Chunked(24), 85),
        AttentionCase::new(2, 1, 512, Full, 21),
        // The first sink is negligible, and the last overflows its weight.
        AttentionCase {
            sinks: Some(vec![-200.0, 0.0, 4.0, 200.0]),
            ..AttentionCase::new(4, 2, 16, Sliding(21), 38)
        },
    ]
}

#[test]
fn attention_matches_reference_implementation() {
    for case in create_cases() {
        let actual = run_on_every_isa(|isa| {
            case.compute_in_batches(&CpuBackend::with_isa(isa, 2).unwrap(), case.row_positions.len())
        });
        let expected = case.compute_reference(f64::from);
        // The tolerance is the largest error that `f16` keys and values would cause.
        let rounded = case.compute_reference(|value| f16::from_f32(value).to_f64());
        let f16_error = rounded.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        // A quantization step is a fixed fraction of a head's norm, so it grows with the root of the head size.
        assert_close(&actual, expected, f16_error * (case.shape.head_size as f64 / 128.0).sqrt().max(1.0));
    }
}

#[test]
fn attention_is_invariant_to_batch_size_and_thread_count() {
    for case in create_cases() {
        let expected = case.compute_in_batches(&CpuBackend::new(2).unwrap(), case.row_positions.len());
        for batch_size in [1, 2, 5, 31] {
            let actual = case.compute_in_batches(&CpuBackend::new(3).unwrap(), batch_size);
            assert_identical(&actual, &expected, &format!("batch_size = {batch_size}"));
        }
    }
}

#[test]
fn largest_integer_sums_do_not_overflow() {
    // Parallel queries and keys maximize the dot products; equal weights and values maximize the weighted sums.
    for (magnitude, value) in [(0.0, 1.0), (1e-30, 1e-6), (3.0, -1.5), (60_000.0, 60_000.0)] {
        let mut case = AttentionCase::new(1, 1, 16, Full, 517);
        case.queries.fill(magnitude);
        case.keys.fill(magnitude);
        case.values.fill(value);
        let ratios = run_on_every_isa(|isa| {
            let output = case.compute_in_batches(&CpuBackend::with_isa(isa, 1).unwrap(), 100);
            output.iter().map(|output| output / value).collect()
        });
        assert_close(&ratios, vec![1.0; ratios.len()], 5e-4);
    }
}

#[test]
fn non_finite_inputs_affect_only_rows_that_attend_to_them() {
    let (cpu, head_size) = (CpuBackend::new(1).unwrap(), 16);
    let mut case = AttentionCase::new(1, 1, head_size, Full, 5);
    let expected = case.compute_in_batches(&cpu, 100);
    for non_finite in [f32::NAN, f32::INFINITY] {
        // The last row shares a page with earlier rows, for which it is masked.
        let last_row = expected.len() - head_size;
        for operand in [&mut case.queries, &mut case.keys, &mut case.values] {
            operand[last_row] = non_finite;
        }
        let actual = run_on_every_isa(|isa| {
            let mut output = case.compute_in_batches(&CpuBackend::with_isa(isa, 1).unwrap(), 100);
            assert!(output.split_off(last_row).iter().all(|value| value.is_nan()));
            output
        });
        assert_identical(&actual, &expected[..last_row], &format!("last row = {non_finite}"));
    }
}
