//! Matrix products through cuBLASLt.
//!
//! cuBLASLt is column-major, so row-major `output = input × weightsᵀ` is its `D = Aᵀ × B` with the weights as A and the
//! input as B. That is also the layout for which it has the fastest kernels.

use std::ffi::c_void;
use std::ptr::from_ref;
use std::sync::Arc;

use cudarc::cublaslt::result::{self as api, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulPreferenceAttributes_t as Preference, cublasStatus_t, cudaDataType,
};

use super::Handle;
use super::stream::Stream;
use crate::backend::DeviceError;
use crate::backend::cuda::driver::{Address, GemmAlgorithm, GemmOperands, GemmShape};

/// The size that NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const MAX_ALGORITHMS: usize = 8;
/// CUBLAS_OP_T.
const TRANSPOSE: i32 = 1;

impl From<CublasError> for DeviceError {
    fn from(CublasError(status): CublasError) -> Self {
        match status {
            cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Self::OutOfMemory,
            status => Self::Failed(format!("cuBLASLt returned {status:?}")),
        }
    }
}

/// A library object, which is destroyed on drop.
struct Owned<T> {
    handle: Handle<T>,
    destroy: unsafe fn(*mut T) -> Result<(), CublasError>,
}

impl<T> Owned<T> {
    fn new(pointer: *mut T, destroy: unsafe fn(*mut T) -> Result<(), CublasError>) -> Self {
        Self { handle: Handle(pointer), destroy }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `destroy` belongs to this object, which is not used afterwards.
        let _ = unsafe { (self.destroy)(self.handle.0) };
    }
}

pub struct Cublaslt {
    library: Owned<sys::cublasLtContext>,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    preference: Owned<sys::cublasLtMatmulPreferenceOpaque_t>,
    workspace: Address,
    stream: Arc<Stream>,
}

impl Cublaslt {
    pub fn new(stream: &Arc<Stream>) -> Result<Self, DeviceError> {
        stream.bind_context()?;
        let library = Owned::new(api::create_handle()?, api::destroy_handle);
        let operation =
            api::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F)?;
        let operation = Owned::new(operation, api::destroy_matmul_desc);
        let preference = Owned::new(api::create_matmul_pref()?, api::destroy_matmul_pref);
        // No split-K: such an algorithm could not reproduce a sequential sum.
        let reduction_schemes = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_NONE as u32;
        // SAFETY: the objects are live, and each value has the type that the manual gives for its attribute.
        unsafe {
            let attribute = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
            api::set_matmul_desc_attribute(
                operation.handle.0,
                attribute,
                from_ref(&TRANSPOSE).cast(),
                size_of::<i32>(),
            )?;
            let attribute = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            api::set_matmul_pref_attribute(
                preference.handle.0,
                attribute,
                from_ref(&(WORKSPACE_BYTES as u64)).cast(),
                size_of::<u64>(),
            )?;
            let attribute = Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK;
            api::set_matmul_pref_attribute(
                preference.handle.0,
                attribute,
                from_ref(&reduction_schemes).cast(),
                size_of::<u32>(),
            )?;
        }
        Ok(Self {
            library,
            operation,
            preference,
            workspace: stream.allocate(WORKSPACE_BYTES)?,
            stream: Arc::clone(stream),
        })
    }

    pub fn list_algorithms(
        self: &Arc<Self>,
        shape: GemmShape,
    ) -> Result<Vec<Box<dyn GemmAlgorithm>>, DeviceError> {
        let GemmShape { row_count, input_size, output_size, output_stride } = shape;
        let create_layout = |data_type, contiguous_size: usize, strided_size: usize, stride: usize| {
            api::create_matrix_layout(data_type, contiguous_size as u64, strided_size as u64, stride as i64)
                .map(|layout| Owned::new(layout, api::destroy_matrix_layout))
        };
        let layouts = Arc::new([
            create_layout(cudaDataType::CUDA_R_16F, input_size, output_size, input_size)?,
            create_layout(cudaDataType::CUDA_R_16F, input_size, row_count, input_size)?,
            create_layout(cudaDataType::CUDA_R_32F, output_size, row_count, output_stride)?,
        ]);
        let [weights, input, output] = layouts.each_ref().map(|layout| layout.handle.0);
        self.stream.bind_context()?;
        // SAFETY: a zeroed result is a valid value, and the array has the requested length.
        let (status, results, count) = unsafe {
            let (mut results, mut count) =
                ([std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(); MAX_ALGORITHMS], 0);
            let (library, operation, preference) =
                (self.library.handle.0, self.operation.handle.0, self.preference.handle.0);
            let status = sys::cublasLtMatmulAlgoGetHeuristic(
                library,
                operation,
                weights,
                input,
                output,
                output,
                preference,
                MAX_ALGORITHMS as i32,
                results.as_mut_ptr(),
                &mut count,
            );
            (status, results, count as usize)
        };
        if status == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED {
            return Ok(Vec::new());
        }
        status.result()?;
        let usable = results[..count].iter().filter(|result| result.state.result().is_ok());
        Ok(usable
            .map(|result| {
                Box::new(Algorithm {
                    owner: Arc::clone(self),
                    layouts: Arc::clone(&layouts),
                    algorithm: result.algo,
                }) as _
            })
            .collect())
    }
}

impl Drop for Cublaslt {
    fn drop(&mut self) {
        // SAFETY: every algorithm that uses the workspace keeps this object alive.
        unsafe { self.stream.free(self.workspace) }
    }
}

struct Algorithm {
    owner: Arc<Cublaslt>,
    /// Of the weights, the input and the output.
    layouts: Arc<[Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3]>,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl GemmAlgorithm for Algorithm {
    unsafe fn launch(
        &self,
        GemmOperands { output, input, weights, alpha }: GemmOperands,
    ) -> Result<(), DeviceError> {
        let [weights_layout, input_layout, output_layout] =
            self.layouts.each_ref().map(|layout| layout.handle.0);
        let (owner, beta) = (&self.owner, 0.0_f32);
        // SAFETY: the caller guarantees the operands. With beta = 0 the output is not read, and `alpha` and `beta` are
        // host values that the call copies.
        unsafe {
            api::matmul(
                owner.library.handle.0,
                owner.operation.handle.0,
                from_ref(&alpha).cast(),
                from_ref(&beta).cast(),
                weights as *const c_void,
                weights_layout,
                input as *const c_void,
                input_layout,
                output as *const c_void,
                output_layout,
                output as *mut c_void,
                output_layout,
                &self.algorithm,
                owner.workspace as *mut c_void,
                WORKSPACE_BYTES,
                owner.stream.bind_context()?.cast(),
            )?;
        }
        Ok(())
    }
}
