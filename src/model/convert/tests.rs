//! Checkpoint conversion, against the Python `gguf` package and candle as references.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::Device;
use candle_core::quantized::gguf_file::Content;
use candle_transformers::models::quantized_llama::ModelWeights;
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::quantization::TensorRole;
use super::*;
use crate::gguf::test_support::{
    assert_corrupted, assert_not_found, assert_unsupported, copy_fixture, get_fixture_directory,
    list_fixture_names, open_fixture,
};
use crate::gguf::{FileTensor, Gguf, WeightType};
use crate::model::config::ModelConfig;

pub fn convert_to_temp_file(
    directory: &Path,
    quantization: Quantization,
) -> Result<NamedTempFile, FileError> {
    let mut output = NamedTempFile::new().unwrap();
    match convert_checkpoint(directory, quantization, output.as_file_mut(), &()) {
        Ok(()) => Ok(output),
        Err(ModelError::File(error)) => Err(error),
        Err(error) => panic!("expected a file error, got {error}"),
    }
}

/// Applies `overrides` to the text model's keys.
pub fn edit_config(directory: &Path, overrides: serde_json::Value) {
    let path = directory.join("config.json");
    let mut config = text_config::read_json_object(&path).unwrap();
    let text_config = match config.get_mut("text_config") {
        Some(text_config) => text_config.as_object_mut().unwrap(),
        None => &mut config,
    };
    text_config.extend(overrides.as_object().unwrap().clone());
    fs::write(path, serde_json::to_vec(&config).unwrap()).unwrap();
}

/// Creates a one-layer Llama whose `hidden_size` fits every block size and whose embedding spans two chunks.
fn create_wide_checkpoint() -> TempDir {
    let directory = copy_fixture("llama3");
    edit_config(
        directory.path(),
        json!({"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1}),
    );
    let shapes: [(&str, &[usize]); 11] = [
        ("embed_tokens", &[264, 256]),
        ("norm", &[256]),
        ("layers.0.input_layernorm", &[256]),
        ("layers.0.post_attention_layernorm", &[256]),
        ("layers.0.self_attn.q_proj", &[64, 256]),
        ("layers.0.self_attn.k_proj", &[32, 256]),
        ("layers.0.self_attn.v_proj", &[32, 256]),
        ("layers.0.self_attn.o_proj", &[256, 64]),
        ("layers.0.mlp.gate_proj", &[32, 256]),
        ("layers.0.mlp.up_proj", &[32, 256]),
        ("layers.0.mlp.down_proj", &[256, 32]),
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    let tensors = shapes.map(|(name, shape)| {
        let values = (0..shape.iter().product()).map(|_: usize| rng.f32() * 2.0 - 1.0).collect();
        (format!("model.{name}.weight"), candle_core::Tensor::from_vec(values, shape, &Device::Cpu).unwrap())
    });
    candle_core::safetensors::save(&tensors.into(), directory.path().join("model.safetensors")).unwrap();
    directory
}

#[test]
fn conversion_matches_gguf_package_for_every_fixture() {
    let names = list_fixture_names();
    assert_eq!(names.len(), 29);
    for name in names {
        let directory = get_fixture_directory(&name);
        let output = convert_to_temp_file(&directory, Quantization::F32).unwrap();
        let [actual_file, expected_file] = [Gguf::open(output.path()).unwrap(), open_fixture(&directory)];
        // This layer reads an earlier layer's keys and values, so the converter drops its own projections.
        let is_unused = |tensor: &&FileTensor| {
            name == "gemma4-e2b"
                && ["blk.3.attn_k", "blk.3.attn_v"].iter().any(|prefix| tensor.name.starts_with(prefix))
        };
        let expected_tensors =
            Vec::from_iter(expected_file.iter_tensors().filter(|tensor| !is_unused(tensor)));
        assert_eq!(actual_file.iter_tensors().len(), expected_tensors.len(), "{name}");
        for expected in expected_tensors {
            let actual = actual_file.require_tensor_with_shape(&expected.name, &expected.shape).unwrap();
            if expected.weight_type == WeightType::Mxfp4 {
                assert_eq!(actual.weight_type, WeightType::Mxfp4);
                assert_eq!(decode_mxfp4(actual), decode_mxfp4(expected), "{} of {name}", actual.name);
                continue;
            }
            // The reference computes these tensors with other floating-point functions.
            let is_computed = actual.name == "rope_freqs.weight" || actual.name.ends_with("ssm_a");
            let tolerance = if is_computed { 1e-5 } else { 0.0 };
            let mut pairs = actual.read_floats().unwrap().into_iter().zip(expected.read_floats().unwrap());
            assert!(pairs.all(|(a, b)| (a - b).abs() <= tolerance), "{} of {name}", actual.name);
        }
        let [actual_config, expected_config] =
            [actual_file, expected_file].map(|gguf| ModelConfig::from_gguf(&gguf).unwrap());
        assert_eq!(format!("{actual_config:.5?}"), format!("{expected_config:.5?}"), "{name}");
    }
}

/// Different exponents and codes can encode the same weights.
fn decode_mxfp4(tensor: &FileTensor) -> Vec<f32> {
    const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let mut bytes = vec![0; tensor.byte_size()];
    tensor.read_at(0, &mut bytes).unwrap();
    let decode_block = |block: &[u8]| {
        let codes = block[1..].iter().flat_map(|byte| [byte & 0xf, byte >> 4]);
        let scale = f32::from_bits(u32::from(block[0]) << 23);
        Vec::from_iter(
            codes.map(|code| MAGNITUDES[usize::from(code % 8)] * if code < 8 { scale } else { -scale }),
        )
    };
    bytes.chunks(17).flat_map(decode_block).collect()
}

#[test]
fn f32_conversion_preserves_weights_across_chunks() {
    let directory = create_wide_checkpoint();
    let f32_model = convert_to_temp_file(directory.path(), Quantization::F32).unwrap();
    let f32_model = Gguf::open(f32_model.path()).unwrap();
    let source =
        candle_core::safetensors::load(directory.path().join("model.safetensors"), &Device::Cpu).unwrap();
    let embedding = source["model.embed_tokens.weight"].flatten_all().unwrap().to_vec1::<f32>().unwrap();
    assert_eq!(f32_model.get_tensor("token_embd.weight").unwrap().read_floats().unwrap(), embedding);
}

#[test]
fn quantization_error_is_within_half_a_step() {
    let directory = create_wide_checkpoint();
    let f32_model = convert_to_temp_file(directory.path(), Quantization::F32).unwrap();
    let f32_model = Gguf::open(f32_model.path()).unwrap();
    for quantization in Quantization::ALL {
        let mut output = convert_to_temp_file(directory.path(), quantization).unwrap();
        let mut file = output.reopen().unwrap();
        let content = Content::read(&mut file).unwrap();
        for tensor in Gguf::open(output.path()).unwrap().iter_tensors() {
            let stored = content.tensor(output.as_file_mut(), &tensor.name, &Device::Cpu).unwrap();
            let values =
                stored.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
            let errors = values
                .iter()
                .zip(f32_model.get_tensor(&tensor.name).unwrap().read_floats().unwrap())
                .map(|(a, b)| a - b);
            let rms = (errors.map(|error| error * error).sum::<f32>() / values.len() as f32).sqrt();
            // The rounding error is at most half a step, and 2^bits steps span the range [-1, 1].
            let (block_size, block_bytes) = tensor.weight_type.block_layout();
            // A block's scales occupy up to one bit per weight.
            let bits = ((8 * block_bytes).div_ceil(block_size) - 1).min(8);
            assert!(rms < 1.0 / (1 << bits) as f32, "{} at {quantization}: {rms}", tensor.name);
        }
        ModelWeights::from_gguf(content, &mut file, &Device::Cpu).unwrap();
    }
}

fn select_type(name: &str, role: TensorRole, column_count: usize) -> WeightType {
    name.parse::<Quantization>().unwrap().select_weight_type(role, column_count)
}

#[test]
fn weight_type_depends_on_role_and_column_count() {
    use WeightType::*;
    assert_eq!(
        [256, 576, 48].map(|column_count| select_type("q4_k", TensorRole::Matrix, column_count)),
        [Q4K, Q5_0, F16]
    );
    assert_eq!(
        [256, 576].map(|column_count| select_type("Q4_0", TensorRole::OutputHead, column_count)),
        [Q6K, Q8_0]
    );
    assert_eq!(
        [TensorRole::OutputHead, TensorRole::Float].map(|role| select_type("Q8_0", role, 256)),
        [Q8_0, F32]
    );
    assert_eq!(["Q4_K", "BF16"].map(|name| select_type(name, TensorRole::Precise, 256)), [Q8_0, Bf16]);
}

#[test]
fn mixed_quantization_promotes_sensitive_layers() {
    use WeightType::Q6K;
    let find_promoted_layers = |quantization| {
        (0..24).filter(move |&layer_index| {
            select_type(quantization, TensorRole::Sensitive { layer_index, layer_count: 24 }, 256) == Q6K
        })
    };
    assert_eq!(
        find_promoted_layers("Q4_K_M").collect::<Vec<_>>(),
        [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]
    );
    assert_eq!(find_promoted_layers("Q4_K").count(), 0);
}

#[test]
fn quantization_names_are_case_insensitive() {
    for quantization in Quantization::ALL {
        assert_eq!(quantization.to_string().to_lowercase().parse::<Quantization>().unwrap(), quantization);
    }
}

#[test]
fn unknown_quantization_error_lists_valid_names() {
    let message = "IQ2_S".parse::<Quantization>().unwrap_err().to_string();
    assert!(message.contains("IQ2_S"), "{message}");
    assert!(message.contains("BF16, Q8_0, Q6_K"), "{message}");
}

#[test]
fn output_is_independent_of_path_thread_count_and_previous_content() {
    let [single_threaded, multi_threaded] = [1, 4].map(|thread_count| {
        let mut output = NamedTempFile::new().unwrap();
        output.write_all(&vec![thread_count as u8; 1 << 20]).unwrap();
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        pool.install(|| {
            convert_checkpoint(create_wide_checkpoint().path(), Quantization::Q8_0, output.as_file_mut(), &())
        })
        .unwrap();
        fs::read(output).unwrap()
    });
    assert_eq!(single_threaded.len(), multi_threaded.len());
    let first_difference = single_threaded.iter().zip(&multi_threaded).position(|(a, b)| a != b);
    assert_eq!(first_difference, None);
}

#[test]
fn progress_reaches_total_tensor_bytes() {
    #[derive(Default)]
    struct ProgressRecorder {
        total_bytes: AtomicU64,
        completed_bytes: AtomicU64,
    }
    impl Progress for ProgressRecorder {
        fn start(&self, _: &str, total_bytes: u64) {
            self.total_bytes.store(total_bytes, Relaxed);
        }
        fn advance(&self, bytes: u64) {
            self.completed_bytes.fetch_add(bytes, Relaxed);
        }
    }
    let (recorder, mut output) = (ProgressRecorder::default(), NamedTempFile::new().unwrap());
    convert_checkpoint(&get_fixture_directory("qwen2"), Quantization::Q8_0, output.as_file_mut(), &recorder)
        .unwrap();
    let expected_bytes = Gguf::open(output.path()).unwrap().total_tensor_bytes();
    assert_eq!(recorder.total_bytes.into_inner(), expected_bytes);
    assert_eq!(recorder.completed_bytes.into_inner(), expected_bytes);
}

/// Returns a copy of the `llama3` fixture with `overrides` applied to its `config.json`.
fn copy_with_overrides(overrides: serde_json::Value) -> TempDir {
    let directory = copy_fixture("llama3");
    edit_config(directory.path(), overrides);
    directory
}

fn validate_with_overrides(overrides: serde_json::Value) -> Result<(), FileError> {
    validate_config(&copy_with_overrides(overrides).path().join("config.json"))
}

#[test]
fn validate_config_accepts_supported_model() {
    assert!(validate_config(&get_fixture_directory("llama3/config.json")).is_ok());
}

#[test]
fn validate_config_rejects_unsupported_features() {
    let cases = [
        (json!({"model_type": "gpt2"}), "architecture is gpt2, not one of llama, mistral"),
        (json!({"model_type": null}), "no model_type"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "does not generate text"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "already quantized"),
        (json!({"quantization_config": {"quant_method": "mxfp4"}}), "already quantized"),
        (json!({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}), "already quantized"),
        (json!({"quantization_config": {"bits": 4}}), "already quantized"),
        (json!({"final_logit_softcapping": 30.0}), "soft-caps logits"),
        (json!({"hidden_act": "relu"}), "activation is relu"),
        (json!({"head_dim": 100}), "head size is 100"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor is 0.5"),
        (json!({"no_rope_layers": [1, 0]}), "no_rope_layers"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 4.0}}), "RoPE scaling is dynamic"),
        (json!({"model_type": "mistral", "layer_types": ["chunked_attention"]}), "is chunked_attention"),
    ];
    for (overrides, detail) in cases {
        assert_unsupported(validate_with_overrides(overrides), detail);
    }
}

#[test]
fn validate_config_rejects_invalid_values() {
    let cases = [
        (json!({"num_attention_heads": 0}), "nonzero"),
        (json!({"rope_scaling": {"type": "linear"}}), "has no factor"),
        (json!({"rope_scaling": {"type": "yarn", "factor": -1}}), "not positive"),
        (json!({"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}), "8 positive factors"),
    ];
    for (overrides, detail) in cases {
        assert_corrupted(validate_with_overrides(overrides), detail);
    }
}

#[test]
fn conversion_rejects_missing_tensor_or_incorrect_shape() {
    let cases = [
        (json!({"num_hidden_layers": 3}), "no tensor layers.2.input_layernorm.weight"),
        (json!({"tie_word_embeddings": false}), "no tensor lm_head.weight"),
        (json!({"intermediate_size": 96}), "implies [96, 32]"),
    ];
    for (overrides, detail) in cases {
        assert_corrupted(
            convert_to_temp_file(copy_with_overrides(overrides).path(), Quantization::Q8_0),
            detail,
        );
    }
}

#[test]
fn conversion_rejects_unexpected_tensor() {
    let directory = copy_with_overrides(json!({"num_hidden_layers": 1}));
    assert_unsupported(
        convert_to_temp_file(directory.path(), Quantization::Q8_0),
        "model.layers.1.input_layernorm.weight is unexpected",
    );
}

const SHARD_FILE: &str = "model-00002-of-00002.safetensors";

/// Converts the sharded `qwen2` fixture after overwriting `file_name`, or deleting it if `content` is `None`.
fn convert_modified_fixture(file_name: &str, content: Option<&[u8]>) -> Result<NamedTempFile, FileError> {
    let directory = copy_fixture("qwen2");
    let path = directory.path().join(file_name);
    content.map_or_else(|| fs::remove_file(&path), |content| fs::write(&path, content)).unwrap();
    convert_to_temp_file(directory.path(), Quantization::Q8_0)
}

#[test]
fn conversion_rejects_corrupted_files() {
    let shard = fs::read(get_fixture_directory("qwen2").join(SHARD_FILE)).unwrap();
    let truncated_shard = &shard[..shard.len() - 2];
    let shard_with_nan = [truncated_shard, &[0xff, 0xff]].concat();
    let cases: [(&str, &[u8], &str); 6] = [
        (SHARD_FILE, truncated_shard, "truncated"),
        (SHARD_FILE, &shard[..20], "truncated"),
        (SHARD_FILE, &shard_with_nan, "NaN"),
        (SHARD_FILE, b"<html>Not found</html>", "not a safetensors file"),
        (
            SHARD_INDEX_FILE,
            br#"{"weight_map": {"a": "../other.safetensors"}}"#,
            "not a file in the same directory",
        ),
        ("config.json", b"{", "line 1"),
    ];
    for (file_name, content, detail) in cases {
        assert_corrupted(convert_modified_fixture(file_name, Some(content)), detail);
    }
}

#[test]
fn conversion_detects_lfs_pointer() {
    let result = convert_modified_fixture(SHARD_FILE, Some(b"version https://git-lfs.github.com/spec/v1\n"));
    assert!(matches!(result, Err(FileError::LfsPointer { .. })), "{result:?}");
}

#[test]
fn conversion_reports_missing_files() {
    assert_not_found(convert_modified_fixture(SHARD_FILE, None), SHARD_FILE);
    assert_unsupported(convert_modified_fixture(SHARD_INDEX_FILE, None), "neither model.safetensors nor");
}

#[test]
fn write_failure_is_not_bad_input() {
    let output = NamedTempFile::new().unwrap();
    let error = convert_checkpoint(
        &get_fixture_directory("qwen2"),
        Quantization::Q8_0,
        &mut File::open(&output).unwrap(),
        &(),
    )
    .unwrap_err();
    assert!(matches!(error, ModelError::Write(_)), "{error}");
    assert!(!error.kind().is_bad_input(), "{error}");
}
