//! Runs one step: uploads its metadata, and launches its kernels or replays them from a graph.

use std::collections::HashMap;
use std::sync::Arc;

use super::CudaBackend;
use super::driver::{Address, CapturedGraph, DeviceBuffer};
use super::metadata::{StepShape, encode_batch};
use super::modules::{Kernels, ModuleKind};
use crate::backend::{Batch, CacheCapacity, DeviceError};

/// Steps with up to this many rows are replayed from graphs. In larger steps the kernels run long enough to hide
/// the launch overhead.
const MAX_GRAPH_ROWS: usize = 256;
/// Bounds the device memory of a decoder's graphs. A sweep or a chat uses a few dozen shapes at a time.
const MAX_GRAPH_COUNT: usize = 96;

pub struct StepState {
    capacity: CacheCapacity,
    words: Vec<u32>,
    metadata: Option<DeviceBuffer>,
    /// Each graph with the metadata address in its kernel arguments; it is stale once that buffer has grown.
    graphs: HashMap<StepShape, (Address, Box<dyn CapturedGraph>)>,
}

pub struct Step {
    pub(super) shape: StepShape,
    /// The batch's page ids and state slots are within it.
    pub(super) capacity: CacheCapacity,
    pub(super) metadata: Address,
    /// The padded count of the rows that operations currently cover.
    pub(super) row_count: usize,
    /// The address of the current rows' indices in the batch, or null while all rows are current.
    pub(super) row_indices: Address,
    pub(super) elementwise: Arc<Kernels>,
}

impl Step {
    pub(super) fn get_metadata_address(&self, word_offset: usize) -> Address {
        self.metadata + 4 * word_offset as Address
    }
}

impl StepState {
    pub(super) fn new(capacity: CacheCapacity) -> Self {
        Self { capacity, words: Vec::new(), metadata: None, graphs: HashMap::new() }
    }

    pub(super) fn run_step(
        &mut self,
        backend: &CudaBackend,
        batch: &Batch,
        mut forward: impl FnMut(&mut Step) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let (shape, capacity, max_rows) =
            (StepShape::from_batch(batch), self.capacity, backend.limits.max_rows);
        if shape.row_count > max_rows {
            return Err(DeviceError::StepTooLarge { row_count: batch.rows.len(), max_rows });
        }
        encode_batch(batch, capacity, &mut self.words);
        let buffer = DeviceBuffer::reserve(&mut self.metadata, &backend.driver, 4 * self.words.len())?;
        buffer.upload(0, &self.words)?;
        let metadata = buffer.get_address(0, 4 * self.words.len());
        let elementwise = backend.load_kernels(ModuleKind::Elementwise)?;
        let mut step =
            Step { shape, capacity, metadata, row_count: shape.row_count, row_indices: 0, elementwise };
        if shape.row_count > MAX_GRAPH_ROWS {
            return forward(&mut step);
        }
        if self.graphs.get(&shape).is_none_or(|&(address, _)| address != metadata) {
            if self.graphs.len() == MAX_GRAPH_COUNT {
                self.graphs.clear();
            }
            self.graphs.insert(shape, (metadata, backend.driver.capture_graph(&mut || forward(&mut step))?));
        }
        // SAFETY: by the trait's contract, `forward` always uses the same buffers, which it borrows during this call.
        unsafe { self.graphs[&shape].1.launch() }
    }
}
