use super::*;
use crate::backend::conformance::{Case, ConformanceRun, KernelSelection, StoredMatrix};
use crate::backend::{Activation, Backend, CpuBackend, ExpertShape, LinearPart};
use crate::gguf::WeightType;
use crate::util::Seed;

const GPU_BYTES: usize = 1 << 30;

fn assert_conforms(expansion: WeightExpansion, cases: &[Case]) {
    let (reference, mut backend) = (CpuBackend::new(1).unwrap(), CudaBackend::create_emulator(GPU_BYTES));
    backend.set_weight_expansion(expansion);
    backend.compile_cases(cases).unwrap();
    let mut run = ConformanceRun::new(&reference);
    run.check_operations(&backend, cases).unwrap();
    let GemmCoverage { verified_count, total_count } = backend.get_gemm_coverage();
    assert_eq!(verified_count, total_count.max(1), "every large row count must have an algorithm");
    for comparison in run.comparisons {
        println!("{comparison:?}");
        assert!(comparison.is_passing(), "{comparison:?}");
    }
}

fn create_spec(matrix: StoredMatrix, max_rows: usize) -> LinearSpec<'static> {
    LinearSpec { parts: vec![LinearPart { source: Box::new(matrix), bias: None }], max_rows, experts: None }
}

/// The self-check of the cases with these names, on kernels with `source_patch`.
fn run_self_check(names: &[&str], source_patch: Option<[&'static str; 2]>) -> Result<u64, DeviceError> {
    let find_case = |name| Case::list_all().into_iter().find(|case| case.to_string() == name).unwrap();
    CudaBackend::create_patched_emulator(GPU_BYTES, source_patch)
        .run_self_check(&Vec::from_iter(names.iter().copied().map(find_case)))
}

/// Asserts that an unaffected case passes, and that the self-check then fails in the case `name`, with `suffix`.
fn assert_fault_is_named(name: &str, suffix: &str, source_patch: [&'static str; 2]) {
    let error = run_self_check(&["residual and norm", name], Some(source_patch)).unwrap_err();
    assert!(
        matches!(&error, DeviceError::SelfCheckFailed { operation, .. } if *operation == format!("{name}{suffix}")),
        "{error}"
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn every_operation_conforms_with_resident_weights() {
    // Experts dequantize with the code of a dense matrix, so the other formats would only add compilation time.
    let is_redundant = |case: &Case| {
        use WeightType::*;
        matches!(case, Case::Experts(case) if !matches!(case.weight_type, F32 | F16 | Bf16 | Q4K | Mxfp4))
    };
    let cases = Vec::from_iter(Case::list_all().into_iter().filter(|case| !is_redundant(case)));
    assert_conforms(WeightExpansion::Resident, &cases);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn products_conform_when_expanded_in_slices() {
    let cases = [Case::Linear(WeightType::Q4K), Case::Gate(Activation::Silu)];
    assert_conforms(WeightExpansion::PerStep { scratch_bytes: 0 }, &cases);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn loader_selects_an_algorithm_for_each_large_row_count() {
    let mut backend = CudaBackend::create_emulator(GPU_BYTES);
    backend.set_weight_expansion(WeightExpansion::Resident);
    let linears = backend
        .load_linears(&[create_spec(StoredMatrix::generate(Seed::new(0), WeightType::F16, [8, 256]), 100)])
        .unwrap();
    assert_eq!(Vec::from_iter(linears[0].slices[0].algorithms.keys().copied()), [48, 64, 96, 128]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn self_check_names_an_inaccurate_operation() {
    assert_fault_is_named("gate, Silu", "", ["GELU_SLOPE) : 1.0f", "GELU_SLOPE) : 1.1f"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn self_check_names_a_batch_dependent_operation() {
    let patch =
        ["visible_tokens, score_scale);", "visible_tokens, score_scale * (1 + 1e-5f * (row_count > 99)));"];
    assert_fault_is_named("attention, 8/2 heads of 64", ", batch invariance", patch);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn self_check_detects_a_tie_broken_by_the_higher_expert() {
    assert_fault_is_named("experts, F16, SoftmaxOverAll", "", ["key > best_key", "key >= best_key"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn fingerprint_changes_with_rounding() {
    let [first, second, rounded_differently] = [None, None, Some(["slope = 1.702f", "slope = 1.7021f"])]
        .map(|patch| run_self_check(&["gate, ClampedSilu"], patch).unwrap());
    assert_eq!(first, second);
    assert_ne!(first, rounded_differently);
}

#[test]
fn dense_model_compiles_no_expert_or_recurrent_module() {
    let selection = KernelSelection {
        weight_types: vec![WeightType::Q8_0],
        head_sizes: vec![64],
        ..KernelSelection::default()
    };
    let [float, quantized] = [WeightType::F16, WeightType::Q8_0]
        .map(|weight_type| ModuleKind::Linear(packing::PackedFormat::from_weight_type(weight_type)));
    assert_eq!(
        self_check::list_modules(&selection.list_cases()),
        [
            ModuleKind::Sampler,
            ModuleKind::Elementwise,
            float,
            quantized,
            ModuleKind::Attention { head_size: 64 }
        ]
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn experts_occupy_their_estimate_and_are_never_expanded() {
    let mut backend = CudaBackend::create_emulator(GPU_BYTES);
    backend.set_weight_expansion(WeightExpansion::Resident);
    let shape = ExpertShape { expert_count: 3, active_count: 2, hidden_size: 256, intermediate_size: 40 };
    let matrix = StoredMatrix::generate(Seed::new(0), WeightType::Q4K, [3 * 40, 256]);
    let specs = [LinearSpec { experts: Some(shape), ..create_spec(matrix, 100) }];
    let (estimate, count_used_bytes) =
        (backend.estimate_memory(&specs), || GPU_BYTES - backend.get_memory_info().unwrap().available_bytes);
    let _linears = backend.load_linears(&specs).unwrap();
    assert_eq!((count_used_bytes(), estimate.expanded_weight_bytes), (estimate.weight_bytes, 0));
    let _workspace = backend.create_expert_workspace(shape).unwrap();
    assert_eq!(count_used_bytes(), estimate.weight_bytes + estimate.workspace_bytes);
}

#[test]
fn non_finite_weights_are_rejected() {
    for (weight_type, byte) in [(WeightType::Q6K, 0xff), (WeightType::Bf16, 0x70)] {
        let matrix = StoredMatrix {
            weight_type,
            shape: [2, 256],
            bytes: vec![byte; weight_type.compute_stored_bytes(512)],
        };
        let error =
            CudaBackend::create_emulator(GPU_BYTES).load_linears(&[create_spec(matrix, 0)]).err().unwrap();
        assert!(
            matches!(&error, DeviceError::Io(cause) if cause.kind() == std::io::ErrorKind::InvalidData),
            "{error}"
        );
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs NVRTC"]
fn every_module_compiles_for_each_architecture() {
    use rayon::prelude::*;
    for architecture in [80, 86, 89, 90, 120] {
        self_check::list_modules(&Case::list_all()).into_par_iter().for_each(|module| {
            let cubin = nvidia::compile_cubin(&module.build_source(), architecture);
            assert!(
                cubin
                    .unwrap_or_else(|error| panic!("{module:?} for sm_{architecture}: {error}"))
                    .starts_with(b"\x7fELF")
            );
        });
    }
}
