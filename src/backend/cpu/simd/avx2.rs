//! AVX2 with FMA and F16C, and optionally AVX-VNNI. A 16-lane vector is a pair of 256-bit registers.
//!
//! SAFETY, for every `unsafe` block in this file: an `Avx2` exists only if the CPU supports these
//! instructions, each load stays within its array, and each transmute is between arrays and vectors of equal
//! size.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::integer::{build_field_mask, get_step_word};
use super::{IntegerSimd, LANES, Simd, WeightRange};
use crate::backend::quant_format::BLOCK_SIZE;

#[derive(Clone, Copy, Debug)]
pub struct Avx2<const HAS_VNNI: bool>(());

impl<const HAS_VNNI: bool> Avx2<HAS_VNNI> {
    pub fn detect() -> Option<Self> {
        let is_supported = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!HAS_VNNI || is_x86_feature_detected!("avxvnni"));
        is_supported.then_some(Self(()))
    }

    /// Whether an accumulator lane is two `i16` sums. Otherwise it is an `i32` offset by [`FLOAT_ORIGIN`].
    #[inline(always)]
    fn has_short_sums(self, weight_range: WeightRange) -> bool {
        !HAS_VNNI && weight_range == WeightRange::Narrow
    }

    /// Returns four 16-bit sums of `inputs`: sum `i` has the inputs `2 × i` and `2 × i + 1` of every eight.
    #[inline(always)]
    fn sum_input_pairs(self, inputs: &[[i8; LANES]]) -> __m128i {
        unsafe {
            let mut sums = _mm_setzero_si128();
            for inputs in inputs {
                let pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), _mm_loadu_si128(inputs.as_ptr().cast()));
                sums = _mm_add_epi16(sums, pairs);
            }
            _mm_add_epi16(sums, _mm_unpackhi_epi64(sums, sums))
        }
    }
}

/// Evaluates `$body` with `$half` equal to 0 and to 1, the indices of a vector's two registers.
macro_rules! map_halves {
    (|$half:ident| $body:expr) => {
        unsafe {
            [
                {
                    let $half = 0;
                    $body
                },
                {
                    let $half = 1;
                    $body
                },
            ]
        }
    };
}

/// Reduces 16 lanes in the order of [`Simd::sum_lanes`], with the 256-bit operation `$wide` and its 128-bit
/// form `$narrow`.
macro_rules! fold_lanes {
    ($values:expr, $wide:ident, $narrow:ident) => {
        unsafe {
            let lanes8 = $wide($values[0], $values[1]);
            let lanes4 = $narrow(_mm256_castps256_ps128(lanes8), _mm256_extractf128_ps::<1>(lanes8));
            let lanes2 = $narrow(lanes4, _mm_movehl_ps(lanes4, lanes4));
            _mm_cvtss_f32($narrow(lanes2, _mm_movehdup_ps(lanes2)))
        }
    };
}

impl<const HAS_VNNI: bool> Simd for Avx2<HAS_VNNI> {
    type F32Vector = [__m256; 2];

    // 12 of the 16 registers; the other 4 are for operands.
    const ACCUMULATORS: usize = 6;

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run_with_features<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn run_with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { if HAS_VNNI { run_with_vnni(kernel) } else { run_with_features(kernel) } }
    }

    #[inline(always)]
    fn add(self, a: Self::F32Vector, b: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_add_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn mul(self, a: Self::F32Vector, b: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_mul_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn div(self, a: Self::F32Vector, b: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_div_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn max(self, a: Self::F32Vector, b: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_max_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn min(self, a: Self::F32Vector, b: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_min_ps(a[h], b[h]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::F32Vector, b: Self::F32Vector, c: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h]))
    }

    #[inline(always)]
    fn mantissa_to_exponent(self, a: Self::F32Vector) -> Self::F32Vector {
        map_halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a[h]))))
    }

    #[inline(always)]
    fn sum_lanes(self, values: Self::F32Vector) -> f32 {
        fold_lanes!(values, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn max_lane(self, values: Self::F32Vector) -> f32 {
        fold_lanes!(values, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::F32Vector {
        unsafe { [_mm256_set1_ps(value); 2] }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Self::F32Vector {
        map_halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())))
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[bf16; LANES]) -> Self::F32Vector {
        map_halves!(|h| {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * h).cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        })
    }

    #[inline(always)]
    fn widen_i8(self, values: &[i8; LANES]) -> Self::F32Vector {
        map_halves!(|h| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(
            values.as_ptr().add(8 * h).cast()
        ))))
    }

    #[inline(always)]
    fn narrow_i8(self, values: Self::F32Vector) -> [i8; LANES] {
        let words = map_halves!(|h| {
            let integers = _mm256_cvtps_epi32(values[h]);
            _mm_packs_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256::<1>(integers))
        });
        unsafe { transmute(_mm_packs_epi16(words[0], words[1])) }
    }
}

impl<const HAS_VNNI: bool> IntegerSimd for Avx2<HAS_VNNI> {
    type ByteVector = [__m256i; 2];

    // The integer accumulators use 10 of the 16 registers, and the operands 5. The float accumulators, updated
    // once per sub-block, stay in memory.
    const TILE_ROWS: usize = 5;
    const DOT_ACCUMULATORS: usize = 5;
    const MAX_EXPANDED_BITS: usize = 7;
    const MAX_STREAMS: usize = 4;

    #[inline(always)]
    fn splat_word(self, word: i32) -> Self::ByteVector {
        unsafe { [_mm256_set1_epi32(word); 2] }
    }

    #[inline(always)]
    fn extract_bit_field(
        self,
        bytes: Self::ByteVector,
        source_bit: usize,
        width: usize,
        target_bit: usize,
    ) -> Self::ByteVector {
        map_halves!(|h| {
            let shift = _mm_cvtsi32_si128(source_bit.abs_diff(target_bit) as i32);
            let shifted = if source_bit > target_bit {
                _mm256_srl_epi32(bytes[h], shift)
            } else {
                _mm256_sll_epi32(bytes[h], shift)
            };
            _mm256_and_si256(shifted, _mm256_set1_epi32(build_field_mask(width, target_bit)))
        })
    }

    #[inline(always)]
    fn or(self, a: Self::ByteVector, b: Self::ByteVector) -> Self::ByteVector {
        map_halves!(|h| _mm256_or_si256(a[h], b[h]))
    }

    #[inline(always)]
    fn lookup_bytes(self, table: &[u8; 16], indices: Self::ByteVector) -> Self::ByteVector {
        map_halves!(|h| _mm256_shuffle_epi8(
            _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())),
            indices[h]
        ))
    }

    #[inline(always)]
    fn widen_weight(self, weights: Self::ByteVector, byte_index: usize) -> Self::F32Vector {
        map_halves!(|h| {
            let shifted = _mm256_srl_epi32(weights[h], _mm_cvtsi32_si128(8 * byte_index as i32));
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(0xff)))
        })
    }

    #[inline(always)]
    fn dot<const STEP: usize>(
        self,
        weight_range: WeightRange,
        sums: Self::ByteVector,
        weights: Self::ByteVector,
        inputs: &[i8; BLOCK_SIZE],
    ) -> Self::ByteVector {
        let inputs = self.splat_word(get_step_word(inputs, STEP));
        map_halves!(|h| if HAS_VNNI {
            _mm256_dpbusd_avx_epi32(sums[h], weights[h], inputs[h])
        } else {
            let pairs = _mm256_maddubs_epi16(weights[h], inputs[h]);
            pin_to_register(if self.has_short_sums(weight_range) {
                _mm256_add_epi16(sums[h], pairs)
            } else {
                _mm256_add_epi32(sums[h], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        })
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::ByteVector, pairs: Self::ByteVector, factors: i32) -> Self::ByteVector {
        let factors = self.splat_word(factors);
        map_halves!(|h| if HAS_VNNI {
            add_pair_products(sums[h], pairs[h], factors[h])
        } else {
            pin_to_register(_mm256_add_epi32(sums[h], _mm256_madd_epi16(pairs[h], factors[h])))
        })
    }

    #[inline(always)]
    fn widen_i32(self, values: &[i32; LANES]) -> Self::F32Vector {
        map_halves!(|h| _mm256_cvtepi32_ps(_mm256_loadu_si256(values.as_ptr().add(8 * h).cast())))
    }

    #[inline(always)]
    fn narrow_i16(self, values: Self::F32Vector) -> [i16; LANES] {
        let [low, high] = map_halves!(|h| _mm256_cvtps_epi32(values[h]));
        // `packs` interleaves the 128-bit halves of its operands.
        unsafe { transmute(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(low, high))) }
    }

    #[inline(always)]
    fn scale_dots(
        self,
        weight_range: WeightRange,
        dots: Self::ByteVector,
        multiplier: &[i32; 2],
    ) -> Self::F32Vector {
        if self.has_short_sums(weight_range) {
            // The instruction that adds the two halves of a lane also applies the multiplier.
            map_halves!(|h| _mm256_cvtepi32_ps(_mm256_madd_epi16(dots[h], _mm256_set1_epi32(multiplier[0]))))
        } else {
            scale_float_dots(self, map_halves!(|h| _mm256_castsi256_ps(dots[h])), multiplier)
        }
    }

    #[inline(always)]
    fn encode_bias(self, weight_range: WeightRange, zero_point: i32, inputs: &[[i8; LANES]]) -> i32 {
        if !self.has_short_sums(weight_range) {
            return FLOAT_ORIGIN.to_bits() as i32 - zero_point * self.sum_inputs(inputs);
        }
        let sums = self.sum_input_pairs(inputs);
        unsafe {
            let sums = _mm_add_epi16(sums, _mm_srli_epi64::<32>(sums));
            _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(-zero_point as i16)))
        }
    }

    #[inline(always)]
    fn encode_multiplier(self, weight_range: WeightRange, multiplier: i32) -> [i32; 2] {
        if self.has_short_sums(weight_range) {
            [multiplier << 16 | multiplier, 0]
        } else {
            encode_float_multiplier(multiplier)
        }
    }

    #[inline(always)]
    fn sum_inputs(self, inputs: &[[i8; LANES]]) -> i32 {
        // The multiplication accumulates all four 16-bit sums in the top 16 bits, once they are non-negative.
        const OFFSET: i16 = 1 << 10;
        let sums =
            unsafe { _mm_cvtsi128_si64(_mm_add_epi16(self.sum_input_pairs(inputs), _mm_set1_epi16(OFFSET))) };
        (sums.wrapping_mul(0x0001_0001_0001_0001) >> 48) as i32 - 4 * i32::from(OFFSET)
    }
}

/// `_mm256_dpwssd_avx_epi32`, which the optimizer would split into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn add_pair_products(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// Hides `value` from the optimizer, which would otherwise reassociate a chain of additions into a tree that
/// needs more than 16 registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pin_to_register(mut value: __m256i) -> __m256i {
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// 1.5 × 2^23. Adding an integer below 2^22 in magnitude to its bits adds that integer to its value, so an
/// accumulator that starts here needs no conversion to `f32`.
pub(super) const FLOAT_ORIGIN: f32 = 12_582_912.0;

/// Implements [`IntegerSimd::encode_multiplier`] for accumulators offset by [`FLOAT_ORIGIN`]. The product has
/// at most 17 significant bits, so it is exact.
#[inline(always)]
pub(super) fn encode_float_multiplier(multiplier: i32) -> [i32; 2] {
    bytemuck::cast([multiplier as f32, multiplier as f32 * -FLOAT_ORIGIN])
}

/// Implements [`IntegerSimd::scale_dots`] for accumulators offset by [`FLOAT_ORIGIN`].
#[inline(always)]
pub(super) fn scale_float_dots<S: Simd>(simd: S, dots: S::F32Vector, multiplier: &[i32; 2]) -> S::F32Vector {
    let (factor, offset) = (f32::from_bits(multiplier[0] as u32), f32::from_bits(multiplier[1] as u32));
    simd.mul_add(dots, simd.splat(factor), simd.splat(offset))
}
