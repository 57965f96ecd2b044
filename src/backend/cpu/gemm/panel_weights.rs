//! Reads a panel's weights block by block: as packed, or from a copy expanded to one byte per quant.
//!
//! [`super::panel_layout`] defines the terms panel, group, plane and step.

use std::marker::PhantomData;

use bytemuck::Zeroable;

use super::panel_layout::{PANEL_OUTPUTS, PANEL_VECTORS, PLANE_BYTES};
use crate::backend::cpu::simd::{BLOCK_STEPS, IntegerSimd, LANES, QuantSource, STEP_INPUTS, for_each_step};
use crate::backend::quant_format::{BLOCK_SIZE, QuantFormat};

const VECTOR_BYTES: usize = STEP_INPUTS * LANES;

/// The weights of one block of inputs, for the outputs of a panel from some vector onward. Within a
/// sub-block, `weight = scale × (quant - packed_zero_point) + min`.
pub trait BlockWeights<S: IntegerSimd>: QuantSource<S> {
    /// `sub_block` is 0, or 1 if the block has two.
    fn load_scales(self, simd: S, vector: usize, sub_block: usize) -> S::F32Vector;
    /// Requires a format with mins.
    fn load_mins(self, simd: S, vector: usize, sub_block: usize) -> S::F32Vector;
}

/// Consecutive groups of a panel.
pub trait PanelWeights<S: IntegerSimd>: Copy {
    type Block: BlockWeights<S>;

    /// Returns the block at `block_index` within the group at `group_index`, from `first_vector` onward.
    ///
    /// # Safety
    /// Both indices must be in bounds. Loads from the block must have `first_vector + vector < PANEL_VECTORS`,
    /// `step < BLOCK_STEPS` and a `sub_block` that exists.
    unsafe fn get_block(self, group_index: usize, block_index: usize, first_vector: usize) -> Self::Block;
}

/// Whole groups of format `F`.
#[derive(Clone, Copy)]
pub struct PackedGroups<'a, F>(&'a [u8], PhantomData<F>);

#[derive(Clone, Copy)]
pub struct PackedBlock<'a, F> {
    group: *const u8,
    block_index: usize,
    first_vector: usize,
    groups: PhantomData<PackedGroups<'a, F>>,
}

impl<'a, S: IntegerSimd, F: QuantFormat> PanelWeights<S> for PackedGroups<'a, F> {
    type Block = PackedBlock<'a, F>;

    #[inline(always)]
    unsafe fn get_block(self, group_index: usize, block_index: usize, first_vector: usize) -> Self::Block {
        let group = self.0.as_ptr().wrapping_add(group_index * F::LAYOUT.get_group_bytes());
        PackedBlock { group, block_index, first_vector, groups: PhantomData }
    }
}

impl<'a, F: QuantFormat> PackedGroups<'a, F> {
    pub fn new(groups: &'a [u8]) -> Self {
        Self(groups, PhantomData)
    }

    /// Dequantizes the weights that multiply the input at `input_index`, for all outputs of the panel.
    #[inline(always)]
    pub fn load_column<S: IntegerSimd>(self, simd: S, input_index: usize) -> [S::F32Vector; PANEL_VECTORS] {
        let layout = F::LAYOUT;
        let (group_index, offset) = (input_index / layout.group_size, input_index % BLOCK_SIZE);
        assert!((group_index + 1) * layout.get_group_bytes() <= self.0.len());
        let block_index = input_index % layout.group_size / BLOCK_SIZE;
        // SAFETY: the assertion checks the group, and every other index is a remainder.
        let block = unsafe { PanelWeights::<S>::get_block(self, group_index, block_index, 0) };
        let sub_block = offset / layout.sub_block_size;
        let zero_point = layout.zero_point.map_or(0, |_| layout.get_packed_zero_point::<S>());
        let mut column = [simd.splat(0.0); PANEL_VECTORS];
        for vector in 0..PANEL_VECTORS {
            let quants = block.load_quants(simd, vector, offset / STEP_INPUTS);
            let (quants, scales) =
                (simd.widen_weight(quants, offset % STEP_INPUTS), block.load_scales(simd, vector, sub_block));
            column[vector] = if layout.has_min() {
                simd.mul_add(scales, quants, block.load_factors(simd, vector, sub_block, true))
            } else {
                simd.mul(scales, simd.add(quants, simd.splat(-zero_point as f32)))
            };
        }
        column
    }

    /// Overwrites the first blocks of `expanded` with all blocks of these groups.
    #[inline(never)]
    pub fn expand_into<S: IntegerSimd>(
        self,
        simd: S,
        expanded: &mut [ExpandedBlock],
    ) -> ExpandedGroups<'_, F> {
        simd.vectorize(
            #[inline(always)]
            || {
                let layout = F::LAYOUT;
                let block_count = self.0.len() / layout.get_group_bytes() * layout.get_group_blocks();
                let groups = expanded[..block_count].chunks_exact_mut(layout.get_group_blocks());
                for (group_index, blocks) in groups.enumerate() {
                    for (block_index, block) in blocks.iter_mut().enumerate() {
                        // SAFETY: `block_count` bounds both indices, and the loops bound the others.
                        let packed =
                            unsafe { PanelWeights::<S>::get_block(self, group_index, block_index, 0) };
                        for vector in 0..PANEL_VECTORS {
                            packed.expand_vector(simd, vector, &mut block[vector]);
                        }
                    }
                }
            },
        );
        ExpandedGroups(expanded, PhantomData)
    }
}

impl<F: QuantFormat> PackedBlock<'_, F> {
    /// Reads the `T` at `offset` bytes into the group.
    #[inline(always)]
    fn read_at<T>(self, offset: usize) -> T {
        // SAFETY: every offset is within the group by the contract of `get_block`, and `T` is plain data.
        unsafe { self.group.add(offset).cast::<T>().read_unaligned() }
    }

    /// Loads the stored scales of `sub_block`, or its stored mins if `loads_mins` is set.
    #[inline(always)]
    fn load_factors<S: IntegerSimd>(
        self,
        simd: S,
        vector: usize,
        sub_block: usize,
        loads_mins: bool,
    ) -> S::F32Vector {
        let (layout, plane) = (F::LAYOUT, usize::from(loads_mins));
        let first_output = (self.first_vector + vector) * LANES;
        if layout.has_exponent_scales {
            let (exponents, mut bits) = (self.read_at::<[u8; LANES]>(first_output), [0; LANES]);
            for lane in 0..LANES {
                bits[lane] = u32::from(exponents[lane]);
            }
            return simd.mantissa_to_exponent(simd.load(&bytemuck::cast(bits)));
        }
        let group_factors = simd.widen_f16(&self.read_at(2 * (plane * PANEL_OUTPUTS + first_output)));
        if !layout.has_sub_block_scales() {
            return group_factors;
        }
        let sub_block = self.block_index * (BLOCK_SIZE / layout.sub_block_size) + sub_block;
        let offset = layout.get_sub_block_scales_offset(sub_block) + first_output;
        let sub_block_factors = if layout.has_nibble_scales {
            let mut nibbles: [i8; LANES] = self.read_at(offset);
            for nibble in &mut nibbles {
                *nibble = *nibble >> (4 * plane) & 15;
            }
            nibbles
        } else {
            self.read_at(offset + plane * PANEL_OUTPUTS)
        };
        simd.mul(group_factors, simd.widen_i8(&sub_block_factors))
    }

    #[inline(always)]
    fn expand_vector<S: IntegerSimd>(self, simd: S, vector: usize, expanded: &mut ExpandedVector) {
        for_each_step!(0..BLOCK_STEPS / 2, |PAIR| {
            let steps =
                [self.load_quants(simd, vector, 2 * PAIR), self.load_quants(simd, vector, 2 * PAIR + 1)];
            // SAFETY: `ByteVector` has the layout of `[u8; VECTOR_BYTES]`.
            expanded.quants.as_chunks_mut::<2>().0[PAIR] =
                unsafe { std::mem::transmute_copy(&simd.reorder_steps(steps)) };
        });
        for sub_block in 0..BLOCK_SIZE / F::LAYOUT.sub_block_size {
            expanded.scales[sub_block] = simd.to_array(self.load_scales(simd, vector, sub_block));
            if F::LAYOUT.has_min() {
                expanded.mins[sub_block] = simd.to_array(self.load_mins(simd, vector, sub_block));
            }
        }
    }
}

impl<S: IntegerSimd, F: QuantFormat> QuantSource<S> for PackedBlock<'_, F> {
    const IS_REORDERED: bool = false;

    #[inline(always)]
    fn load_quants(self, simd: S, vector: usize, step: usize) -> S::ByteVector {
        let (low_bits, high_bits) = (F::LAYOUT.low_bits, F::LAYOUT.high_bits);
        let planes =
            F::LAYOUT.get_quants_offset(self.block_index) + (self.first_vector + vector) * VECTOR_BYTES;
        let low = self.read_at(planes + step * low_bits / 8 * PLANE_BYTES);
        let mut quants = simd.extract_bit_field(low, step * low_bits % 8, low_bits, 0);
        if high_bits > 0 {
            let high = self.read_at(planes + (low_bits + step * high_bits / 8) * PLANE_BYTES);
            quants = simd.or(quants, simd.extract_bit_field(high, step * high_bits % 8, high_bits, low_bits));
        }
        if let Some(table) = &const { flip_signs(F::LAYOUT.lookup_table, F::LAYOUT.get_sign_flip::<S>()) } {
            quants = simd.lookup_bytes(table, quants);
        }
        quants
    }
}

const fn flip_signs(table: Option<[u8; 16]>, mask: u8) -> Option<[u8; 16]> {
    let Some(table) = table else { return None };
    Some((u128::from_ne_bytes(table) ^ u128::from_ne_bytes([mask; 16])).to_ne_bytes())
}

impl<S: IntegerSimd, F: QuantFormat> BlockWeights<S> for PackedBlock<'_, F> {
    #[inline(always)]
    fn load_scales(self, simd: S, vector: usize, sub_block: usize) -> S::F32Vector {
        self.load_factors(simd, vector, sub_block, false)
    }

    #[inline(always)]
    fn load_mins(self, simd: S, vector: usize, sub_block: usize) -> S::F32Vector {
        let mins = self.load_factors(simd, vector, sub_block, true);
        match F::LAYOUT.get_center() {
            0 => mins,
            center => {
                simd.mul_add(self.load_scales(simd, vector, sub_block), simd.splat(center as f32), mins)
            }
        }
    }
}

/// One block of inputs for 16 outputs, ready for the tile to load.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct ExpandedVector {
    quants: [[u8; VECTOR_BYTES]; BLOCK_STEPS],
    /// `[sub_block][output]`.
    scales: [[f32; LANES]; 2],
    mins: [[f32; LANES]; 2],
}

pub type ExpandedBlock = [ExpandedVector; PANEL_VECTORS];

/// The result of [`PackedGroups::expand_into`].
#[derive(Clone, Copy)]
pub struct ExpandedGroups<'a, F>(&'a [ExpandedBlock], PhantomData<F>);

#[derive(Clone, Copy)]
pub struct ExpandedVectors<'a>(&'a [ExpandedVector]);

impl<'a, S: IntegerSimd, F: QuantFormat> PanelWeights<S> for ExpandedGroups<'a, F> {
    type Block = ExpandedVectors<'a>;

    #[inline(always)]
    unsafe fn get_block(self, group_index: usize, block_index: usize, first_vector: usize) -> Self::Block {
        let index = group_index * F::LAYOUT.get_group_blocks() + block_index;
        // SAFETY: in bounds by this function's contract.
        ExpandedVectors(unsafe { self.0.get_unchecked(index).get_unchecked(first_vector..) })
    }
}

impl<'a> ExpandedVectors<'a> {
    #[inline(always)]
    fn get_vector(self, vector: usize) -> &'a ExpandedVector {
        // SAFETY: in bounds by the contract of `get_block`.
        unsafe { self.0.get_unchecked(vector) }
    }
}

impl<S: IntegerSimd> QuantSource<S> for ExpandedVectors<'_> {
    const IS_REORDERED: bool = true;

    #[inline(always)]
    fn load_quants(self, _: S, vector: usize, step: usize) -> S::ByteVector {
        // SAFETY: `ByteVector` has the layout of `[u8; VECTOR_BYTES]`.
        unsafe { std::mem::transmute_copy(&self.get_vector(vector).quants[step]) }
    }
}

impl<S: IntegerSimd> BlockWeights<S> for ExpandedVectors<'_> {
    #[inline(always)]
    fn load_scales(self, simd: S, vector: usize, sub_block: usize) -> S::F32Vector {
        simd.load(&self.get_vector(vector).scales[sub_block])
    }

    #[inline(always)]
    fn load_mins(self, simd: S, vector: usize, sub_block: usize) -> S::F32Vector {
        simd.load(&self.get_vector(vector).mins[sub_block])
    }
}
