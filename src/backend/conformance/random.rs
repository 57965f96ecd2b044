//! Seeded random inputs and weights.

use std::io;

use half::{bf16, f16};

use crate::backend::LinearSource;
use crate::backend::quant_format::{DynQuantFormat, UnpackedBlock};
use crate::gguf::WeightType;
use crate::util::Seed;

/// Uniform in `-bound..=bound`.
pub fn generate_floats(seed: Seed, len: usize, bound: f32) -> Vec<f32> {
    (0..len).map(|index| (2.0 * seed.at(index).fraction() - 1.0) * bound).collect()
}

/// A matrix in memory, as a GGUF file stores it.
#[derive(Clone)]
pub struct StoredMatrix {
    pub weight_type: WeightType,
    /// `[output_size, input_size]`.
    pub shape: [usize; 2],
    pub bytes: Vec<u8>,
}

impl StoredMatrix {
    /// Float weights are uniform up to 1. Quantized blocks are random bits, so that every code and sub-block scale
    /// occurs, under scales up to 1/64.
    pub fn generate(seed: Seed, weight_type: WeightType, shape: [usize; 2]) -> Self {
        let (weight_count, (block_size, block_bytes)) = (shape[0] * shape[1], weight_type.block_layout());
        let scale_offsets = weight_type.scale_offsets();
        let floats =
            generate_floats(seed, weight_count / block_size * scale_offsets.len().max(1), 1.0).into_iter();
        let bytes = match weight_type {
            WeightType::F32 => floats.flat_map(f32::to_le_bytes).collect(),
            WeightType::F16 => floats.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            WeightType::Bf16 => floats.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            _ => {
                let random_bytes = (0..).flat_map(|index| seed.at(usize::MAX - index).bits().to_le_bytes());
                let mut bytes =
                    Vec::from_iter(random_bytes.take(weight_type.compute_stored_bytes(weight_count)));
                let block_offsets = (0..bytes.len()).step_by(block_bytes);
                if weight_type == WeightType::Mxfp4 {
                    // The scale is 2^(byte - 128).
                    block_offsets.clone().for_each(|offset| bytes[offset] = 122 - bytes[offset] % 8);
                }
                let offsets =
                    block_offsets.flat_map(|block| scale_offsets.iter().map(move |offset| block + offset));
                for (offset, scale) in offsets.zip(floats) {
                    bytes[offset..offset + 2].copy_from_slice(&f16::from_f32(scale / 64.0).to_le_bytes());
                }
                bytes
            }
        };
        Self { weight_type, shape, bytes }
    }
}

/// The root mean square of the weights of [`StoredMatrix::generate`], which differs 400-fold between types.
pub fn estimate_weight_rms(weight_type: WeightType) -> f32 {
    const BLOCK_COUNT: usize = 64;
    let Some(DynQuantFormat { layout, unpack }) = DynQuantFormat::from_weight_type(weight_type) else {
        return 3.0_f32.sqrt().recip();
    };
    let (block_size, block_bytes) = weight_type.block_layout();
    let matrix = StoredMatrix::generate(Seed::new(0), weight_type, [BLOCK_COUNT, block_size]);
    let (mut block, mut square_sum) = (UnpackedBlock::default(), 0.0);
    for stored in matrix.bytes.chunks_exact(block_bytes) {
        unpack(stored, &mut block);
        for (index, &quant) in block.quants.as_flattened()[..block_size].iter().enumerate() {
            let [scale, min] = block.compute_scale_and_min(layout, index / layout.sub_block_size);
            let code = layout.lookup_table.map_or(quant, |table| table[usize::from(quant)]);
            square_sum += (scale * (i32::from(code) - layout.zero_point.unwrap_or(0)) as f32 + min).powi(2);
        }
    }
    (square_sum / (BLOCK_COUNT * block_size) as f32).sqrt()
}

impl LinearSource for StoredMatrix {
    fn weight_type(&self) -> WeightType {
        self.weight_type
    }

    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn read_at(&self, byte_offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.bytes[byte_offset..][..buffer.len()]);
        Ok(())
    }
}
