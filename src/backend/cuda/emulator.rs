//! A [`Driver`] that runs the kernels' source on the CPU, for tests. It needs a C++ compiler.
//!
//! That exercises the host code and the kernels' arithmetic, indexing, barriers, arguments and grids. It says nothing
//! about NVIDIA's compiler, about races within a warp, or about speed.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_char, c_int};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use half::f16;
use half::slice::HalfFloatSliceExt;
use libloading::Library;
use memmap2::MmapMut;

use super::CudaBackend;
use super::driver::{
    Address, Argument, CapturedGraph, Driver, GemmAlgorithm, GemmOperands, GemmShape, GpuProperties, Module,
    PendingDownload,
};
use crate::backend::DeviceError;

/// Follows each allocation, and must be intact when it is freed.
const GUARD: [u8; 1024] = [0xff; 1024];

type Work = Arc<dyn Fn() + Send + Sync>;

/// Runs work at once, or records it while a graph is being captured.
#[derive(Default)]
struct EmulatedStream(Mutex<Option<Vec<Work>>>);

impl EmulatedStream {
    fn submit_work(&self, work: impl Fn() + Send + Sync + 'static) {
        match &mut *self.0.lock().unwrap() {
            Some(recorded) => recorded.push(Arc::new(work)),
            None => work(),
        }
    }

    fn assert_not_capturing(&self) {
        assert!(self.0.lock().unwrap().is_none(), "only kernels and matrix products may be captured");
    }
}

pub struct Emulator {
    properties: GpuProperties,
    allocations: Mutex<BTreeMap<Address, MmapMut>>,
    stream: Arc<EmulatedStream>,
    /// Replaces the first text by the second in every kernel source, to simulate a faulty GPU.
    source_patch: Option<[&'static str; 2]>,
}

impl CudaBackend {
    pub fn create_emulator(total_bytes: usize) -> Self {
        Self::create_patched_emulator(total_bytes, None)
    }

    pub(super) fn create_patched_emulator(
        total_bytes: usize,
        source_patch: Option<[&'static str; 2]>,
    ) -> Self {
        let properties = GpuProperties { name: "emulator".into(), total_bytes, multiprocessor_count: 3 };
        Self::from_driver(Arc::new(Emulator {
            properties,
            allocations: Mutex::default(),
            stream: Arc::default(),
            source_patch,
        }))
    }
}

impl Driver for Emulator {
    fn get_properties(&self) -> &GpuProperties {
        &self.properties
    }

    fn get_free_bytes(&self) -> Result<usize, DeviceError> {
        let used_bytes: usize =
            self.allocations.lock().unwrap().values().map(|memory| memory.len() - GUARD.len()).sum();
        Ok(self.properties.total_bytes - used_bytes)
    }

    fn allocate(&self, byte_count: usize) -> Result<Address, DeviceError> {
        self.stream.assert_not_capturing();
        if byte_count > self.get_free_bytes()? {
            return Err(DeviceError::OutOfMemory);
        }
        let mut memory = MmapMut::map_anon(byte_count + GUARD.len())?;
        memory[byte_count..].copy_from_slice(&GUARD);
        let address = memory.as_mut_ptr() as Address;
        self.allocations.lock().unwrap().insert(address, memory);
        Ok(address)
    }

    unsafe fn free(&self, address: Address) {
        let memory = self.allocations.lock().unwrap().remove(&address).unwrap();
        assert!(memory.ends_with(&GUARD), "a kernel wrote past the end of an allocation");
    }

    unsafe fn upload(&self, destination: Address, bytes: &[u8]) -> Result<(), DeviceError> {
        self.stream.assert_not_capturing();
        // SAFETY: guaranteed by the caller.
        unsafe { std::ptr::copy(bytes.as_ptr(), destination as *mut u8, bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, source: Address, word_count: usize) -> Result<PendingDownload, DeviceError> {
        self.stream.assert_not_capturing();
        // SAFETY: guaranteed by the caller.
        let words = unsafe { std::slice::from_raw_parts(source as *const u32, word_count) }.to_vec();
        Ok(Box::new(|| Ok(words)))
    }

    unsafe fn copy_from_peer(
        &self,
        destination: Address,
        _: &dyn Driver,
        source: Address,
        byte_count: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.upload(destination, std::slice::from_raw_parts(source as *const u8, byte_count)) }
    }

    fn load_module(
        &self,
        source: &str,
        kernel_names: &'static [&'static str],
    ) -> Result<Box<dyn Module>, DeviceError> {
        static LIBRARIES: Mutex<BTreeMap<String, &OnceLock<Mutex<Library>>>> = Mutex::new(BTreeMap::new());
        self.stream.assert_not_capturing();
        let source = self.source_patch.map_or(source.into(), |[old, new]| source.replace(old, new));
        let cell =
            *LIBRARIES.lock().unwrap().entry(source.clone()).or_insert_with(|| Box::leak(Box::default()));
        let library = cell.get_or_init(|| Mutex::new(compile_library(&source, kernel_names)));
        Ok(Box::new(EmulatedModule { library, kernel_names, stream: Arc::clone(&self.stream) }))
    }

    fn capture_graph(
        &self,
        record: &mut dyn FnMut() -> Result<(), DeviceError>,
    ) -> Result<Box<dyn CapturedGraph>, DeviceError> {
        *self.stream.0.lock().unwrap() = Some(Vec::new());
        let result = record();
        let recorded = self.stream.0.lock().unwrap().take().unwrap();
        result.map(|()| Box::new(recorded) as _)
    }

    /// The first algorithm has a different reduction order, so the loader must reject it.
    fn list_gemm_algorithms(&self, shape: GemmShape) -> Result<Vec<Box<dyn GemmAlgorithm>>, DeviceError> {
        Ok([64, 16]
            .map(|step_columns| {
                Box::new(EmulatedGemm { shape, step_columns, stream: Arc::clone(&self.stream) }) as _
            })
            .into())
    }
}

impl CapturedGraph for Vec<Work> {
    unsafe fn launch(&self) -> Result<(), DeviceError> {
        self.iter().for_each(|work| work());
        Ok(())
    }
}

struct EmulatedModule {
    /// The lock guards the library's global state.
    library: &'static Mutex<Library>,
    kernel_names: &'static [&'static str],
    stream: Arc<EmulatedStream>,
}

impl Module for EmulatedModule {
    unsafe fn launch(
        &self,
        kernel_index: usize,
        [x, y]: [usize; 2],
        thread_count: usize,
        arguments: &[Argument],
    ) -> Result<(), DeviceError> {
        let type_codes = arguments.iter().map(|argument| match argument {
            Argument::Pointer(_) => b'p',
            Argument::Count(_) => b'u',
            Argument::Float(_) => b'f',
        });
        let type_codes = CString::new(Vec::from_iter(type_codes)).unwrap();
        let values = Vec::from_iter(arguments.iter().map(|argument| argument.to_bits()));
        let (library, name) = (self.library, self.kernel_names[kernel_index]);
        self.stream.submit_work(move || {
            type Launch = unsafe extern "C" fn(*const usize, *const c_char, *const u64) -> c_int;
            // SAFETY: that is the signature in emulator.hpp, and the caller guarantees the arguments.
            let status = unsafe {
                library.lock().unwrap().get::<Launch>(format!("emulate_{name}")).unwrap()(
                    [x, y, thread_count].as_ptr(),
                    type_codes.as_ptr(),
                    values.as_ptr(),
                )
            };
            assert_eq!(status, 0, "{name} had an invalid launch (1), or its threads diverged (2)");
        });
        Ok(())
    }
}

fn compile_library(source: &str, kernel_names: &[&str]) -> Library {
    let directory = tempfile::tempdir().unwrap();
    let [source_path, library_path] = ["module.cpp", "module.so"].map(|name| directory.path().join(name));
    let exports = String::from_iter(kernel_names.iter().map(|name| format!("EXPORT_KERNEL({name})\n")));
    std::fs::write(&source_path, [include_str!("kernels/emulator.hpp"), source, &exports].concat()).unwrap();
    let status = Command::new("c++")
        .args([
            "-std=c++17",
            "-O1",
            "-march=native",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-shared",
            "-fPIC",
            "-Wl,-Bsymbolic",
        ])
        // A fortified `longjmp` rejects a switch of stacks.
        .args(["-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-gnu-unique"])
        .args(["-fsanitize=bounds,alignment,shift", "-fsanitize-undefined-trap-on-error", "-o"])
        .args([&library_path, &source_path])
        .status();
    assert!(status.expect("the emulator needs c++").success(), "{kernel_names:?} do not compile");
    // SAFETY: loading it only constructs the emulator's own statics.
    unsafe { Library::new(&library_path) }.unwrap()
}

/// Rounds its sums to f32 every `step_columns`; with 16 it equals the emulated tensor-core instruction.
struct EmulatedGemm {
    shape: GemmShape,
    step_columns: usize,
    stream: Arc<EmulatedStream>,
}

impl GemmAlgorithm for EmulatedGemm {
    unsafe fn launch(
        &self,
        GemmOperands { output, input, weights, alpha }: GemmOperands,
    ) -> Result<(), DeviceError> {
        let (GemmShape { row_count, input_size, output_size, output_stride }, step_columns) =
            (self.shape, self.step_columns);
        assert_eq!([output, input, weights].map(|address| address % 256), [0; 3]);
        self.stream.submit_work(move || {
            // SAFETY: the caller guarantees the operands.
            let [inputs, weights] =
                [(input, row_count), (weights, output_size)].map(|(address, count)| unsafe {
                    std::slice::from_raw_parts(address as *const f16, count * input_size)
                });
            // The loader's probe repeats its rows, and multiplying each once saves most of the tests' time.
            let (weights, mut products) = (weights.to_f64_vec(), HashMap::new());
            for (row, inputs) in inputs.chunks_exact(input_size).enumerate() {
                let sums: &Vec<f32> = products.entry(inputs.reinterpret_cast()).or_insert_with(|| {
                    let inputs = inputs.to_f64_vec();
                    let rows = weights.chunks_exact(input_size);
                    rows.map(|weights| alpha * compute_dot_product(&inputs, weights, step_columns)).collect()
                });
                // SAFETY: the caller guarantees the operands.
                unsafe {
                    (output as *mut f32).add(row * output_stride).copy_from(sums.as_ptr(), output_size)
                };
            }
        });
        Ok(())
    }
}

fn compute_dot_product(inputs: &[f64], weights: &[f64], step_columns: usize) -> f32 {
    inputs.chunks(step_columns).zip(weights.chunks(step_columns)).fold(0.0, |sum, (inputs, weights)| {
        inputs.iter().zip(weights).fold(f64::from(sum), |sum, (input, weight)| sum + input * weight) as f32
    })
}
