//! Matrix products, by two routes that give the same bits.
//!
//! The packed route dequantizes weights in registers, and defines the reduction order. It reads the fewest bytes, so it
//! serves small steps. Large steps use cuBLASLt on weights that are expanded to f16, either once or before each use.
//! A cuBLASLt algorithm is used only after it has reproduced the packed route's bits for that shape and row count.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::driver::Argument::{Count, Float, Pointer};
use super::driver::{Address, DeviceBuffer, GemmAlgorithm, GemmOperands};
use super::modules::Kernels;
use super::packing::{PADDING, PackedFormat, TILE_ROWS};
use crate::backend::DeviceError;

/// Consecutive outputs with one packed format.
pub struct PackedSegment {
    pub format: PackedFormat,
    pub kernels: Arc<Kernels>,
    /// Padded.
    pub outputs: Range<usize>,
    /// With experts, these outputs of each expert in turn.
    pub weights: DeviceBuffer,
}

/// The verified algorithm of one weight shape for each padded row count.
pub type GemmAlgorithms = BTreeMap<usize, Box<dyn GemmAlgorithm>>;

/// Consecutive outputs that one cuBLASLt call computes.
pub struct GemmSlice {
    pub outputs: Range<usize>,
    pub algorithms: Arc<GemmAlgorithms>,
}

/// Where cuBLASLt finds a slice's f16 weights.
pub enum ExpandedWeights {
    /// The whole matrix, as the only slice.
    Resident(DeviceBuffer),
    /// A buffer that is shared with other layers, and filled before each use.
    Scratch(Arc<DeviceBuffer>),
}

/// The parts of a [`LinearSpec`](crate::backend::LinearSpec), fused into one matrix.
pub struct Linear {
    pub(super) segments: Vec<PackedSegment>,
    /// Padded.
    pub(super) input_size: usize,
    /// The sum of the parts' padded sizes.
    pub(super) output_size: usize,
    /// `[output_size]`, or that for each expert.
    pub(super) bias: Option<DeviceBuffer>,
    /// `None` for an embedding table and for experts.
    pub(super) expanded: Option<ExpandedWeights>,
    pub(super) slices: Vec<GemmSlice>,
}

impl Linear {
    /// `output = alpha × input × weightsᵀ`.
    ///
    /// # Safety
    /// `input` must be f16 `[row_count][input_size]`, and `output` f32 `[row_count][output_size]`.
    pub(super) unsafe fn multiply_rows(
        &self,
        output: Address,
        input: Address,
        row_count: usize,
        alpha: f32,
    ) -> Result<(), DeviceError> {
        let algorithms: Option<Vec<_>> =
            self.slices.iter().map(|slice| slice.algorithms.get(&row_count)).collect();
        let Some(algorithms) = algorithms else {
            // SAFETY: guaranteed by the caller.
            return unsafe { self.multiply_packed(output, input, row_count, alpha) };
        };
        for (slice, algorithm) in self.slices.iter().zip(algorithms) {
            let (output, weights) =
                (output + 4 * slice.outputs.start as Address, self.prepare_slice(&slice.outputs)?);
            // SAFETY: the algorithm was created for this slice and row count.
            unsafe { algorithm.launch(GemmOperands { output, input, weights, alpha }) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::multiply_rows`].
    pub(super) unsafe fn multiply_packed(
        &self,
        output: Address,
        input: Address,
        row_count: usize,
        alpha: f32,
    ) -> Result<(), DeviceError> {
        let (kernel, block_rows) = match row_count {
            ..=8 => ("multiply_8_rows", 8),
            9..=16 => ("multiply_16_rows", 16),
            _ => ("multiply_32_rows", 32),
        };
        for segment in &self.segments {
            let arguments = [
                Pointer(output + 4 * segment.outputs.start as Address),
                Pointer(input),
                Pointer(self.get_packed_weights(segment, &segment.outputs)),
                Count(row_count),
                Count(self.input_size / PADDING),
                Count(self.output_size),
                Float(alpha),
            ];
            let grid = [row_count.div_ceil(block_rows), segment.count_blocks(segment.outputs.len())];
            // SAFETY: the caller guarantees the activations, and the grid covers exactly the segment's weights.
            unsafe { segment.kernels.launch(kernel, grid, &arguments) }?;
        }
        Ok(())
    }

    /// The address of the f16 weights of a slice's `outputs`, which it first expands unless they are resident.
    pub(super) fn prepare_slice(&self, outputs: &Range<usize>) -> Result<Address, DeviceError> {
        match self.expanded.as_ref().expect("a matrix with slices has expanded weights") {
            ExpandedWeights::Resident(buffer) => {
                Ok(buffer.get_address(0, 2 * outputs.len() * self.input_size))
            }
            ExpandedWeights::Scratch(buffer) => self.expand_weights(outputs, buffer),
        }
    }

    /// Writes the weights of `outputs` to the start of `destination` as row-major f16, and returns that address.
    pub(super) fn expand_weights(
        &self,
        outputs: &Range<usize>,
        destination: &DeviceBuffer,
    ) -> Result<Address, DeviceError> {
        let (row_bytes, chunk_count) = (2 * self.input_size, self.input_size / PADDING);
        for segment in &self.segments {
            let overlap = outputs.start.max(segment.outputs.start)..outputs.end.min(segment.outputs.end);
            if !overlap.is_empty() {
                let arguments =
                    [
                        Pointer(destination.get_address(
                            (overlap.start - outputs.start) * row_bytes,
                            overlap.len() * row_bytes,
                        )),
                        Pointer(self.get_packed_weights(segment, &overlap)),
                        Count(chunk_count),
                    ];
                // SAFETY: both addresses were checked for the outputs that the grid covers.
                unsafe {
                    segment.kernels.launch(
                        "expand_weights",
                        [chunk_count, segment.count_blocks(overlap.len())],
                        &arguments,
                    )
                }?;
            }
        }
        Ok(destination.get_address(0, outputs.len() * row_bytes))
    }

    pub(super) fn get_packed_weights(&self, segment: &PackedSegment, outputs: &Range<usize>) -> Address {
        let count_bytes = |output_count| segment.format.count_bytes(output_count, self.input_size);
        segment
            .weights
            .get_address(count_bytes(outputs.start - segment.outputs.start), count_bytes(outputs.len()))
    }
}

impl PackedSegment {
    /// A warp takes one tile.
    pub(super) fn count_blocks(&self, output_count: usize) -> usize {
        output_count / TILE_ROWS / self.kernels.count_warps()
    }
}
