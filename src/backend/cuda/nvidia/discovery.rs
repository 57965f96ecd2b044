//! Finds the driver, the libraries and the GPUs. cudarc panics on a missing library, so each is looked for first.

use std::ffi::CStr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::{cublaslt, nvrtc};

use super::call;
use crate::backend::DeviceError;
use crate::backend::cuda::driver::GpuProperties;

/// The kernels use cp.async and the m16n8k16 tensor-core instruction.
const MIN_ARCHITECTURE: i32 = 80;
const MIN_CUDA_MAJOR_VERSION: i32 = 12;

pub struct GpuDescription {
    pub device: sys::CUdevice,
    pub properties: GpuProperties,
    /// 90 for sm_90.
    pub architecture: i32,
}

fn count_gpus() -> Result<usize, DeviceError> {
    // SAFETY: loading the driver runs only its own initializers, and the pointer is valid for writes.
    unsafe {
        static HAS_DRIVER: OnceLock<bool> = OnceLock::new();
        if !*HAS_DRIVER.get_or_init(|| sys::is_culib_present()) {
            return Err(DeviceError::NoDriver("cannot load libcuda".into()));
        }
        match sys::cuInit(0) {
            CUresult::CUDA_SUCCESS => (),
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            status => return Err(DeviceError::NoDriver(format!("{status:?}"))),
        }
        validate_driver_version(MIN_CUDA_MAJOR_VERSION)?;
        let mut count = 0;
        call!(cuDeviceGetCount(&mut count))?;
        Ok(count as usize)
    }
}

/// Returns an error unless the backend can run on this GPU.
pub fn validate_gpu(ordinal: usize) -> Result<(), DeviceError> {
    describe_gpu(ordinal).map(drop)
}

pub fn describe_gpu(ordinal: usize) -> Result<GpuDescription, DeviceError> {
    let count = count_gpus()?;
    if ordinal >= count {
        return Err(DeviceError::NoSuchDevice { ordinal, count });
    }
    let (mut device, mut name, mut total_bytes) = (0, [0_u8; 256], 0);
    // SAFETY: the driver is initialized, the pointers are valid for writes, and the name's last byte stays 0.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
    }
    let get_attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is valid for writes.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value)
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let architecture = 10 * get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    if architecture < MIN_ARCHITECTURE {
        return Err(DeviceError::OldGpu { name, architecture });
    }
    validate_libraries()?;
    let multiprocessor_count = get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
    Ok(GpuDescription {
        device,
        properties: GpuProperties { name, total_bytes, multiprocessor_count },
        architecture,
    })
}

fn validate_libraries() -> Result<(), DeviceError> {
    static MISSING_LIBRARY: OnceLock<Option<&str>> = OnceLock::new();
    // SAFETY: loading a library runs only its own initializers.
    let missing = MISSING_LIBRARY.get_or_init(|| unsafe {
        (!nvrtc::sys::is_culib_present())
            .then_some("libnvrtc")
            .or_else(|| (!cublaslt::sys::is_culib_present()).then_some("libcublasLt"))
    });
    missing.map_or(Ok(()), |name| Err(DeviceError::MissingLibrary(name)))?;

    let (mut nvrtc_major, mut nvrtc_minor) = (0, 0);
    // SAFETY: the libraries are present, and the pointers are valid for writes.
    let cublaslt_major = unsafe {
        nvrtc::sys::nvrtcVersion(&mut nvrtc_major, &mut nvrtc_minor);
        (cublaslt::sys::cublasLtGetVersion() / 10_000) as i32
    };
    for (name, major) in [("libnvrtc", nvrtc_major), ("libcublasLt", cublaslt_major)] {
        if major < MIN_CUDA_MAJOR_VERSION {
            return Err(DeviceError::MissingLibrary(name));
        }
        // A driver loads the machine code of any toolkit up to its own major version.
        validate_driver_version(major)?;
    }
    Ok(())
}

fn validate_driver_version(required_major: i32) -> Result<(), DeviceError> {
    let mut version = 0;
    // SAFETY: the driver is present, and the pointer is valid for writes.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    let (major, minor) = (version / 1000, version % 1000 / 10);
    if major < required_major {
        return Err(DeviceError::OldDriver {
            driver: format!("{major}.{minor}"),
            required: format!("{required_major}.0"),
        });
    }
    Ok(())
}
