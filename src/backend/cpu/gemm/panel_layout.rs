//! The byte layout of a panel of quantized weights, and the packing of GGUF rows into it.
//!
//! A panel is a sequence of groups. A group contains one GGUF block of each of the panel's 32 outputs:
//!
//! - 32 `f16` scales, then 32 `f16` mins if the type has mins (with `has_exponent_scales`, 32 exponent bytes);
//! - for each sub-block of a super-block, 32 `i8` scales, then 32 `i8` mins if the type has mins (with
//!   `has_nibble_scales`, a scale and a min share one byte);
//! - for each block of 32 inputs, one 128-byte plane per quant bit. A block has 8 steps of 4 inputs × 32
//!   outputs, with one byte per quant; steps of fewer than 8 bits share a plane, from the low bits up.

use crate::backend::cpu::simd::{IntegerSimd, LANES, STEP_INPUTS, WeightRange};
use crate::backend::quant_format::{BLOCK_SIZE, PackedLayout, QuantFormat, UnpackedBlock};

/// The SIMD vectors of outputs in a panel: the width of the widest tile.
pub const PANEL_VECTORS: usize = 2;
pub const PANEL_OUTPUTS: usize = PANEL_VECTORS * LANES;
/// The size of one plane: one 32-bit word for each output of a panel.
pub const PLANE_BYTES: usize = STEP_INPUTS * PANEL_OUTPUTS;

impl PackedLayout {
    /// The bits of a quant after any table lookup.
    const fn get_value_bits(self) -> usize {
        // The zero point of a table is the midpoint of its range.
        match (self.lookup_table, self.zero_point) {
            (Some(_), Some(zero_point)) => zero_point.ilog2() as usize + 1,
            _ => self.low_bits + self.high_bits,
        }
    }

    /// The value that the GEMM subtracts from each unsigned quant. Five-bit types with mins are centered too,
    /// so that their sums fit in 16 bits; their mins compensate.
    pub const fn get_center(self) -> i32 {
        match self.zero_point {
            Some(zero_point) => zero_point,
            None if self.get_value_bits() == 5 => 16,
            None => 0,
        }
    }

    /// The mask that is XORed into each quant at packing time: 128 if `S` would misread an unsigned quant.
    pub const fn get_sign_flip<S: IntegerSimd>(self) -> u8 {
        if S::HAS_SIGNED_WEIGHTS && self.get_value_bits() == 8 { 128 } else { 0 }
    }

    /// The zero point of the quants as `S` reads them.
    pub const fn get_packed_zero_point<S: IntegerSimd>(self) -> i32 {
        self.get_center() - self.get_sign_flip::<S>() as i32
    }

    pub const fn get_weight_range(self) -> WeightRange {
        WeightRange::from_quants(self.get_value_bits(), self.get_center(), self.sub_block_size)
    }

    pub const fn get_group_blocks(self) -> usize {
        self.group_size / BLOCK_SIZE
    }

    /// The byte offset in a group of the `i8` scales of `sub_block`. Its mins follow them.
    pub const fn get_sub_block_scales_offset(self, sub_block: usize) -> usize {
        let plane_count = 1 + self.has_min() as usize;
        let sub_block_plane_count = if self.has_nibble_scales { 1 } else { plane_count };
        let scale_bytes = if self.has_exponent_scales { 1 } else { 2 };
        scale_bytes * PANEL_OUTPUTS * plane_count
            + self.has_sub_block_scales() as usize * sub_block * sub_block_plane_count * PANEL_OUTPUTS
    }

    /// The byte offset in a group of the first quant plane of `block`.
    pub const fn get_quants_offset(self, block: usize) -> usize {
        self.get_sub_block_scales_offset(self.group_size / self.sub_block_size)
            + block * (self.low_bits + self.high_bits) * PLANE_BYTES
    }

    pub const fn get_group_bytes(self) -> usize {
        self.get_quants_offset(self.get_group_blocks())
    }
}

/// Implements [`super::LinearKernel::pack_panel`].
#[inline(always)]
pub fn pack_panel<S: IntegerSimd, F: QuantFormat>(
    _: S,
    stored: &[u8],
    input_size: usize,
    panel: &mut [u8],
) -> bool {
    let layout = F::LAYOUT;
    let (row_bytes, block_bytes) = (F::TYPE.compute_stored_bytes(input_size), F::TYPE.block_layout().1);
    let output_count = stored.len() / row_bytes;
    let (mut unpacked, mut is_finite) = (UnpackedBlock::default(), true);
    for (group_index, group) in panel.chunks_exact_mut(layout.get_group_bytes()).enumerate() {
        for output_index in 0..output_count.min(PANEL_OUTPUTS) {
            F::unpack_block(
                &stored[output_index * row_bytes + group_index * block_bytes..][..block_bytes],
                &mut unpacked,
            );
            is_finite &= unpacked.is_finite();
            if layout.has_exponent_scales {
                group[output_index] = unpacked.scale_exponent;
            } else {
                group[2 * output_index..][..2].copy_from_slice(&unpacked.scale.to_ne_bytes());
            }
            if layout.has_min() {
                group[2 * (PANEL_OUTPUTS + output_index)..][..2].copy_from_slice(&unpacked.min.to_ne_bytes());
            }
            if layout.has_sub_block_scales() {
                for sub_block in 0..layout.group_size / layout.sub_block_size {
                    group[layout.get_sub_block_scales_offset(sub_block) + output_index] =
                        unpacked.sub_block_scales[sub_block];
                    if layout.has_min() && !layout.has_nibble_scales {
                        group[layout.get_sub_block_scales_offset(sub_block) + PANEL_OUTPUTS + output_index] =
                            unpacked.sub_block_mins[sub_block];
                    }
                }
            }
            for block in 0..layout.get_group_blocks() {
                let steps: [u32; 8] = bytemuck::cast(unpacked.quants[block]);
                let mut planes = [0_u32; 8];
                for (first_bit, width) in [(0, layout.low_bits), (layout.low_bits, layout.high_bits)] {
                    let mask = u32::from_ne_bytes([((1_u32 << width) - 1) as u8; 4]);
                    for step in 0..if width > 0 { 8 } else { 0 } {
                        planes[first_bit + step * width / 8] |=
                            (steps[step] >> first_bit & mask) << (step * width % 8);
                    }
                }
                if layout.low_bits == 8 {
                    planes = planes.map(|word| word ^ u32::from_ne_bytes([layout.get_sign_flip::<S>(); 4]));
                }
                for plane in 0..layout.low_bits + layout.high_bits {
                    let offset = layout.get_quants_offset(block) + plane * PLANE_BYTES + 4 * output_index;
                    group[offset..offset + 4].copy_from_slice(&planes[plane].to_ne_bytes());
                }
            }
        }
    }
    is_finite
}
