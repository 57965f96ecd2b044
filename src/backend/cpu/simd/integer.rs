//! The integer operations of attention and of the quantized GEMM, and the bounds that keep the GEMM's sums exact.
//!
//! For a sub-block of 16 or 32 inputs, every instruction set computes the same `f32`: the integer
//! `multiplier × Σ (quant - zero_point) × input`, rounded once. With `|input| <= MAX_INPUT`:
//!
//! - `|Σ| <= 32 × 128 × 127 < 2^19`, so the dot product is exact in an `i32` and in an `f32`.
//! - AVX2 adds two adjacent products with signed 16-bit saturation. A [`WeightRange::Narrow`] quant is below
//!   64, which bounds the pair by `2 × 63 × 127`. For [`WeightRange::Wide`], the pair is at most `255 × 127` if
//!   the inputs have opposite signs, and at most `255 × MAX_PAIR_SUM = 32640` otherwise.
//! - For `Narrow`, AVX2 then sums half of a sub-block's products in each 16-bit lane, with wrapping additions
//!   that start from the lane's share of the zero point term. The total is exact because it fits in an `i16`
//!   ([`WeightRange::from_quants`]). Both lanes times the multiplier are at most
//!   `2 × 32767 × MAX_MULTIPLIER < 2^31`.

use super::{LANES, Simd};
use crate::backend::quant_format::BLOCK_SIZE;

/// The largest magnitude of a quantized input.
pub const MAX_INPUT: i32 = 127;
/// With [`WeightRange::Wide`], the largest magnitude of `inputs[2 × i] + inputs[2 × i + 1]`.
pub const MAX_PAIR_SUM: i32 = MAX_INPUT + 1;
/// The largest integer scale of a block of inputs.
pub const MAX_MULTIPLIER: i32 = i16::MAX as i32;
const _: () = assert!(u8::MAX as i32 * MAX_PAIR_SUM <= i16::MAX as i32);

/// The inputs of one step: a 32-bit lane holds one byte for each.
pub const STEP_INPUTS: usize = 4;
pub const BLOCK_STEPS: usize = BLOCK_SIZE / STEP_INPUTS;

/// Whether a weight type's sums fit in 16 bits, which AVX2 needs to know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeightRange {
    Narrow,
    /// Requires inputs within [`MAX_PAIR_SUM`].
    Wide,
}

impl WeightRange {
    /// The range of `bits`-bit unsigned quants with `zero_point`, summed over `sub_block_size` inputs.
    pub const fn from_quants(bits: usize, zero_point: i32, sub_block_size: usize) -> Self {
        let max_quant = (1 << bits) - 1;
        let max_magnitude = if 2 * zero_point > max_quant { zero_point } else { max_quant - zero_point };
        let max_lane_sum = max_magnitude * MAX_INPUT * sub_block_size as i32 / 2;
        if max_lane_sum <= i16::MAX as i32 { Self::Narrow } else { Self::Wide }
    }
}

/// The quants of one block of inputs, for one or more vectors of 16 outputs.
pub trait QuantSource<S: IntegerSimd>: Copy {
    /// Whether the steps have passed through [`IntegerSimd::reorder_steps`].
    #[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
    const IS_REORDERED: bool;

    /// Returns the quants of `step`: [`STEP_INPUTS`] bytes for each output of `vector`.
    fn load_quants(self, simd: S, vector: usize, step: usize) -> S::ByteVector;
}

/// The operands of [`IntegerSimd::compute_dots`].
pub struct DotArgs<'a, W, const ROWS: usize> {
    pub weight_range: WeightRange,
    pub weights: W,
    pub inputs: [&'a [i8; BLOCK_SIZE]; ROWS],
    /// For each row, the result of [`IntegerSimd::encode_bias`].
    pub biases: [i32; ROWS],
    /// The sub-block's steps: `0..8`, `0..4` or `4..8`.
    pub steps: std::ops::Range<usize>,
}

/// The integer operations and the tile shape of one instruction set.
pub trait IntegerSimd: Simd {
    /// Has the layout of `[u8; 64]` and `[i32; 16]`.
    type ByteVector: Copy;

    /// The maximum number of input rows in a tile.
    const TILE_ROWS: usize;
    /// The number of `ByteVector` accumulators that fit in registers together with their operands. A tile is
    /// two vectors wide if they suffice, and one otherwise.
    const DOT_ACCUMULATORS: usize;
    /// Quants of at most this many bits are expanded to bytes once per batch instead of once per tile.
    const MAX_EXPANDED_BITS: usize;
    /// The panels that a batch of one tile reads together, one block of each in turn. Each starts a stream of the
    /// hardware prefetcher: on Zen 3, four streams have a third more bandwidth than one with software prefetching.
    const MAX_STREAMS: usize = 1;
    /// Whether [`Self::dot`] reads a weight as an `i8` instead of a `u8`.
    const HAS_SIGNED_WEIGHTS: bool = false;

    /// Broadcasts the four bytes of `word` to all 16 lanes.
    fn splat_word(self, word: i32) -> Self::ByteVector;
    /// Moves the bits `source_bit..source_bit + width` of each byte to `target_bit..target_bit + width`, and
    /// clears the others.
    fn extract_bit_field(
        self,
        bytes: Self::ByteVector,
        source_bit: usize,
        width: usize,
        target_bit: usize,
    ) -> Self::ByteVector;
    fn or(self, a: Self::ByteVector, b: Self::ByteVector) -> Self::ByteVector;
    /// Returns `table[index]` for each byte of `indices`. Every index must be less than 16.
    fn lookup_bytes(self, table: &[u8; 16], indices: Self::ByteVector) -> Self::ByteVector;
    /// Converts the weight at `byte_index` (in `0..4`) of each lane.
    fn widen_weight(self, weights: Self::ByteVector, byte_index: usize) -> Self::F32Vector;

    /// Adds to each lane of `sums` the products of its four `weights` and the four `inputs` of `STEP`.
    fn dot<const STEP: usize>(
        self,
        weight_range: WeightRange,
        sums: Self::ByteVector,
        weights: Self::ByteVector,
        inputs: &[i8; BLOCK_SIZE],
    ) -> Self::ByteVector;
    /// Returns `multiplier × dots`, rounded once, for a result of [`Self::compute_dots`] and one of
    /// [`Self::encode_multiplier`].
    fn scale_dots(
        self,
        weight_range: WeightRange,
        dots: Self::ByteVector,
        multiplier: &[i32; 2],
    ) -> Self::F32Vector;

    /// Adds to each lane of `sums` the dot product of its two `i16` in `pairs` and the two in `factors`. The
    /// additions wrap.
    fn dot_pairs(self, sums: Self::ByteVector, pairs: Self::ByteVector, factors: i32) -> Self::ByteVector;
    /// Rounds to the nearest `f32`, ties to even.
    fn widen_i32(self, values: &[i32; LANES]) -> Self::F32Vector;
    /// Rounds `values`, which must be in the range of `i16`, to the nearest integer, ties to even.
    fn narrow_i16(self, values: Self::F32Vector) -> [i16; LANES];

    /// Returns the initial word of the accumulators of a sub-block, which includes `-zero_point × Σ inputs`.
    #[inline(always)]
    fn encode_bias(self, _weight_range: WeightRange, zero_point: i32, inputs: &[[i8; LANES]]) -> i32 {
        -zero_point * self.sum_inputs(inputs)
    }

    /// Converts `multiplier`, in `1..=MAX_MULTIPLIER`, to the operand of [`Self::scale_dots`].
    #[inline(always)]
    fn encode_multiplier(self, _weight_range: WeightRange, multiplier: i32) -> [i32; 2] {
        [(multiplier as f32).to_bits() as i32, 0]
    }

    #[inline(always)]
    fn sum_inputs(self, inputs: &[[i8; LANES]]) -> i32 {
        inputs.as_flattened().iter().map(|&input| i32::from(input)).sum()
    }

    /// Permutes two consecutive steps of expanded quants into the order that [`Self::compute_dots`] prefers.
    #[inline(always)]
    fn reorder_steps(self, steps: [Self::ByteVector; 2]) -> [Self::ByteVector; 2] {
        steps
    }

    /// Returns the accumulators, `[row][vector]`, after one sub-block.
    #[inline(always)]
    fn compute_dots<W: QuantSource<Self>, const ROWS: usize, const VECTORS: usize>(
        self,
        args: DotArgs<W, ROWS>,
    ) -> [[Self::ByteVector; VECTORS]; ROWS] {
        args.accumulate_steps(self)
    }
}

impl<W, const ROWS: usize> DotArgs<'_, W, ROWS> {
    /// Implements [`IntegerSimd::compute_dots`] with [`IntegerSimd::dot`].
    #[inline(always)]
    pub(super) fn accumulate_steps<S: IntegerSimd, const VECTORS: usize>(
        self,
        simd: S,
    ) -> [[S::ByteVector; VECTORS]; ROWS]
    where
        W: QuantSource<S>,
    {
        let mut dots = [[simd.splat_word(0); VECTORS]; ROWS];
        for row in 0..ROWS {
            dots[row] = [simd.splat_word(self.biases[row]); VECTORS];
        }
        for_each_step!(self.steps, |STEP| {
            let mut weights = [simd.splat_word(0); VECTORS];
            for vector in 0..VECTORS {
                weights[vector] = self.weights.load_quants(simd, vector, STEP);
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    dots[row][vector] = simd.dot::<STEP>(
                        self.weight_range,
                        dots[row][vector],
                        weights[vector],
                        self.inputs[row],
                    );
                }
            }
        });
        dots
    }
}

/// Evaluates `$body` for each step in the range `$steps`, with `$name` as a constant, so that every shift and
/// offset is known at compile time.
macro_rules! for_each_step {
    ($steps:expr, |$name:ident| $body:expr) => {
        for_each_step!($steps, $name, $body, 0 1 2 3 4 5 6 7)
    };
    ($steps:expr, $name:ident, $body:expr, $($step:literal)*) => {$(
        if $steps.contains(&$step) {
            const $name: usize = $step;
            $body
        }
    )*};
}
pub(crate) use for_each_step;

/// Returns a word in which each byte has the bits `target_bit..target_bit + width` set.
#[inline(always)]
pub(super) const fn build_field_mask(width: usize, target_bit: usize) -> i32 {
    i32::from_ne_bytes([(((1u32 << width) - 1) << target_bit) as u8; 4])
}

/// Returns the four inputs of `step` as one word.
#[inline(always)]
pub(super) fn get_step_word(inputs: &[i8; BLOCK_SIZE], step: usize) -> i32 {
    bytemuck::cast(inputs.as_chunks::<STEP_INPUTS>().0[step])
}
