//! The KV cache and the rotary embedding, and the launches of attention.cu.

use std::sync::Arc;

use super::CudaBackend;
use super::driver::Argument::{Count, Float, Pointer};
use super::driver::{Address, DeviceBuffer};
use super::modules::{Kernels, ModuleKind};
use super::packing::pad_width;
use super::step::Step;
use super::tensor::{InputScale, LinearInput, LinearOutput, Vector, get_optional_values};
use crate::backend::{
    AttentionParams, AttentionWindow, DeviceError, KvShape, PAGE_TOKENS, QkTransform, QueryScaling,
    RopeConfig, RopePairs,
};

/// The output dimensions that fit in the registers of one block.
const MAX_SLICE_SIZE: usize = 256;
/// The query vectors of one attention block.
const TILE_VECTORS: usize = 16;
/// Per KV head, the blocks that share the slots to copy.
const COPY_BLOCK_COUNT: usize = 64;
/// Exceeds every position, so a longer window or period is equivalent, and two of it fit in a kernel's `unsigned`.
const MAX_LENGTH: usize = i32::MAX as usize;

/// The blocks that share the output of one tile of queries.
pub fn count_value_slices(head_size: usize) -> usize {
    head_size.div_ceil(MAX_SLICE_SIZE)
}

pub struct RopeTables {
    config: RopeConfig,
    /// `[short, long][pair]`, in f64.
    frequencies: DeviceBuffer,
    /// `[row][pair][cosine, sine]` for the current step.
    rotations: DeviceBuffer,
}

impl RopeTables {
    pub(super) fn new(backend: &CudaBackend, config: &RopeConfig) -> Result<Self, DeviceError> {
        // Both sets are always present, so that no row makes the kernel read out of bounds.
        let mut frequencies = [&config.frequencies[..], &config.long_frequencies].concat();
        frequencies.resize(2 * config.frequencies.len(), 0.0);
        Ok(Self {
            config: config.clone(),
            frequencies: DeviceBuffer::from_values(&backend.driver, &frequencies)?,
            rotations: DeviceBuffer::new(
                &backend.driver,
                8 * backend.limits.max_rows * config.frequencies.len(),
            )?,
        })
    }

    pub(super) fn compute_rotations(&mut self, step: &Step) -> Result<(), DeviceError> {
        let pair_count = self.config.frequencies.len();
        let arguments = [
            Pointer(self.get_rotations(step)),
            Pointer(self.frequencies.get_address(0, 16 * pair_count)),
            Pointer(step.metadata),
            Count(pair_count),
            Float(self.config.magnitude as f32),
        ];
        // SAFETY: the extents are checked above.
        unsafe { step.elementwise.launch("compute_rotations", [step.shape.row_count, 1], &arguments) }
    }

    fn get_rotations(&self, step: &Step) -> Address {
        self.rotations.get_address(0, 8 * step.shape.row_count * self.config.frequencies.len())
    }
}

pub struct KvCache {
    /// `[layer][page]`; attention.cu describes a page.
    buffer: DeviceBuffer,
    shape: KvShape,
    page_count: usize,
    kernels: Arc<Kernels>,
}

impl KvCache {
    pub(super) fn new(backend: &CudaBackend, shape: KvShape, page_count: usize) -> Result<Self, DeviceError> {
        let KvShape { layer_count, head_size, .. } = shape;
        let buffer = DeviceBuffer::new(&backend.driver, layer_count * count_layer_bytes(shape, page_count))?;
        Ok(Self {
            buffer,
            shape,
            page_count,
            kernels: backend.load_kernels(ModuleKind::Attention { head_size })?,
        })
    }

    pub(super) fn store_keys_values(
        &mut self,
        step: &Step,
        AttentionParams { layer, head_count, .. }: AttentionParams,
        transform: QkTransform<CudaBackend>,
        qkv: &mut LinearOutput,
    ) -> Result<(), DeviceError> {
        let QkTransform { query_norm, key_norm, value_norm, epsilon, rope, query_scaling } = transform;
        let (head_size, layer) = (self.shape.head_size, self.get_layer(step, layer));
        let layout = QkvLayout::new(self.shape, head_count, qkv);
        let kv_head_count = if layout.has_keys { self.shape.kv_head_count } else { 0 };
        let pair_count = rope.map_or(0, |rope| rope.config.frequencies.len());
        let scaling = query_scaling.unwrap_or(QueryScaling { slope: 0.0, period: 1, offset: 0 });
        assert!(2 * pair_count <= head_size && (!layout.has_keys || step.row_indices == 0));
        let arguments = [
            Pointer(layer),
            Pointer(qkv.get_rows(step.row_count, layout.stride)),
            Pointer(step.metadata),
            Pointer(step.row_indices),
            Pointer(rope.map_or(0, |rope| rope.get_rotations(step))),
            Pointer(get_optional_values(query_norm, head_size)),
            Pointer(get_optional_values(key_norm, head_size)),
            Pointer(get_optional_values(value_norm, head_size)),
            Count(layout.stride),
            Count(layout.query_width),
            Count(layout.query_width + layout.kv_width),
            Count(head_count),
            Count(kv_head_count),
            Count(pair_count),
            Count(usize::from(rope.is_some_and(|rope| rope.config.pairs == RopePairs::Interleaved))),
            Count(scaling.period.min(MAX_LENGTH)),
            Count(scaling.offset),
            Float(scaling.slope),
            Float(epsilon),
        ];
        let grid = [step.row_count, (head_count + 2 * kv_head_count).div_ceil(self.kernels.count_warps())];
        // SAFETY: the extents are checked above, and the slots and row indices by `encode_batch`.
        unsafe { self.kernels.launch("store_keys_values", grid, &arguments) }?;
        if !(layout.has_keys && step.shape.has_copies) {
            return Ok(());
        }
        let copies = step.get_metadata_address(step.shape.get_copies_offset());
        let arguments = [Pointer(layer), Pointer(copies), Count(kv_head_count)];
        // SAFETY: `encode_batch` has checked the slots.
        unsafe { self.kernels.launch("copy_slots", [COPY_BLOCK_COUNT, kv_head_count], &arguments) }
    }

    pub(super) fn compute_attention(
        &self,
        step: &Step,
        AttentionParams { layer, head_count, window, scale }: AttentionParams,
        sinks: Option<&Vector>,
        qkv: &LinearOutput,
        output: &mut LinearInput,
    ) -> Result<(), DeviceError> {
        let KvShape { kv_head_count, head_size, .. } = self.shape;
        let (layout, group_size) = (QkvLayout::new(self.shape, head_count, qkv), head_count / kv_head_count);
        let (query_row_count, query_indices) =
            if layout.has_keys { (step.shape.row_count, step.row_indices) } else { (step.row_count, 0) };
        let queries = qkv.get_rows(query_row_count, layout.stride);
        let gate_offset = layout.query_width + 2 * layout.kv_width;
        let window_size = match window {
            AttentionWindow::Full => MAX_LENGTH,
            AttentionWindow::Sliding(length) | AttentionWindow::Chunked(length) => length.min(MAX_LENGTH),
        };
        // An average of f16 values is within f16's range.
        output.scale = InputScale::Uniform(1.0);
        let arguments = [
            Pointer(output.values.get_rows(step.row_count, layout.query_width)),
            Pointer(queries),
            Pointer(if layout.has_gate { queries + 4 * gate_offset as Address } else { 0 }),
            Pointer(get_optional_values(sinks, head_count)),
            Pointer(self.get_layer(step, layer)),
            Pointer(step.metadata),
            Pointer(step.row_indices),
            Pointer(query_indices),
            Count(step.row_count),
            Count(group_size),
            Count(layout.stride),
            Count(layout.query_width),
            Count(window_size),
            Count(usize::from(matches!(window, AttentionWindow::Chunked(_)))),
            Float(scale * std::f32::consts::LOG2_E),
        ];
        let tile_count = (step.row_count * group_size).div_ceil(TILE_VECTORS);
        let grid = [tile_count * count_value_slices(head_size), kv_head_count];
        // SAFETY: the extents are checked above, and the page tables and row indices by `encode_batch`.
        unsafe { self.kernels.launch("compute_attention", grid, &arguments) }
    }

    fn get_layer(&self, step: &Step, layer: usize) -> Address {
        assert!(step.capacity.page_count <= self.page_count);
        let layer_bytes = count_layer_bytes(self.shape, self.page_count);
        self.buffer.get_address(layer * layer_bytes, layer_bytes)
    }
}

fn count_layer_bytes(shape: KvShape, page_count: usize) -> usize {
    page_count * shape.kv_head_count * 2 * PAGE_TOKENS * shape.head_size * size_of::<half::f16>()
}

/// A row of projections: the queries, then optionally the keys and the values, then optionally the output gate.
struct QkvLayout {
    /// Padded, as are the other sizes. The gate has this width too.
    query_width: usize,
    kv_width: usize,
    stride: usize,
    has_keys: bool,
    has_gate: bool,
}

impl QkvLayout {
    fn new(shape: KvShape, head_count: usize, qkv: &LinearOutput) -> Self {
        let [query_width, kv_width] =
            [head_count, shape.kv_head_count].map(|count| pad_width(count * shape.head_size));
        let part_count = qkv.values.part_widths.len();
        assert!(matches!(part_count, 1 | 3 | 4), "`qkv` has {part_count} parts");
        let stride = [query_width, kv_width, kv_width, query_width][..part_count].iter().sum();
        Self { query_width, kv_width, stride, has_keys: part_count > 1, has_gate: part_count == 4 }
    }
}
