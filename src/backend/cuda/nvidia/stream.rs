//! A stream in a GPU's primary context: allocations, and copies through page-locked host memory.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;

use super::{Handle, call};
use crate::backend::DeviceError;
use crate::backend::cuda::driver::{Address, PendingDownload};

const MIN_STAGING_BYTES: usize = 1 << 20;

/// Must be created, used and dropped while its context is current.
struct Event(Handle<sys::CUevent_st>);

impl Event {
    fn new() -> Result<Self, DeviceError> {
        let mut handle = Handle::null();
        // SAFETY: the pointer is valid for writes.
        unsafe { call!(cuEventCreate(&mut handle.0, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self(handle))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver defers the destruction of an event that has not completed.
        unsafe { sys::cuEventDestroy_v2(self.0.0) };
    }
}

/// Page-locked memory. A copy from pageable memory would make the host wait for the running step.
struct StagingBuffer {
    memory: Handle<c_void>,
    byte_count: usize,
    /// Completes with the last copy that uses `memory`.
    copied: Event,
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory is freed only after its last copy.
        unsafe {
            sys::cuEventSynchronize(self.copied.0.0);
            sys::cuMemFreeHost(self.memory.0);
        }
    }
}

pub struct Stream {
    context: Handle<sys::CUctx_st>,
    handle: Handle<sys::CUstream_st>,
    /// The buffers that no download is waiting for.
    staging_buffers: Mutex<Vec<StagingBuffer>>,
}

impl Stream {
    /// The primary context is never released: creating it again would take a third of a second each time.
    pub fn new(device: sys::CUdevice) -> Result<Self, DeviceError> {
        let (mut context, mut handle) = (Handle::null(), Handle::null());
        // SAFETY: the driver is initialized, and the pointers are valid for writes.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context.0, device))?;
            call!(cuCtxSetCurrent(context.0))?;
            call!(cuStreamCreate(&mut handle.0, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        }
        Ok(Self { context, handle, staging_buffers: Mutex::default() })
    }

    /// Makes the context current on the calling thread, and returns the stream's handle.
    pub fn bind_context(&self) -> Result<sys::CUstream, DeviceError> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.context.0)) }.map(|()| self.handle.0)
    }

    pub fn synchronize(&self) -> Result<(), DeviceError> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.bind_context()?)) }
    }

    pub fn allocate(&self, byte_count: usize) -> Result<Address, DeviceError> {
        let (stream, mut address) = (self.bind_context()?, 0);
        // SAFETY: the memset covers exactly the new allocation.
        unsafe {
            call!(cuMemAlloc_v2(&mut address, byte_count))?;
            call!(cuMemsetD8Async(address, 0, byte_count, stream)).inspect_err(|_| self.free(address))?;
        }
        Ok(address)
    }

    /// # Safety
    /// `address` must come from [`Self::allocate`], and must not be used afterwards.
    pub unsafe fn free(&self, address: Address) {
        // A failure is sticky, so the next step reports it.
        let _ = self.synchronize();
        // SAFETY: guaranteed by the caller.
        unsafe { sys::cuMemFree_v2(address) };
    }

    /// # Safety
    /// `destination` must be valid for `bytes.len()` bytes.
    pub unsafe fn upload(&self, destination: Address, bytes: &[u8]) -> Result<(), DeviceError> {
        let (stream, buffer) = (self.bind_context()?, self.take_staging_buffer(bytes.len())?);
        // SAFETY: the buffer is large enough, and no copy is using it.
        unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.memory.0.cast(), bytes.len());
            call!(cuMemcpyHtoDAsync_v2(destination, buffer.memory.0, bytes.len(), stream))?;
            call!(cuEventRecord(buffer.copied.0.0, stream))?;
        }
        self.lock_staging_buffers().push(buffer);
        Ok(())
    }

    /// # Safety
    /// `source` must be valid for `word_count` words.
    pub unsafe fn download(
        self: &Arc<Self>,
        source: Address,
        word_count: usize,
    ) -> Result<PendingDownload, DeviceError> {
        let (stream, buffer) = (self.bind_context()?, self.take_staging_buffer(4 * word_count)?);
        // SAFETY: the buffer is large enough, and no copy is using it.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(buffer.memory.0, source, 4 * word_count, stream))?;
            call!(cuEventRecord(buffer.copied.0.0, stream))?;
        }
        let owner = Arc::clone(self);
        Ok(Box::new(move || {
            owner.bind_context()?;
            // SAFETY: once the event has completed, the copy has initialized the words.
            let words = unsafe {
                call!(cuEventSynchronize(buffer.copied.0.0))?;
                std::slice::from_raw_parts(buffer.memory.0.cast::<u32>(), word_count).to_vec()
            };
            owner.lock_staging_buffers().push(buffer);
            Ok(words)
        }))
    }

    /// # Safety
    /// `destination` must be valid in this stream's context, and `source` in that of `peer`, for `byte_count` bytes.
    pub unsafe fn copy_from_peer(
        &self,
        destination: Address,
        peer: &Self,
        source: Address,
        byte_count: usize,
    ) -> Result<(), DeviceError> {
        self.wait_for_stream(peer)?;
        // SAFETY: guaranteed by the caller. Without peer access the driver copies through the host.
        unsafe {
            call!(cuMemcpyPeerAsync(
                destination,
                self.context.0,
                source,
                peer.context.0,
                byte_count,
                self.bind_context()?
            ))
        }?;
        peer.wait_for_stream(self)
    }

    /// Makes later work on this stream wait for the work that is queued on `other`.
    fn wait_for_stream(&self, other: &Self) -> Result<(), DeviceError> {
        let (other_stream, event) = (other.bind_context()?, Event::new()?);
        // SAFETY: the event is recorded in its own context; a stream of any context may wait for it.
        unsafe {
            call!(cuEventRecord(event.0.0, other_stream))?;
            call!(cuStreamWaitEvent(self.bind_context()?, event.0.0, 0))?;
        }
        other.bind_context().map(drop)
    }

    /// An idle buffer of at least `byte_count` bytes. The context must be current.
    fn take_staging_buffer(&self, byte_count: usize) -> Result<StagingBuffer, DeviceError> {
        let mut buffers = self.lock_staging_buffers();
        // SAFETY: the event is live.
        let is_idle = |buffer: &StagingBuffer| unsafe { sys::cuEventQuery(buffer.copied.0.0) } == sys::CUresult::CUDA_SUCCESS;
        if let Some(index) =
            buffers.iter().position(|buffer| buffer.byte_count >= byte_count && is_idle(buffer))
        {
            return Ok(buffers.remove(index));
        }
        let (copied, mut memory) = (Event::new()?, Handle::null());
        let byte_count = byte_count.next_power_of_two().max(MIN_STAGING_BYTES);
        // SAFETY: the pointer is valid for writes.
        unsafe { call!(cuMemHostAlloc(&mut memory.0, byte_count, 0)) }?;
        Ok(StagingBuffer { memory, byte_count, copied })
    }

    fn lock_staging_buffers(&self) -> MutexGuard<'_, Vec<StagingBuffer>> {
        self.staging_buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: nothing else refers to the stream.
        unsafe { sys::cuStreamDestroy_v2(self.handle.0) };
    }
}
