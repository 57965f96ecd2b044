//! The interface to one GPU and one stream on it. NVIDIA's libraries implement it, and so does the emulator in tests.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only a driver reads some of these"))]

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::DeviceError;

/// Growing a buffer waits for the GPU, so small ones start at this size.
const MIN_RESERVED_BYTES: usize = 1 << 20;

/// A device pointer. Kernels read 0 as null.
pub type Address = u64;

#[derive(Clone, Debug)]
pub struct GpuProperties {
    pub name: String,
    pub total_bytes: usize,
    pub multiprocessor_count: usize,
}

/// A kernel argument.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Pointer(Address),
    /// Passed as `unsigned`.
    Count(usize),
    Float(f32),
}

impl Argument {
    pub fn to_bits(self) -> u64 {
        match self {
            Self::Pointer(address) => address,
            Self::Count(count) => u32::try_from(count).expect("a count fits in 32 bits").into(),
            Self::Float(value) => value.to_bits().into(),
        }
    }
}

/// `output[row_count][output_stride] = alpha × input[row_count][input_size] × weights[output_size][input_size]ᵀ`,
/// with f16 operands and f32 sums and output.
#[derive(Clone, Copy, Debug)]
pub struct GemmShape {
    pub row_count: usize,
    pub input_size: usize,
    pub output_size: usize,
    pub output_stride: usize,
}

/// The operands of a [`GemmShape`], each aligned to 256 bytes.
#[derive(Clone, Copy, Debug)]
pub struct GemmOperands {
    pub output: Address,
    pub input: Address,
    pub weights: Address,
    pub alpha: f32,
}

/// Waits for a copy to the host, and returns its words.
pub type PendingDownload = Box<dyn FnOnce() -> Result<Vec<u32>, DeviceError> + Send>;

/// All work runs in the order in which it is queued.
///
/// For every `unsafe` method, the addresses must lie in live allocations of this driver, for the whole extent accessed.
pub trait Driver: Any + Send + Sync {
    fn get_properties(&self) -> &GpuProperties;

    fn get_free_bytes(&self) -> Result<usize, DeviceError>;

    /// Zero-filled, and aligned to 256 bytes.
    fn allocate(&self, byte_count: usize) -> Result<Address, DeviceError>;

    /// Waits for queued work first.
    unsafe fn free(&self, address: Address);

    /// Queues a copy of `bytes`, which are not read after the call returns.
    unsafe fn upload(&self, destination: Address, bytes: &[u8]) -> Result<(), DeviceError>;

    unsafe fn download(&self, source: Address, word_count: usize) -> Result<PendingDownload, DeviceError>;

    /// Copies from an allocation of `peer`, after the work queued on both drivers and before any later work on either.
    unsafe fn copy_from_peer(
        &self,
        destination: Address,
        peer: &dyn Driver,
        source: Address,
        byte_count: usize,
    ) -> Result<(), DeviceError>;

    /// Compiles CUDA C++ `source`, which defines the `extern "C"` kernels `kernel_names`.
    fn load_module(
        &self,
        source: &str,
        kernel_names: &'static [&'static str],
    ) -> Result<Box<dyn Module>, DeviceError>;

    /// Records, without running them, the kernels and matrix products that `record` queues.
    fn capture_graph(
        &self,
        record: &mut dyn FnMut() -> Result<(), DeviceError>,
    ) -> Result<Box<dyn CapturedGraph>, DeviceError>;

    /// The library's algorithms for `shape`, fastest first. Their reduction orders are unspecified.
    fn list_gemm_algorithms(&self, shape: GemmShape) -> Result<Vec<Box<dyn GemmAlgorithm>>, DeviceError>;
}

pub trait Module: Send + Sync {
    /// # Safety
    /// `arguments` must match the kernel's signature, and cover all that it accesses with this grid.
    unsafe fn launch(
        &self,
        kernel_index: usize,
        grid: [usize; 2],
        thread_count: usize,
        arguments: &[Argument],
    ) -> Result<(), DeviceError>;
}

pub trait CapturedGraph: Send {
    /// # Safety
    /// The allocations that the recorded work accesses must still be live.
    unsafe fn launch(&self) -> Result<(), DeviceError>;
}

pub trait GemmAlgorithm: Send + Sync {
    /// # Safety
    /// The operands must cover the algorithm's shape.
    unsafe fn launch(&self, operands: GemmOperands) -> Result<(), DeviceError>;
}

/// An allocation, which is freed on drop.
pub struct DeviceBuffer {
    driver: Arc<dyn Driver>,
    address: Address,
    byte_count: usize,
}

impl DeviceBuffer {
    pub fn new(driver: &Arc<dyn Driver>, byte_count: usize) -> Result<Self, DeviceError> {
        Ok(Self { driver: Arc::clone(driver), address: driver.allocate(byte_count.max(1))?, byte_count })
    }

    pub fn from_values<T: Pod>(driver: &Arc<dyn Driver>, values: &[T]) -> Result<Self, DeviceError> {
        let buffer = Self::new(driver, size_of_val(values))?;
        buffer.upload(0, values)?;
        Ok(buffer)
    }

    /// Returns the buffer in `slot`, which it first replaces unless it has at least `byte_count` bytes.
    pub fn reserve<'a>(
        slot: &'a mut Option<Self>,
        driver: &Arc<dyn Driver>,
        byte_count: usize,
    ) -> Result<&'a Self, DeviceError> {
        let buffer = match slot.take().filter(|buffer| buffer.byte_count >= byte_count) {
            Some(buffer) => buffer,
            None => Self::new(driver, byte_count.next_power_of_two().max(MIN_RESERVED_BYTES))?,
        };
        Ok(slot.insert(buffer))
    }

    /// The address of `byte_count` bytes from `byte_offset`. It panics unless they are in bounds.
    pub fn get_address(&self, byte_offset: usize, byte_count: usize) -> Address {
        assert!(
            byte_offset + byte_count <= self.byte_count,
            "{byte_offset} + {byte_count} > {}",
            self.byte_count
        );
        self.address + byte_offset as Address
    }

    pub fn upload<T: Pod>(&self, byte_offset: usize, values: &[T]) -> Result<(), DeviceError> {
        let bytes = bytemuck::cast_slice(values);
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: `get_address` checks the extent.
        unsafe { self.driver.upload(self.get_address(byte_offset, bytes.len()), bytes) }
    }

    pub fn download(&self, byte_offset: usize, word_count: usize) -> Result<PendingDownload, DeviceError> {
        // SAFETY: `get_address` checks the extent.
        unsafe { self.driver.download(self.get_address(byte_offset, 4 * word_count), word_count) }
    }

    pub fn copy_from_peer(&self, source: &Self, byte_count: usize) -> Result<(), DeviceError> {
        let [destination, address] = [self, source].map(|buffer| buffer.get_address(0, byte_count));
        // SAFETY: `get_address` checks both extents.
        unsafe { self.driver.copy_from_peer(destination, &*source.driver, address, byte_count) }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: this buffer owns the allocation.
        unsafe { self.driver.free(self.address) }
    }
}
