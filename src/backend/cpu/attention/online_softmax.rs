//! The softmax of one query, computed one chunk of positions at a time.

use std::ops::Range;

use bytemuck::cast_ref;

use super::kv_pages::{KEY_SCALES_INDEX, Line, VALUE_SCALES_INDEX};
use super::quantization::{CHUNK_PAGES, QuantVector, compute_norm_scale};
use crate::backend::PAGE_TOKENS;
use crate::backend::cpu::simd::{BIASED_ROUNDER, IntegerSimd, LANES, Simd};

/// The part of a chunk that one row attends to.
pub struct ChunkView<'a> {
    /// The KV cache, from the scales of the current layer and head in page 0.
    pub scales: &'a [Line],
    /// The offset in `scales` of each page; at least one.
    pub page_offsets: &'a [usize],
    /// The visible positions, counted from the start of the first page.
    pub positions: Range<usize>,
}

pub struct OnlineSoftmax {
    /// Converts a score to a base-2 exponent.
    exponent_scale: f32,
    max_score: f32,
    /// The sum of the weights so far, relative to `max_score`.
    denominator: f32,
    /// The factor by which the latest chunk's maximum reduces the weights of the earlier chunks.
    pub correction: f32,
    /// The scale of the latest chunk's quantized weights.
    pub weight_scale: f32,
}

impl OnlineSoftmax {
    /// `score_scale` must be positive.
    pub fn new(score_scale: f32) -> Self {
        let exponent_scale = score_scale * std::f32::consts::LOG2_E;
        Self {
            exponent_scale,
            max_score: f32::NEG_INFINITY,
            denominator: 0.0,
            correction: 0.0,
            weight_scale: 0.0,
        }
    }

    /// The sum of the weights, with that of the already scaled score `sink`.
    #[inline(always)]
    pub fn get_denominator(&self, sink: Option<f32>) -> f32 {
        let Some(sink) = sink else { return self.denominator };
        self.denominator + libm::exp2f(sink * std::f32::consts::LOG2_E - self.max_score * self.exponent_scale)
    }

    /// Converts `dots`, the query's dot products with each page's keys, to weights that include the values'
    /// scales. Writes one vector per page to every `quant_stride`-th item of `quants`.
    #[inline(always)]
    pub fn add_chunk<S: IntegerSimd>(
        &mut self,
        simd: S,
        ChunkView { scales, page_offsets, positions }: &ChunkView,
        dots: &[Line],
        scratch: &mut [[f32; LANES]; CHUNK_PAGES],
        quants: &mut [QuantVector],
        quant_stride: usize,
    ) {
        let scores = &mut scratch[..page_offsets.len()];
        let mut max_scores = simd.splat(self.max_score);
        for (page, ((scores, dots), &offset)) in scores.iter_mut().zip(dots).zip(*page_offsets).enumerate() {
            let key_scales = simd.load(cast_ref(&scales[offset + KEY_SCALES_INDEX]));
            let mut page_scores = simd.mul(simd.widen_i32(dots), key_scales);
            if page == 0 || page + 1 == page_offsets.len() {
                page_scores = mask_scores(simd, page_scores, page * PAGE_TOKENS, positions);
            }
            (*scores, max_scores) = (simd.to_array(page_scores), simd.max(page_scores, max_scores));
        }
        let max_score = simd.max_lane(max_scores);

        let (shift, exponent_scale) = (simd.splat(-max_score), simd.splat(self.exponent_scale));
        let (mut sums, mut square_sums) = (simd.splat(0.0), simd.splat(0.0));
        for (scores, &offset) in scores.iter_mut().zip(*page_offsets) {
            let weights = compute_exp2(simd, simd.mul(simd.add(simd.load(scores), shift), exponent_scale));
            let scaled = simd.mul(weights, simd.load(cast_ref(&scales[offset + VALUE_SCALES_INDEX])));
            (sums, square_sums) = (simd.add(sums, weights), simd.mul_add(scaled, scaled, square_sums));
            *scores = simd.to_array(scaled);
        }
        let correction_exponent = (self.max_score - max_score) * self.exponent_scale;
        self.correction = simd.to_array(compute_exp2(simd, simd.splat(correction_exponent)))[0];
        self.denominator = self.denominator * self.correction + simd.sum_lanes(sums);
        (self.max_score, self.weight_scale) = (max_score, compute_norm_scale(simd, square_sums));

        let inverse_scale = simd.splat(1.0 / self.weight_scale);
        for (page, weights) in scores.iter().enumerate() {
            quants[page * quant_stride] = simd.narrow_i16(simd.mul(simd.load(weights), inverse_scale));
        }
    }
}

/// Replaces the scores outside `positions` with negative infinity. Lane 0 is `first_position`.
#[inline(always)]
fn mask_scores<S: Simd>(
    simd: S,
    scores: S::F32Vector,
    first_position: usize,
    positions: &Range<usize>,
) -> S::F32Vector {
    static LIMITS: [[f32; LANES]; 3] =
        [[f32::NEG_INFINITY; LANES], [f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]];
    let get_lane = |position: usize| position.saturating_sub(first_position).min(LANES);
    let get_limits = |offset: usize| &LIMITS.as_flattened()[offset..].as_chunks().0[0];
    let (start_limits, end_limits) =
        (get_limits(LANES - get_lane(positions.start)), get_limits(2 * LANES - get_lane(positions.end)));
    simd.min(scores, simd.min(simd.load(start_limits), simd.load(end_limits)))
}

/// Returns `2^x - 2^-32` for `x <= 0`, with a relative error of 4e-6 in the first term. The result is exactly 0
/// for `x <= -32`, which masks a position and avoids slow subnormals, and NaN for NaN.
#[inline(always)]
fn compute_exp2<S: Simd>(simd: S, x: S::F32Vector) -> S::F32Vector {
    const MIN_EXPONENT: f32 = -32.0;
    const MIN_POWER: f32 = 1.0 / (1_u64 << 32) as f32;

    let x = simd.max(simd.splat(MIN_EXPONENT), x);
    let rounded = simd.add(x, simd.splat(BIASED_ROUNDER));
    let integer = simd.add(rounded, simd.splat(-BIASED_ROUNDER));
    let fraction = simd.add(x, simd.mul(integer, simd.splat(-1.0)));
    // A minimax polynomial on `-0.5..=0.5`.
    let mut polynomial = simd.splat(0.009_582_85);
    for coefficient in [0.055_906_43, 0.240_240_99, 0.693_124_2, 1.0] {
        polynomial = simd.mul_add(polynomial, fraction, simd.splat(coefficient));
    }
    simd.mul_add(polynomial, simd.mantissa_to_exponent(rounded), simd.splat(-MIN_POWER))
}
