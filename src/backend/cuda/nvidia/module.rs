//! Compiles kernels with NVRTC, and loads and launches them.

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys;
use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::sys::{nvrtcGetCUBIN, nvrtcGetCUBINSize, nvrtcProgram, nvrtcResult};

use super::stream::Stream;
use super::{Handle, call};
use crate::backend::DeviceError;
use crate::backend::cuda::driver::{Argument, Module};

/// Machine code for one architecture, such as 90 for sm_90. Each distinct source is compiled once per process.
pub fn compile_cubin(source: &str, architecture: i32) -> Result<Arc<[u8]>, DeviceError> {
    /// By architecture and source.
    type Cubins = BTreeMap<(i32, String), Arc<[u8]>>;
    static CUBINS: Mutex<Cubins> = Mutex::new(BTreeMap::new());
    let (key, lock) =
        ((architecture, source.to_owned()), || CUBINS.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(cubin) = lock().get(&key) {
        return Ok(Arc::clone(cubin));
    }
    let text =
        CString::new([include_str!("../kernels/ptx.cuh"), source].concat()).expect("the source has no NUL");
    let program = nvrtc::create_program(&text, None)
        .map_err(|error| DeviceError::Failed(format!("NVRTC returned {:?}", error.0)))?;
    // SAFETY: the program is live until it is destroyed, and is not used afterwards.
    let result = unsafe {
        let result = compile_program(program, architecture).map_err(|NvrtcError(status)| match status {
            nvrtcResult::NVRTC_ERROR_INVALID_OPTION => DeviceError::OldCompiler { architecture },
            status => {
                let log = nvrtc::get_program_log(program).unwrap_or_default();
                let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
                DeviceError::Failed(format!("NVRTC returned {status:?}: {}", log.trim_end_matches('\0')))
            }
        });
        let _ = nvrtc::destroy_program(program);
        result
    };
    result.map(|cubin| Arc::clone(lock().entry(key).or_insert(cubin.into())))
}

/// # Safety
/// `program` must be live.
unsafe fn compile_program(program: nvrtcProgram, architecture: i32) -> Result<Vec<u8>, NvrtcError> {
    // Without automatic contraction, only explicit `fmaf` calls fuse, so every instance of an expression rounds alike.
    let options = [&format!("--gpu-architecture=sm_{architecture}"), "--std=c++17", "--fmad=false"];
    let mut byte_count = 0;
    // SAFETY: the buffer has the size that NVRTC reports.
    unsafe {
        nvrtc::compile_program(program, &options)?;
        nvrtcGetCUBINSize(program, &mut byte_count).result()?;
        let mut cubin = vec![0_u8; byte_count];
        nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
        Ok(cubin)
    }
}

struct LoadedModule {
    handle: Handle<sys::CUmod_st>,
    functions: Vec<Handle<sys::CUfunc_st>>,
    stream: Arc<Stream>,
}

pub fn load_module(
    stream: &Arc<Stream>,
    cubin: &[u8],
    kernel_names: &[&str],
) -> Result<Box<dyn Module>, DeviceError> {
    let mut handle = Handle::null();
    stream.bind_context()?;
    // SAFETY: `cubin` is a complete image.
    unsafe { call!(cuModuleLoadData(&mut handle.0, cubin.as_ptr().cast())) }?;
    let mut module = LoadedModule { handle, functions: Vec::new(), stream: Arc::clone(stream) };
    for &name in kernel_names {
        let (name, mut function) = (CString::new(name).expect("a kernel name has no NUL"), Handle::null());
        // SAFETY: the module is loaded, and the pointer is valid for writes.
        unsafe { call!(cuModuleGetFunction(&mut function.0, module.handle.0, name.as_ptr())) }?;
        module.functions.push(function);
    }
    Ok(Box::new(module))
}

impl Module for LoadedModule {
    unsafe fn launch(
        &self,
        kernel_index: usize,
        grid: [usize; 2],
        thread_count: usize,
        arguments: &[Argument],
    ) -> Result<(), DeviceError> {
        // The host is little-endian, so a 32-bit parameter is the start of its 64-bit value.
        let mut values = Vec::from_iter(arguments.iter().map(|argument| argument.to_bits()));
        let mut pointers =
            Vec::from_iter(values.iter_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>()));
        let (function, [x, y], thread_count) =
            (self.functions[kernel_index].0, grid.map(|count| count as u32), thread_count as u32);
        let stream = self.stream.bind_context()?;
        // SAFETY: the caller guarantees the arguments, which the driver copies before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function,
                x,
                y,
                1,
                thread_count,
                1,
                1,
                0,
                stream,
                pointers.as_mut_ptr(),
                std::ptr::null_mut()
            ))
        }
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: none of its kernels is running.
        unsafe { sys::cuModuleUnload(self.handle.0) };
    }
}
