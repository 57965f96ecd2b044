//! Uploads linear layers, and selects the cuBLASLt algorithms that reproduce the packed route's bits.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, PoisonError};

use half::f16;
use rayon::prelude::*;

use super::CudaBackend;
use super::driver::Argument::{Count, Pointer};
use super::driver::{DeviceBuffer, GemmOperands, GemmShape};
use super::experts::ExpertWorkspace;
use super::linear::{ExpandedWeights, GemmAlgorithms, GemmSlice, Linear, PackedSegment};
use super::metadata::pad_row_count;
use super::modules::ModuleKind;
use super::packing::{PADDING, PackedFormat, TILE_ROWS, pack_tile, pad_width};
use super::tensor::Matrix;
use crate::backend::conformance::generate_floats;
use crate::backend::{DeviceError, LinearPart, LinearSpec, MemoryEstimate};
use crate::util::Seed;

/// The most packed bytes that are prepared on the host at once.
const UPLOAD_BYTES: usize = 32 << 20;
/// The distinct rows of the input on which algorithms are verified. Larger inputs repeat them.
const PROBE_ROWS: usize = 32;

/// The trade-off between memory and speed in matrix products. No choice changes a result.
#[derive(Clone, Copy, Debug)]
pub enum WeightExpansion {
    /// Keeps an f16 copy of every matrix.
    Resident,
    /// Expands at most `scratch_bytes` of a matrix before each product of a large step.
    PerStep { scratch_bytes: usize },
}

impl WeightExpansion {
    /// Enough for the fused gate and up projections of an 8B model in one slice.
    pub const PER_STEP: Self = Self::PerStep { scratch_bytes: 256 << 20 };

    /// The largest step for which the packed route is the faster one.
    fn get_max_packed_rows(self) -> usize {
        match self {
            Self::Resident => 32,
            Self::PerStep { .. } => 128,
        }
    }

    /// The outputs in one cuBLASLt call. Both sizes are padded.
    fn count_slice_outputs(self, input_size: usize, output_size: usize) -> usize {
        match self {
            Self::Resident => output_size,
            Self::PerStep { scratch_bytes } => {
                (scratch_bytes / (2 * input_size) / PADDING * PADDING).clamp(PADDING, output_size)
            }
        }
    }
}

/// Over all loaded weight shapes, the large row counts for which a cuBLASLt algorithm reproduced the packed route.
#[derive(Clone, Copy, Debug, Default)]
pub struct GemmCoverage {
    pub verified_count: usize,
    pub total_count: usize,
}

/// `[input_size, output_size]` of the fused matrix.
fn get_padded_shape(spec: &LinearSpec) -> [usize; 2] {
    [pad_width(spec.get_input_size()), spec.list_output_sizes().into_iter().map(pad_width).sum()]
}

fn get_packed_format(part: &LinearPart) -> PackedFormat {
    PackedFormat::from_weight_type(part.source.weight_type())
}

/// The matrices that each part of `spec` stacks.
fn count_matrices(spec: &LinearSpec) -> usize {
    spec.experts.map_or(1, |shape| shape.expert_count)
}

fn count_packed_bytes(spec: &LinearSpec, parts: &[LinearPart]) -> usize {
    let count_part_bytes = |part: &LinearPart| {
        let [row_count, input_size] = part.source.shape();
        get_packed_format(part).count_bytes(pad_width(row_count / count_matrices(spec)), input_size)
    };
    count_matrices(spec) * parts.iter().map(count_part_bytes).sum::<usize>()
}

/// Whether cuBLASLt may multiply by it. Experts are always read packed, since each serves few rows.
fn is_expandable(spec: &LinearSpec) -> bool {
    spec.max_rows > 0 && spec.experts.is_none()
}

fn count_scratch_bytes(expansion: WeightExpansion, specs: &[LinearSpec]) -> usize {
    let shapes = specs.iter().filter(|spec| is_expandable(spec)).map(get_padded_shape);
    shapes
        .map(|[input_size, output_size]| {
            2 * input_size * expansion.count_slice_outputs(input_size, output_size)
        })
        .max()
        .unwrap_or(0)
}

/// `max_step_rows` is the row count of the backend's buffers.
pub fn estimate_memory(specs: &[LinearSpec], max_step_rows: usize) -> MemoryEstimate {
    let products = Vec::from_iter(
        specs.iter().filter(|spec| is_expandable(spec)).map(|spec| (spec.max_rows, get_padded_shape(spec))),
    );
    // Each distinct shape has an f16 input and an f32 output. Counting the input as f32 twice covers the residuals too.
    let count_buffer_bytes = |&(max_rows, [input_size, output_size]): &(usize, [usize; 2])| {
        4 * pad_row_count(max_rows) * (2 * input_size + output_size)
    };
    let product_bytes: usize = HashSet::<_>::from_iter(&products).into_iter().map(count_buffer_bytes).sum();
    let tables = specs.iter().filter(|spec| spec.max_rows == 0);
    let embedding_bytes: usize =
        tables.map(|spec| 4 * max_step_rows * pad_width(spec.get_input_size())).sum();
    let expert_shape = specs.iter().find_map(|spec| spec.experts);
    let expert_bytes = expert_shape.map_or(0, |shape| ExpertWorkspace::count_bytes(shape, max_step_rows));
    let scratch_bytes = count_scratch_bytes(WeightExpansion::PER_STEP, specs);
    MemoryEstimate {
        weight_bytes: specs.iter().map(|spec| count_packed_bytes(spec, &spec.parts)).sum(),
        workspace_bytes: product_bytes + embedding_bytes + expert_bytes + scratch_bytes,
        expanded_weight_bytes: products
            .iter()
            .map(|(_, [input_size, output_size])| 2 * input_size * output_size)
            .sum(),
    }
}

/// The state that the layers of one model share while they are loaded.
pub struct LinearLoader<'a> {
    backend: &'a CudaBackend,
    scratch: Option<Arc<DeviceBuffer>>,
    /// By `[max_rows, input_size, slice output count, output_size]` and the segments' formats, so that the expansion
    /// of every format is verified too.
    algorithms: HashMap<([usize; 4], Vec<PackedFormat>), Arc<GemmAlgorithms>>,
}

impl<'a> LinearLoader<'a> {
    pub fn load_all(backend: &'a CudaBackend, specs: &[LinearSpec]) -> Result<Vec<Linear>, DeviceError> {
        let scratch = match backend.expansion {
            WeightExpansion::Resident => None,
            expansion => {
                Some(Arc::new(DeviceBuffer::new(&backend.driver, count_scratch_bytes(expansion, specs))?))
            }
        };
        let mut loader = Self { backend, scratch, algorithms: HashMap::new() };
        specs.iter().map(|spec| loader.load_linear(spec)).collect()
    }

    fn load_linear(&mut self, spec: &LinearSpec) -> Result<Linear, DeviceError> {
        let [input_size, output_size] = get_padded_shape(spec);
        let mut segments: Vec<PackedSegment> = Vec::new();
        for parts in spec.parts.chunk_by(|a, b| get_packed_format(a) == get_packed_format(b)) {
            segments.push(self.upload_segment(
                spec,
                parts,
                segments.last().map_or(0, |segment| segment.outputs.end),
            )?);
        }
        let mut linear = Linear {
            segments,
            input_size,
            output_size,
            bias: self.upload_bias(spec)?,
            expanded: None,
            slices: Vec::new(),
        };
        if !is_expandable(spec) {
            return Ok(linear);
        }

        linear.expanded = Some(match &self.scratch {
            Some(scratch) => ExpandedWeights::Scratch(Arc::clone(scratch)),
            None => {
                let buffer = DeviceBuffer::new(&self.backend.driver, 2 * input_size * output_size)?;
                linear.expand_weights(&(0..output_size), &buffer)?;
                ExpandedWeights::Resident(buffer)
            }
        });
        let slice_outputs = self.backend.expansion.count_slice_outputs(input_size, output_size);
        for start in (0..output_size).step_by(slice_outputs) {
            let outputs = start..output_size.min(start + slice_outputs);
            let formats = linear.segments.iter().map(|segment| segment.format).collect();
            let key = ([spec.max_rows, input_size, outputs.len(), output_size], formats);
            if !self.algorithms.contains_key(&key) {
                self.algorithms
                    .insert(key.clone(), Arc::new(self.select_algorithms(&linear, &outputs, spec.max_rows)?));
            }
            linear.slices.push(GemmSlice { outputs, algorithms: Arc::clone(&self.algorithms[&key]) });
        }
        Ok(linear)
    }

    /// `parts` belong to `spec`, and have one packed format.
    fn upload_segment(
        &self,
        spec: &LinearSpec,
        parts: &[LinearPart],
        first_output: usize,
    ) -> Result<PackedSegment, DeviceError> {
        let (format, matrix_count) = (get_packed_format(&parts[0]), count_matrices(spec));
        let weights = DeviceBuffer::new(&self.backend.driver, count_packed_bytes(spec, parts))?;
        let (tile_bytes, mut tiles) = (format.count_bytes(TILE_ROWS, spec.get_input_size()), Vec::new());
        for matrix in 0..matrix_count {
            for LinearPart { source, .. } in parts {
                let row_count = source.shape()[0] / matrix_count;
                let locate = |row: usize| matrix * row_count + row.min(row_count);
                let starts = (0..pad_width(row_count)).step_by(TILE_ROWS);
                tiles.extend(starts.map(|start| (&**source, locate(start)..locate(start + TILE_ROWS))));
            }
        }
        let mut uploaded_bytes = 0;
        let mut words = vec![0; tiles.len().min(UPLOAD_BYTES.div_ceil(tile_bytes)) * tile_bytes / 4];
        for tiles in tiles.chunks(UPLOAD_BYTES.div_ceil(tile_bytes)) {
            (words.par_chunks_exact_mut(tile_bytes / 4).zip(tiles))
                .try_for_each(|(packed, (source, rows))| pack_tile(*source, rows.clone(), packed))?;
            weights.upload(uploaded_bytes, &words[..tiles.len() * tile_bytes / 4])?;
            uploaded_bytes += tiles.len() * tile_bytes;
        }
        let outputs = first_output..first_output + tiles.len() / matrix_count * TILE_ROWS;
        let module =
            if spec.experts.is_some() { ModuleKind::Experts(format) } else { ModuleKind::Linear(format) };
        Ok(PackedSegment { format, kernels: self.backend.load_kernels(module)?, outputs, weights })
    }

    fn upload_bias(&self, spec: &LinearSpec) -> Result<Option<DeviceBuffer>, DeviceError> {
        if spec.parts.iter().all(|part| part.bias.is_none()) {
            return Ok(None);
        }
        let (mut values, output_sizes) = (Vec::new(), spec.list_output_sizes());
        for matrix in 0..count_matrices(spec) {
            for (part, &size) in spec.parts.iter().zip(&output_sizes) {
                let end = values.len() + pad_width(size);
                values.extend(part.bias.iter().flat_map(|bias| &bias[matrix * size..][..size]));
                values.resize(end, 0.0_f32);
            }
        }
        DeviceBuffer::from_values(&self.backend.driver, &values).map(Some)
    }

    /// For each padded row count, the first algorithm whose every output on a random input equals the packed route's.
    /// A row count with no such algorithm stays on the packed route.
    fn select_algorithms(
        &self,
        linear: &Linear,
        outputs: &Range<usize>,
        max_rows: usize,
    ) -> Result<GemmAlgorithms, DeviceError> {
        let (driver, &Linear { input_size, output_size, .. }) = (&self.backend.driver, linear);
        let mut row_counts =
            Vec::from_iter((self.backend.expansion.get_max_packed_rows() + 1..=max_rows).map(pad_row_count));
        row_counts.dedup();
        let mut selected = GemmAlgorithms::new();
        let Some(&max_rows) = row_counts.last().filter(|_| self.backend.uses_cublaslt) else {
            return Ok(selected);
        };

        // Magnitudes from f16's subnormals up to 16, as in real activations.
        let probe =
            generate_floats(Seed::new(0), PROBE_ROWS * input_size, 16.0).into_iter().zip((0..23).cycle());
        let probe = probe.map(|(value, exponent)| f16::from_f32(value / (1 << exponent) as f32));
        let (probe, inputs) = (
            Vec::from_iter(probe),
            Matrix::<f16>::new(driver, max_rows.next_multiple_of(PROBE_ROWS), &[input_size])?,
        );
        for first_row in (0..max_rows).step_by(PROBE_ROWS) {
            inputs.buffer.upload(2 * first_row * input_size, &probe)?;
        }
        let (expected, actual) = (
            Matrix::<f32>::new(driver, PROBE_ROWS, &[output_size])?,
            Matrix::<f32>::new(driver, max_rows, &[output_size])?,
        );
        let (input, expected_rows) =
            (inputs.get_rows(max_rows, input_size), expected.get_rows(PROBE_ROWS, output_size));
        // SAFETY: `get_rows` has checked both shapes.
        unsafe { linear.multiply_packed(expected_rows, input, PROBE_ROWS, 1.0) }?;

        let slice_offset = 4 * outputs.start as u64;
        let output = actual.get_rows(max_rows, output_size) + slice_offset;
        let operands = GemmOperands { output, input, weights: linear.prepare_slice(outputs)?, alpha: 1.0 };
        let (kernels, has_mismatch) =
            (self.backend.load_kernels(ModuleKind::Elementwise)?, DeviceBuffer::new(driver, 4)?);
        let comparison = [
            Pointer(has_mismatch.get_address(0, 4)),
            Pointer(output),
            Pointer(expected_rows + slice_offset),
            Count(PROBE_ROWS),
            Count(outputs.len()),
            Count(output_size),
        ];
        for &row_count in &row_counts {
            let shape =
                GemmShape { row_count, input_size, output_size: outputs.len(), output_stride: output_size };
            for algorithm in driver.list_gemm_algorithms(shape)? {
                has_mismatch.upload(0, &[0_u32])?;
                // SAFETY: the buffers have `max_rows` rows, and `outputs` lies within their stride.
                unsafe {
                    // The library may reject an algorithm that it has listed. A fault of the device would recur below.
                    if algorithm.launch(operands).is_err() {
                        continue;
                    }
                    kernels.launch("compare_rows", [row_count, 1], &comparison)?;
                }
                if has_mismatch.download(0, 1)?()? == [0] {
                    selected.insert(row_count, algorithm);
                    break;
                }
            }
        }
        let mut coverage = self.backend.gemm_coverage.lock().unwrap_or_else(PoisonError::into_inner);
        coverage.verified_count += selected.len();
        coverage.total_count += row_counts.len();
        Ok(selected)
    }
}
