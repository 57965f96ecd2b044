//! Compares each architecture's logits with the transformers logits that
//! `tests/fixtures/families/generate.py` recorded, on each backend.

use serde::Deserialize;

use super::convert::{Quantization, convert_checkpoint};
use super::{ModelConfig, compute_uncached};
use crate::backend::conformance::Comparison;
use crate::backend::{CpuBackend, CudaBackend};
use crate::gguf::Gguf;
use crate::gguf::test_support::{get_fixture_directory, open_fixture};
use crate::tokenizer::Token;

/// The tolerance as a multiple of the recorded errors. The decoder rounds some values in the other direction than
/// the recorded runs, so its error has the same magnitude but is not identical. Disabling any feature changes a
/// logit by over 40 times the recorded errors.
const ERROR_MARGIN: f32 = 2.0;

/// The CUDA backend rounds weights and the inputs of up to 25 products to f16, each by up to 4.9e-4. Relative.
const CUDA_TOLERANCE: f64 = 5e-3;

#[derive(Deserialize)]
struct ExpectedLogits {
    tokens: Vec<Token>,
    positions: Vec<usize>,
    /// The maximum change of any transformers logit when keys and values are rounded to f16.
    f16_kv_error: f32,
    /// Likewise, when the inputs of quantized weights are rounded to 8 bits.
    #[serde(default)]
    activation_error: f32,
    /// `[position][token]`, computed entirely in f32.
    logits: Vec<Vec<f32>>,
}

fn read_expected_logits(fixture_name: &str, logits_file: &str) -> ExpectedLogits {
    serde_json::from_slice(&std::fs::read(get_fixture_directory(fixture_name).join(logits_file)).unwrap())
        .unwrap()
}

fn assert_cuda_matches_cpu(fixture_name: &str, logits_file: &str) {
    let (expected, gguf) =
        (read_expected_logits(fixture_name, logits_file), open_fixture(&get_fixture_directory(fixture_name)));
    let config = ModelConfig::from_gguf(&gguf).unwrap();
    let cuda_outputs =
        compute_uncached(&CudaBackend::create_emulator(1 << 30), &gguf, &config, &expected.tokens);
    if expected.activation_error > 0.0 {
        // The CPU rounds the inputs of quantized weights to 8 bits and CUDA does not, so transformers is the closer reference.
        let logits =
            Vec::from_iter(expected.positions.iter().map(|&position| &cuda_outputs[0][position][..]));
        let comparison = Comparison::from_values(
            fixture_name,
            &logits.concat(),
            &expected.logits.concat(),
            CUDA_TOLERANCE,
        );
        return assert!(comparison.is_passing(), "{comparison:?}");
    }
    let cpu_outputs = compute_uncached(&CpuBackend::new(1).unwrap(), &gguf, &config, &expected.tokens);
    for (actual, expected) in cuda_outputs.iter().zip(cpu_outputs) {
        let comparison =
            Comparison::from_values(fixture_name, &actual.concat(), &expected.concat(), CUDA_TOLERANCE);
        assert!(comparison.is_passing(), "{comparison:?}");
    }
}

fn assert_logits_match_transformers(fixture_name: &str, logits_file: &str) {
    let directory = get_fixture_directory(fixture_name);
    let expected = read_expected_logits(fixture_name, logits_file);
    let tolerance = ERROR_MARGIN * (expected.f16_kv_error + expected.activation_error);
    let mut converted_file = tempfile::NamedTempFile::new().unwrap();
    convert_checkpoint(&directory, Quantization::F32, converted_file.as_file_mut(), &()).unwrap();
    let cpu = CpuBackend::new(1).unwrap();

    for (source, gguf) in
        [("safetensors", Gguf::open(converted_file.path()).unwrap()), ("GGUF", open_fixture(&directory))]
    {
        let config = ModelConfig::from_gguf(&gguf).unwrap();
        assert!(expected.tokens.len() <= config.context_length);
        let [logits, _] = compute_uncached(&cpu, &gguf, &config, &expected.tokens);
        for (&position, expected_row) in expected.positions.iter().zip(&expected.logits) {
            assert_eq!(logits[position].len(), expected_row.len());
            let errors =
                logits[position].iter().zip(expected_row).map(|(actual, expected)| (actual - expected).abs());
            let error = errors.max_by(f32::total_cmp).unwrap();
            assert!(error <= tolerance, "from {source}, position {position} has error {error} > {tolerance}");
        }
    }
}

macro_rules! define_architecture_tests {
    ($($test:ident: $directory:literal $expected:literal,)*) => {$(
        mod $test {
            #[test]
            fn cpu_matches_transformers() {
                super::assert_logits_match_transformers($directory, $expected);
            }

            #[test]
            #[ignore = "needs a C++ compiler"]
            fn cuda_matches_cpu() {
                super::assert_cuda_matches_cpu($directory, $expected);
            }
        }
    )*};
}

define_architecture_tests! {
    llama2: "llama2" "expected.json",
    llama3: "llama3" "expected.json",
    mistral: "mistral" "expected.json",
    smollm3: "smollm3" "expected.json",
    qwen2: "qwen2" "expected.json",
    qwen3: "qwen3" "expected.json",
    phi3_short: "phi3" "expected.json",
    phi3_long: "phi3" "expected-long.json",
    phi4_mini_short: "phi4-mini" "expected.json",
    phi4_mini_long: "phi4-mini" "expected-long.json",
    gemma3: "gemma3" "expected.json",
    gemma3_with_vision_tower: "gemma3-vision" "expected.json",
    gemma4_31b: "gemma4-31b" "expected.json",
    gemma4_e2b: "gemma4-e2b" "expected.json",
    gemma4_moe: "gemma4-moe" "expected.json",
    gpt_oss: "gpt-oss" "expected.json",
    gpt_oss_mxfp4: "gpt-oss-mxfp4" "expected.json",
    granite: "granite" "expected.json",
    granite_moe: "granite-moe" "expected.json",
    granite_moe_shared: "granite-moe-shared" "expected.json",
    llama_yarn: "llama-yarn" "expected.json",
    llama4_maverick: "llama4-maverick" "expected.json",
    llama4_scout: "llama4-scout" "expected.json",
    ministral: "ministral" "expected.json",
    ministral3: "ministral3" "expected.json",
    mistral_small: "mistral-small" "expected.json",
    mixtral: "mixtral" "expected.json",
    qwen3_moe: "qwen3-moe" "expected.json",
    qwen3_yarn: "qwen3-yarn" "expected.json",
    qwen35: "qwen35" "expected.json",
    qwen35_moe: "qwen35-moe" "expected.json",
}
