//! The [`Driver`] on NVIDIA's libraries. cudarc loads each library on first use, so the program starts without them.

mod cublaslt;
mod discovery;
mod module;
mod stream;

use std::any::Any;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;

use self::cublaslt::Cublaslt;
pub use self::discovery::validate_gpu;
#[cfg(test)]
pub use self::module::compile_cubin;
use self::stream::Stream;
use super::driver::{
    Address, CapturedGraph, Driver, GemmAlgorithm, GemmShape, GpuProperties, Module, PendingDownload,
};
use crate::backend::DeviceError;

/// Calls a function of the driver API, and converts its status into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::nvidia::check_status(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

fn check_status(function: &str, status: sys::CUresult) -> Result<(), DeviceError> {
    match status {
        sys::CUresult::CUDA_SUCCESS => Ok(()),
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError::OutOfMemory),
        status => Err(DeviceError::Failed(format!("{function} returned {status:?}"))),
    }
}

/// A handle of one of NVIDIA's libraries, which may be used from any thread.
struct Handle<T>(*mut T);

// SAFETY: the libraries are thread-safe, and every use first makes the handle's context current.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    fn null() -> Self {
        Self(std::ptr::null_mut())
    }
}

struct NvidiaDriver {
    properties: GpuProperties,
    /// 90 for sm_90.
    architecture: i32,
    stream: Arc<Stream>,
    cublaslt: OnceLock<Arc<Cublaslt>>,
}

pub fn open_gpu(ordinal: usize) -> Result<Arc<dyn Driver>, DeviceError> {
    let discovery::GpuDescription { device, properties, architecture } = discovery::describe_gpu(ordinal)?;
    Ok(Arc::new(NvidiaDriver {
        properties,
        architecture,
        stream: Arc::new(Stream::new(device)?),
        cublaslt: OnceLock::new(),
    }))
}

impl Driver for NvidiaDriver {
    fn get_properties(&self) -> &GpuProperties {
        &self.properties
    }

    fn get_free_bytes(&self) -> Result<usize, DeviceError> {
        let (mut free_bytes, mut total_bytes) = (0, 0);
        self.stream.bind_context()?;
        // SAFETY: both pointers are valid for writes.
        unsafe { call!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes)) }?;
        Ok(free_bytes)
    }

    fn allocate(&self, byte_count: usize) -> Result<Address, DeviceError> {
        self.stream.allocate(byte_count)
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: guaranteed by the caller.
        unsafe { self.stream.free(address) }
    }

    unsafe fn upload(&self, destination: Address, bytes: &[u8]) -> Result<(), DeviceError> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.stream.upload(destination, bytes) }
    }

    unsafe fn download(&self, source: Address, word_count: usize) -> Result<PendingDownload, DeviceError> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.stream.download(source, word_count) }
    }

    unsafe fn copy_from_peer(
        &self,
        destination: Address,
        peer: &dyn Driver,
        source: Address,
        byte_count: usize,
    ) -> Result<(), DeviceError> {
        let peer: &Self = (peer as &dyn Any).downcast_ref().expect("both drivers are NVIDIA's");
        // SAFETY: guaranteed by the caller.
        unsafe { self.stream.copy_from_peer(destination, &peer.stream, source, byte_count) }
    }

    fn load_module(
        &self,
        source: &str,
        kernel_names: &'static [&'static str],
    ) -> Result<Box<dyn Module>, DeviceError> {
        module::load_module(&self.stream, &module::compile_cubin(source, self.architecture)?, kernel_names)
    }

    fn capture_graph(
        &self,
        record: &mut dyn FnMut() -> Result<(), DeviceError>,
    ) -> Result<Box<dyn CapturedGraph>, DeviceError> {
        let (stream, mut graph) = (self.stream.bind_context()?, Handle::null());
        let mut executable = ExecutableGraph { handle: Handle::null(), stream: Arc::clone(&self.stream) };
        // SAFETY: the capture ends even if recording fails. Thread-local mode leaves other threads' calls unrestricted,
        // and an executable graph does not refer to the graph that it was instantiated from.
        unsafe {
            call!(cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            ))?;
            let result = record().and(call!(cuStreamEndCapture(stream, &mut graph.0)));
            let result = result
                .and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable.handle.0, graph.0, 0)));
            if !graph.0.is_null() {
                sys::cuGraphDestroy(graph.0);
            }
            result?;
        }
        Ok(Box::new(executable))
    }

    fn list_gemm_algorithms(&self, shape: GemmShape) -> Result<Vec<Box<dyn GemmAlgorithm>>, DeviceError> {
        if self.cublaslt.get().is_none() {
            let _ = self.cublaslt.set(Arc::new(Cublaslt::new(&self.stream)?));
        }
        self.cublaslt.get().expect("it was just set").list_algorithms(shape)
    }
}

struct ExecutableGraph {
    handle: Handle<sys::CUgraphExec_st>,
    stream: Arc<Stream>,
}

impl CapturedGraph for ExecutableGraph {
    unsafe fn launch(&self) -> Result<(), DeviceError> {
        // SAFETY: guaranteed by the caller.
        unsafe { call!(cuGraphLaunch(self.handle.0, self.stream.bind_context()?)) }
    }
}

impl Drop for ExecutableGraph {
    fn drop(&mut self) {
        if !self.handle.0.is_null() && self.stream.bind_context().is_ok() {
            // SAFETY: the driver defers the destruction of a graph that is still running.
            unsafe { sys::cuGraphExecDestroy(self.handle.0) };
        }
    }
}
