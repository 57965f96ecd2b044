//! The 8-bit quantization of input activations.
//!
//! An input is `quant × multiplier × row_scale`, with a 15-bit integer multiplier for each block of 32. That is
//! as precise as a float scale per block, and AVX2 applies it in an instruction that it needs anyway.
//!
//! A few channels of a transformer's activations are tens to thousands of times as large as the others, and
//! the coarse steps of their blocks would cause most of the error. These outliers are quantized as zero, and
//! multiplied in `f32` instead. Every choice depends only on the row and the weight type.

use std::ops::Range;

use crate::backend::cpu::simd::{IntegerSimd, LANES, MAX_INPUT, MAX_MULTIPLIER, WeightRange};
use crate::backend::quant_format::{BLOCK_SIZE, PackedLayout};

/// A block's largest input is an outlier if the block's squared error exceeds the row's mean by this factor.
const OUTLIER_ERROR_RATIO: f64 = 4.0;
/// Bounds the time that a row's outliers take.
const MAX_ROW_OUTLIERS: usize = 32;
/// Keeps the reciprocal of the row scale finite for a row of zeros.
const MIN_ROW_PEAK: f32 = 1e-20;

/// 32 consecutive inputs of one row. The arrays of two have one entry for each sub-block of the weights.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct InputBlock {
    pub quants: [i8; BLOCK_SIZE],
    /// The result of [`IntegerSimd::encode_multiplier`].
    pub multiplier: [i32; 2],
    /// The results of [`IntegerSimd::encode_bias`], for weights with a zero point.
    pub biases: [i32; 2],
    /// `multiplier × Σ quants`, for weights with mins.
    pub sums: [f32; 2],
}

#[derive(Clone, Copy)]
pub struct Outlier {
    pub input_index: usize,
    pub row: usize,
    pub value: f32,
}

/// Consecutive rows that the GEMM multiplies together.
#[derive(Default)]
pub struct InputTile {
    pub rows: Range<usize>,
    pub outliers: Vec<Outlier>,
    /// A buffer for the result of [`measure_peak`] for each block of a row.
    peaks: Vec<u32>,
}

/// The properties of a weight type that the quantized input depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct QuantParams {
    sub_block_size: usize,
    weight_range: WeightRange,
    zero_point: i32,
    has_min: bool,
}

impl QuantParams {
    pub fn new<S: IntegerSimd>(_: S, layout: PackedLayout) -> Self {
        Self {
            sub_block_size: layout.sub_block_size,
            weight_range: layout.get_weight_range(),
            zero_point: layout.get_packed_zero_point::<S>(),
            has_min: layout.has_min(),
        }
    }
}

impl InputTile {
    /// Quantizes `values`, `[row][width]`, into `blocks`, `[block][row]`, and `row_scales`. Leaves `values`
    /// unchanged.
    #[inline(always)]
    pub fn quantize_rows<S: IntegerSimd>(
        &mut self,
        simd: S,
        params: QuantParams,
        values: &mut [f32],
        blocks: &mut [InputBlock],
        row_scales: &mut [f32],
    ) {
        let (row_count, width) = (row_scales.len(), values.len() / row_scales.len());
        self.outliers.clear();
        self.peaks.resize(width / BLOCK_SIZE, 0);
        for (tile_row, row) in values.chunks_exact_mut(width).enumerate() {
            let row = row.as_chunks_mut().0;
            let row_peak = self.remove_outliers(params.weight_range, self.rows.start + tile_row, row);
            // A NaN or infinite input makes the whole row NaN.
            let row_peak = if row_peak.is_finite() { row_peak.max(MIN_ROW_PEAK) } else { f32::NAN };
            let peak_unit = row_peak / MAX_MULTIPLIER as f32;
            let row_scale = peak_unit / MAX_INPUT as f32;
            for (index, (values, &peak)) in row.iter().zip(&self.peaks).enumerate() {
                let multiplier = (f32::from_bits(peak) / peak_unit).ceil().clamp(1.0, MAX_MULTIPLIER as f32);
                let block = &mut blocks[index * row_count + tile_row];
                quantize_block(simd, params, values, multiplier, row_scale, block);
            }
            row_scales[tile_row] = row_scale;
        }
        for outlier in &self.outliers {
            values[(outlier.row - self.rows.start) * width + outlier.input_index] = outlier.value;
        }
    }

    /// Moves the outliers of `row` to `self.outliers`, largest first, and leaves zeros. Sets `self.peaks` for
    /// the remaining values, and returns their maximum.
    #[inline(always)]
    fn remove_outliers(
        &mut self,
        weight_range: WeightRange,
        row_index: usize,
        row: &mut [[f32; BLOCK_SIZE]],
    ) -> f32 {
        // A block's squared quantization error is proportional to the square of its peak.
        let estimate_error = |peak: u32| f64::from(f32::from_bits(peak)).powi(2);
        let mut total_error = 0.0;
        for (peak, values) in self.peaks.iter_mut().zip(row.iter()) {
            *peak = measure_peak(weight_range, values);
            total_error += estimate_error(*peak);
        }
        let outlier_limit = self.outliers.len() + MAX_ROW_OUTLIERS.min(row.len() / 4);
        loop {
            let (block_index, row_peak) = find_first_max(&self.peaks);
            // Rounding can make `total_error` negative. A zero must not be an outlier, or it could overwrite a
            // restored value.
            let is_outlier = row_peak != 0
                && estimate_error(row_peak) * row.len() as f64 > OUTLIER_ERROR_RATIO * total_error;
            if !is_outlier || self.outliers.len() == outlier_limit {
                return f32::from_bits(row_peak);
            }
            let values = &mut row[block_index];
            let mut magnitudes = [0; BLOCK_SIZE];
            for index in 0..BLOCK_SIZE {
                magnitudes[index] = values[index].abs().to_bits();
            }
            let (index, _) = find_first_max(&magnitudes);
            let value = std::mem::take(&mut values[index]);
            self.outliers.push(Outlier {
                input_index: block_index * BLOCK_SIZE + index,
                row: row_index,
                value,
            });
            self.peaks[block_index] = measure_peak(weight_range, values);
            total_error += estimate_error(self.peaks[block_index]) - estimate_error(row_peak);
        }
    }
}

/// Returns the bits of the magnitude that a block maps to [`MAX_INPUT`]. Non-negative floats have the same order
/// as their bits, with NaN highest.
///
/// For wide weights it also covers the sum of each pair of inputs. Rounding adds at most 1/2 to each, so two
/// quants sum to at most `MAX_PAIR_SUM`.
#[inline(always)]
fn measure_peak(weight_range: WeightRange, values: &[f32; BLOCK_SIZE]) -> u32 {
    let mut peak = 0;
    for value in values {
        peak = value.abs().to_bits().max(peak);
    }
    if weight_range == WeightRange::Wide {
        for [first, second] in values.as_chunks().0 {
            peak = (first + second).abs().to_bits().max(peak);
        }
    }
    peak
}

/// Returns the first index and the value of the maximum of `values`.
#[inline(always)]
fn find_first_max(values: &[u32]) -> (usize, u32) {
    // Two loops without an early exit, so that both vectorize.
    let (mut max_value, mut first_index) = (0, u32::MAX);
    for &value in values {
        max_value = max_value.max(value);
    }
    for (index, &value) in (0..values.len() as u32).zip(values) {
        first_index = first_index.min(if value == max_value { index } else { u32::MAX });
    }
    (first_index as usize, max_value)
}

#[inline(always)]
fn quantize_block<S: IntegerSimd>(
    simd: S,
    params: QuantParams,
    values: &[f32; BLOCK_SIZE],
    multiplier: f32,
    row_scale: f32,
    block: &mut InputBlock,
) {
    let (factor, values) = (simd.splat(1.0 / (multiplier * row_scale)), values.as_chunks().0);
    let mut quants = [[0; LANES]; 2];
    for half in 0..2 {
        quants[half] = simd.narrow_i8(simd.mul(simd.load(&values[half]), factor));
    }
    block.quants = bytemuck::cast(quants);
    block.multiplier = simd.encode_multiplier(params.weight_range, multiplier as i32);
    if params.sub_block_size == BLOCK_SIZE {
        encode_sub_block(simd, params, &quants, multiplier, block, 0);
    } else {
        for half in 0..2 {
            encode_sub_block(simd, params, &[quants[half]], multiplier, block, half);
        }
    }
}

#[inline(always)]
fn encode_sub_block<S: IntegerSimd>(
    simd: S,
    params: QuantParams,
    quants: &[[i8; LANES]],
    multiplier: f32,
    block: &mut InputBlock,
    sub_block: usize,
) {
    if params.zero_point != 0 {
        block.biases[sub_block] = simd.encode_bias(params.weight_range, params.zero_point, quants);
    }
    if params.has_min {
        block.sums[sub_block] = multiplier * simd.sum_inputs(quants) as f32;
    }
}
