use candle_core::Device;
use candle_core::quantized::ggml_file;

use super::*;
use crate::backend::conformance::StoredMatrix;
use crate::backend::cpu::test_support::{
    assert_close, assert_identical, generate_random_floats, run_on_every_isa,
};

impl StoredMatrix {
    fn generate_random(weight_type: WeightType, shape: [usize; 2]) -> Self {
        Self::generate(crate::util::Seed::new(7), weight_type, shape)
    }

    /// Dequantizes with candle, or with the functions below for the types that candle lacks.
    fn dequantize_reference(&self) -> Vec<f32> {
        let Some(dtype) = self.weight_type.to_candle_dtype() else {
            let is_mxfp4 = self.weight_type == WeightType::Mxfp4;
            return self
                .bytes
                .chunks_exact(self.weight_type.block_layout().1)
                .flat_map(if is_mxfp4 { dequantize_mxfp4_block } else { dequantize_iq4_block })
                .collect();
        };
        let tensor =
            ggml_file::qtensor_from_ggml(dtype, &self.bytes, self.shape.to_vec(), &Device::Cpu).unwrap();
        tensor.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap()
    }
}

/// The reference implementation of IQ4_NL (18-byte blocks) and IQ4_XS, following ggml's definition.
fn dequantize_iq4_block(block: &[u8]) -> Vec<f32> {
    const CODEBOOK: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
    let is_super_block = block.len() > 18;
    let mut weights = Vec::new();
    for (sub_block, quants) in block[if is_super_block { 8 } else { 2 }..].chunks(16).enumerate() {
        let high = u32::from(u16::from_le_bytes([block[2], block[3]])) >> (2 * sub_block) & 3;
        let low = u32::from_le_bytes(block[4..8].try_into().unwrap()) >> (4 * sub_block) & 15;
        let scale = if is_super_block { scale * ((16 * high + low) as f32 - 32.0) } else { scale };
        for shift in [0, 4] {
            weights.extend(
                quants.iter().map(|quant| scale * f32::from(CODEBOOK[usize::from(quant >> shift & 15)])),
            );
        }
    }
    weights
}

/// The reference implementation of MXFP4: an E8M0 scale, then E2M1 floats in ggml's nibble order.
fn dequantize_mxfp4_block(block: &[u8]) -> Vec<f32> {
    let decode_e2m1 = |code: u8| {
        let (exponent, mantissa) = (i32::from(code >> 1 & 3), f64::from(code & 1) / 2.0);
        let magnitude = if exponent == 0 { mantissa } else { (1.0 + mantissa) * 2.0_f64.powi(exponent - 1) };
        if code & 8 == 0 { magnitude } else { -magnitude }
    };
    let codes = [0, 4].into_iter().flat_map(|shift| block[1..].iter().map(move |byte| byte >> shift));
    codes.map(|code| (decode_e2m1(code) * 2.0_f64.powi(i32::from(block[0]) - 127)) as f32).collect()
}

/// Generates inputs that quantize exactly, so that the reference needs no quantizer. They include saturated
/// blocks, zero blocks and, as the fourth row, a zero row.
fn generate_exact_inputs(row_count: usize, width: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(9);
    let mut inputs = Vec::new();
    for row in 1..=row_count {
        let row_scale = if row == 4 { 0.0 } else { 1.0 / (1 << rng.u32(21..24)) as f32 };
        for block_index in 0..width.div_ceil(32) {
            // No pair of quants sums to more than 127.
            let mut pairs: [[i32; 2]; 16] = match rng.u8(..8) {
                0 => [[127, 0]; 16],
                1 => [[-63, -64]; 16],
                _ => std::array::from_fn(|_| [rng.i32(0..=127), rng.i32(-127..=0)]),
            };
            pairs[rng.usize(..16)] = [-127, 127];
            // With every third block at the maximum, the row has no outliers.
            let multiplier = if block_index % 3 == 0 { 32767 } else { [20001, 300, 1, 0][rng.usize(..4)] };
            inputs.extend(pairs.as_flattened().iter().map(|quant| (quant * multiplier) as f32 * row_scale));
        }
        inputs.truncate(row * width);
    }
    inputs
}

/// Asserts that every instruction set computes the same product, and that each output is within `tolerance` of
/// the exact one, relative to the largest weight times the row's L1 norm.
fn assert_matches_reference(stored: &StoredMatrix, inputs: &[f32], tolerance: f64) {
    let ([output_size, width], weights) = (stored.shape, stored.dequantize_reference());
    let actual = run_on_every_isa(|isa| apply_linear(&CpuBackend::with_isa(isa, 2).unwrap(), stored, inputs));
    let max_weight = weights.iter().fold(0.0_f32, |max_weight, weight| max_weight.max(weight.abs()));
    assert_eq!(actual.len(), inputs.len() / width * output_size);
    for (row, actual) in inputs.chunks(width).zip(actual.chunks(output_size)) {
        let expected = weights.chunks(width).map(|weights| compute_exact_dot(row, weights));
        let norm: f64 = row.iter().map(|&input| f64::from(input.abs())).sum();
        assert_close(actual, expected, tolerance * f64::from(max_weight) * norm);
    }
}

fn compute_exact_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn list_quantized_types() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().filter(|weight_type| weight_type.is_quantized())
}

fn load_linear(cpu: &CpuBackend, source: &StoredMatrix) -> io::Result<Linear> {
    Ok(Linear::load_all(cpu, &[MatrixStack { source, matrix_count: 1 }])?.remove(0))
}

fn apply_linear(cpu: &CpuBackend, stored: &StoredMatrix, inputs: &[f32]) -> Vec<f32> {
    let width = stored.shape[1];
    let (mut input, mut output) = (LinearInput::default(), AlignedBuffer::default());
    input.resize(inputs.len() / width, width).copy_from_slice(inputs);
    load_linear(cpu, stored).unwrap().multiply_input(cpu, &mut input, &mut output);
    output.to_vec()
}

/// The tolerance of [`assert_matches_reference`] for inputs that quantize exactly: a few `f32` roundings.
const ROUNDING_TOLERANCE: f64 = 2.0 * f32::EPSILON as f64;

#[test]
fn linear_matches_reference_at_tile_boundaries() {
    for weight_type in WeightType::ALL {
        // The last two shapes have enough rows to expand the weights; the last also has a partial chunk.
        let shapes = [
            (1, 1, 1),
            (2, 31, 3),
            (3, 32, 1),
            (4, 33, 2),
            (5, 17, 1),
            (6, 64, 1),
            (7, 65, 3),
            (13, 48, 2),
            (27, 33, 9),
        ];
        for (row_count, output_size, block_count) in shapes {
            let block_size = if weight_type.is_quantized() { weight_type.block_layout().0 } else { 19 };
            let width = block_count * block_size;
            let stored = StoredMatrix::generate_random(weight_type, [output_size, width]);
            assert_matches_reference(&stored, &generate_exact_inputs(row_count, width), ROUNDING_TOLERANCE);
        }
    }
}

#[test]
fn extreme_weights_and_inputs_do_not_overflow() {
    // With equal weights, one saturated or wrapped sum would be off by far more than the tolerance. The last
    // two pairs round up to the largest sum that wide weights allow.
    let pairs =
        [[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [1.0, 0.0], [0.0, -1.0], [63.5, 63.5], [-1.5, -125.5]];
    let inputs = Vec::from_iter(pairs.iter().flat_map(|pair| pair.repeat(128)));
    for weight_type in list_quantized_types() {
        // These bytes give the smallest and the largest quant and sub-block scale of every type.
        for byte in [0x00, 0x77, 0x7f, 0x80, 0xff] {
            let mut stored = StoredMatrix::generate_random(weight_type, [1, 256]);
            stored.bytes.fill(byte);
            for block in stored.bytes.chunks_exact_mut(weight_type.block_layout().1) {
                if weight_type == WeightType::Mxfp4 {
                    block[0] = 143;
                }
                for &offset in weight_type.scale_offsets() {
                    block[offset..offset + 2].copy_from_slice(&f16::MAX.to_le_bytes());
                }
            }
            // Two quants that each round by 1/2 change a sum of 127 by 1.
            for row_count in [1, 4] {
                assert_matches_reference(&stored, &inputs.repeat(row_count), 1.01 / 127.0);
            }
        }
    }
}

#[test]
fn outliers_do_not_reduce_precision() {
    for weight_type in list_quantized_types() {
        let (stored, mut inputs) =
            (StoredMatrix::generate_random(weight_type, [33, 1024]), generate_exact_inputs(3, 1024));
        // Outliers in a column that all rows share, in one block twice, and at each byte of a step.
        for (row_index, row) in inputs.chunks_mut(1024).enumerate() {
            for (index, value) in [(1023, 900.0), (37 + row_index, -5e3), (60, 70.0), (341 * row_index, 2e4)]
            {
                row[index] = value;
            }
        }
        assert_matches_reference(&stored, &inputs, 2.0 * ROUNDING_TOLERANCE);
    }
}

#[test]
fn quantization_leaves_shared_input_unchanged() {
    let (cpu, mut inputs) = (CpuBackend::new(1).unwrap(), generate_heavy_tailed_inputs(3 * 1024));
    // Every nonzero value of the first row is an outlier.
    inputs[..1024].fill(0.0);
    (inputs[0], inputs[32]) = (1.0, 2.0_f32.powi(-30));
    let (mut input, mut output) = (LinearInput::default(), AlignedBuffer::default());
    input.resize(3, 1024).copy_from_slice(&inputs);
    for weight_type in WeightType::ALL {
        let stored = StoredMatrix::generate_random(weight_type, [3, 1024]);
        load_linear(&cpu, &stored).unwrap().multiply_input(&cpu, &mut input, &mut output);
        assert_identical(&output, &apply_linear(&cpu, &stored, &inputs), &format!("{weight_type:?}"));
    }
}

/// Generates inputs of which a few are far larger than the others.
fn generate_heavy_tailed_inputs(len: usize) -> Vec<f32> {
    generate_random_floats(4, len, 1.0).into_iter().map(|value| value / (1.0001 - value.abs())).collect()
}

#[test]
fn read_row_matches_reference_dequantization() {
    for weight_type in WeightType::ALL {
        let stored = StoredMatrix::generate_random(weight_type, [70, 512]);
        let actual = run_on_every_isa(|isa| {
            let linear = load_linear(&CpuBackend::with_isa(isa, 1).unwrap(), &stored).unwrap();
            let mut weights = vec![0.0; 70 * 512];
            weights
                .chunks_mut(512)
                .enumerate()
                .for_each(|(output_index, row)| linear.read_row(isa, output_index, row));
            weights
        });
        assert_close(&actual, stored.dequantize_reference().into_iter().map(f64::from), 1e-5);
    }
}

#[test]
fn output_is_invariant_to_batch_size_thread_count_and_instruction_set() {
    let inputs = generate_heavy_tailed_inputs(27 * 768);
    for weight_type in WeightType::ALL {
        let stored = StoredMatrix::generate_random(weight_type, [70, 768]);
        let single_thread = CpuBackend::new(1).unwrap();
        let unbatched: Vec<f32> =
            inputs.chunks(768).flat_map(|row| apply_linear(&single_thread, &stored, row)).collect();
        let batched =
            run_on_every_isa(|isa| apply_linear(&CpuBackend::with_isa(isa, 3).unwrap(), &stored, &inputs));
        assert_identical(&batched, &unbatched, &format!("{weight_type:?}"));
    }
}

#[test]
fn output_does_not_depend_on_the_streams_of_a_work_item() {
    // 19 panels, the last partial, give work items of one to four streams on these thread counts.
    let inputs = generate_heavy_tailed_inputs(7 * 512);
    for weight_type in list_quantized_types() {
        let stored = StoredMatrix::generate_random(weight_type, [586, 512]);
        let single_stream = apply_linear(&CpuBackend::new(1).unwrap(), &stored, &inputs);
        for (isa, thread_count) in
            Isa::available().into_iter().flat_map(|isa| [1, 2, 5].map(|count| (isa, count)))
        {
            let cpu = CpuBackend::with_isa(isa, thread_count).unwrap();
            for row_count in 1..=5 {
                let output = apply_linear(&cpu, &stored, &inputs[..row_count * 512]);
                let label =
                    format!("{weight_type:?}, {}, {thread_count} threads, {row_count} rows", isa.name());
                assert_identical(&output, &single_stream[..row_count * 586], &label);
            }
        }
    }
}

#[test]
fn packing_overhead_is_at_most_four_percent() {
    for weight_type in WeightType::ALL {
        let kernel = select_kernel(weight_type);
        let (packed, stored) = (
            kernel.get_panel_bytes(4096),
            kernel.get_panel_outputs() * weight_type.compute_stored_bytes(4096),
        );
        assert!(packed * 100 <= stored * 104, "{weight_type:?}: {packed} bytes packed, {stored} stored");
    }
}

#[test]
fn panel_size_is_multiple_of_cache_line() {
    for weight_type in WeightType::ALL {
        assert_eq!(select_kernel(weight_type).get_panel_bytes(4096) % 64, 0, "{weight_type:?}");
    }
}

#[test]
fn large_input_reduces_precision_only_in_its_block() {
    let (stored, mut inputs) =
        (StoredMatrix::generate_random(WeightType::Q8_0, [1, 64]), generate_random_floats(5, 64, 1.0));
    inputs[..32].fill(0.0);
    inputs[0] = 1000.0;
    let weights = stored.dequantize_reference();
    let expected = compute_exact_dot(&inputs, &weights);
    // The error of each input in the second block is at most half a quantization step, and a step is at most
    // 2 / 127.
    let tolerance = weights[32..].iter().map(|w| f64::from(w.abs()) / 127.0).sum();
    assert_close(&apply_linear(&CpuBackend::new(1).unwrap(), &stored, &inputs), [expected], tolerance);
}

#[test]
fn non_finite_input_makes_only_its_row_nan() {
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for weight_type in [WeightType::Q4_0, WeightType::Q8_0] {
            let mut inputs = generate_heavy_tailed_inputs(2 * 512);
            inputs[40] = value;
            for isa in Isa::available() {
                let stored = StoredMatrix::generate_random(weight_type, [1, 512]);
                let output = apply_linear(&CpuBackend::with_isa(isa, 1).unwrap(), &stored, &inputs);
                assert!(output[0].is_nan() && output[1].is_finite(), "{}: {output:?}", isa.name());
            }
        }
    }
}

#[test]
fn non_finite_scale_is_rejected() {
    let mut stored = StoredMatrix::generate_random(WeightType::Q4_0, [40, 64]);
    stored.bytes[18 * 70..][..2].copy_from_slice(&f16::INFINITY.to_le_bytes());
    assert!(load_linear(&CpuBackend::new(2).unwrap(), &stored).is_err());
}

#[test]
fn mxfp4_scale_is_rejected_only_if_a_weight_can_overflow() {
    let cpu = CpuBackend::new(1).unwrap();
    for exponent in [2, 127, 252, 253, 254, 255] {
        let mut stored = StoredMatrix::generate_random(WeightType::Mxfp4, [1, 32]);
        (stored.bytes[0], stored.bytes[1]) = (exponent, 0xf7);
        let weights = load_linear(&cpu, &stored).ok().map(|linear| {
            let mut row = vec![0.0; 32];
            linear.read_row(cpu.isa, 0, &mut row);
            row
        });
        let expected = Some(stored.dequantize_reference()).filter(|weights| weights[0].is_finite());
        assert_eq!(weights, expected, "exponent {exponent}");
    }
}
