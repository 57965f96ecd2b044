//! Conversion of experts, hybrids and quantized checkpoints whose settings or tensors differ from the fixtures'.

use std::collections::HashMap;
use std::fs;

use candle_core::{DType, Device, Tensor};
use serde_json::json;
use tempfile::TempDir;

use super::tests::{convert_to_temp_file, edit_config};
use super::*;
use crate::backend::ExpertWeighting;
use crate::gguf::test_support::{assert_corrupted, assert_unsupported, copy_fixture, get_fixture_directory};
use crate::gguf::{Gguf, WeightType};
use crate::model::ModelConfig;

type Tensors = HashMap<String, Tensor>;

const EXPERT_FIXTURES: [&str; 8] = [
    "granite-moe-shared",
    "qwen3-moe",
    "mixtral",
    "llama4-scout",
    "gpt-oss",
    "gpt-oss-mxfp4",
    "gemma4-moe",
    "qwen35-moe",
];

/// Copies a fixture, applies `overrides` to its configuration and calls `edit_tensors` on its weights.
fn edit_fixture(
    name: &str,
    overrides: serde_json::Value,
    edit_tensors: impl FnOnce(&mut Tensors),
) -> TempDir {
    let directory = copy_fixture(name);
    edit_config(directory.path(), overrides);
    let path = directory.path().join(WEIGHTS_FILE);
    let mut tensors = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
    edit_tensors(&mut tensors);
    candle_core::safetensors::save(&tensors, path).unwrap();
    directory
}

fn convert_and_open(directory: &Path, quantization: Quantization) -> Result<Gguf, FileError> {
    Gguf::open(convert_to_temp_file(directory, quantization)?.path())
}

fn convert_with_overrides(name: &str, overrides: serde_json::Value) -> Result<Gguf, FileError> {
    convert_and_open(edit_fixture(name, overrides, |_| ()).path(), Quantization::F32)
}

fn assert_converts_like_fixture(name: &str, edit_tensors: impl FnOnce(&mut Tensors)) {
    let edited = edit_fixture(name, json!({}), edit_tensors);
    let [actual, expected] = [edited.path(), &get_fixture_directory(name)]
        .map(|directory| fs::read(convert_to_temp_file(directory, Quantization::Q8_0).unwrap()).unwrap());
    assert!(actual == expected, "the output for {name} differs");
}

fn create_random_tensor(shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    Tensor::from_vec((0..shape.iter().product()).map(|_: usize| rng.f32()).collect(), shape, &Device::Cpu)
        .unwrap()
}

fn flatten_tensor(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

#[test]
fn separate_experts_convert_like_stacked_experts() {
    assert_converts_like_fixture("qwen35-moe", |tensors| {
        for layer_index in 0..2 {
            let prefix = format!("model.language_model.layers.{layer_index}.mlp.experts");
            let [gate_up, down] = ["gate_up_proj", "down_proj"]
                .map(|name| tensors.remove(&format!("{prefix}.{name}")).unwrap());
            let stacks = gate_up.chunk(2, 1).unwrap().into_iter().chain([down]);
            for (name, stack) in ["gate", "up", "down"].into_iter().zip(stacks) {
                tensors.extend((0..6).map(|expert| {
                    (format!("{prefix}.{expert}.{name}_proj.weight"), stack.get(expert).unwrap())
                }));
            }
        }
    });
}

#[test]
fn renamed_granite_tensors_convert_like_published_tensors() {
    assert_converts_like_fixture("granite-moe", |tensors| {
        let rename_tensor = |name: String| {
            name.replace("input_linear.weight", "experts.gate_up_proj")
                .replace("output_linear.weight", "experts.down_proj")
                .replace("router.layer", "router")
        };
        *tensors = tensors.drain().map(|(name, tensor)| (rename_tensor(name), tensor)).collect();
    });
}

#[test]
fn transposed_experts_are_preserved_across_chunks() {
    let size = TRANSPOSED_CHUNK_ROWS + 3;
    let gate_up = create_random_tensor(&[6, 32, 2 * size]);
    let directory = edit_fixture("gpt-oss", json!({"intermediate_size": size}), |tensors| {
        for (name, tensor) in tensors {
            match name.rsplit('.').next().unwrap() {
                "gate_up_proj" => *tensor = gate_up.clone(),
                "gate_up_proj_bias" => *tensor = create_random_tensor(&[6, 2 * size]),
                "down_proj" => *tensor = create_random_tensor(&[6, size, 32]),
                _ => {}
            }
        }
    });
    let gguf = convert_and_open(directory.path(), Quantization::F32).unwrap();
    // [gate or up][expert][output][input]
    let expected = gate_up.reshape((6, 32, size, 2)).unwrap().permute((3, 0, 2, 1)).unwrap();
    for (index, name) in ["blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"].into_iter().enumerate() {
        assert!(
            gguf.get_tensor(name).unwrap().read_floats().unwrap()
                == flatten_tensor(&expected.get(index).unwrap()),
            "{name}"
        );
    }
}

#[test]
fn fp8_scales_cover_partial_blocks() {
    let overrides = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [24, 20]}});
    let directory = edit_fixture("qwen3-yarn", overrides, |tensors| {
        let names = Vec::from_iter(tensors.keys().filter(|name| name.ends_with("_proj.weight")).cloned());
        for name in names {
            let (row_count, column_count) = tensors[&name].dims2().unwrap();
            let grid = [row_count.div_ceil(24), column_count.div_ceil(20)];
            tensors.insert(format!("{name}_scale_inv"), create_random_tensor(&grid));
            tensors
                .insert(name, Tensor::ones((row_count, column_count), DType::F8E4M3, &Device::Cpu).unwrap());
        }
    });
    let gguf = convert_and_open(directory.path(), Quantization::F32).unwrap();
    let scales = create_random_tensor(&[3, 2]).to_vec2::<f32>().unwrap();
    let expected = Vec::from_iter((0..64 * 32).map(|index| scales[index / 32 / 24][index % 32 / 20]));
    assert_eq!(gguf.get_tensor("blk.0.ffn_up.weight").unwrap().read_floats().unwrap(), expected);
}

#[test]
fn conversion_rejects_missing_or_nan_scales() {
    let directory = edit_fixture("ministral3", json!({}), |tensors| {
        tensors.retain(|name, _| !name.ends_with("scale_inv"))
    });
    assert_corrupted(convert_and_open(directory.path(), Quantization::F32), "q_proj.weight_scale_inv");
    let directory = edit_fixture("gpt-oss-mxfp4", json!({}), |tensors| {
        let scales = Tensor::full(255_u8, (4, 32, 2), &Device::Cpu).unwrap();
        tensors.insert("model.layers.1.mlp.experts.down_proj_scales".into(), scales);
    });
    assert_corrupted(convert_and_open(directory.path(), Quantization::F32), "contains NaN");
}

#[test]
fn quantization_preserves_routers_gates_and_mxfp4() {
    use WeightType::*;
    let cases = [
        ("qwen35-moe", "ffn_gate_inp", F32),
        ("qwen35-moe", "ffn_gate_inp_shexp", F32),
        ("qwen35-moe", "ssm_conv1d", F32),
        ("qwen35-moe", "ssm_alpha", F32),
        // Rows of 32 and of 16 weights.
        ("qwen35-moe", "ffn_up_exps", Q5_0),
        ("qwen35-moe", "ffn_down_exps", F16),
        ("gemma4-e2b", "inp_gate", Q8_0),
        ("gpt-oss-mxfp4", "ffn_down_exps", Mxfp4),
    ];
    for (name, module, expected) in cases {
        let gguf = convert_and_open(&get_fixture_directory(name), "Q4_K_M".parse().unwrap()).unwrap();
        assert_eq!(
            gguf.get_tensor(&format!("blk.0.{module}.weight")).unwrap().weight_type,
            expected,
            "{module}"
        );
    }
}

#[test]
fn conversion_rejects_each_missing_expert_tensor() {
    for name in EXPERT_FIXTURES {
        let directory = get_fixture_directory(name);
        let config = CheckpointConfig::from_file(&directory.join("config.json")).unwrap();
        let tensors = shards::read_tensors(&directory).unwrap();
        let expert_names = Vec::from_iter(tensors.keys().filter(|name| {
            name.starts_with("layers.1.")
                && ["expert", "moe", "router", "shared", "mlp.gate."].iter().any(|word| name.contains(word))
        }));
        assert!(expert_names.len() >= 3, "{name}");
        for expert_name in expert_names {
            let mut remaining = tensors.clone();
            remaining.remove(expert_name);
            assert_corrupted(
                tensor_plan::plan_tensors(&directory, &config, Quantization::F32, &remaining),
                "has no tensor layers.1.",
            );
        }
    }
}

#[test]
fn conversion_rejects_inconsistent_settings() {
    let cases = [
        ("mixtral", json!({"num_experts_per_tok": 7}), "7 experts per token, but has only 6"),
        ("mixtral", json!({"num_experts_per_tok": 0}), "nonzero"),
        ("mixtral", json!({"num_local_experts": 5}), "implies [5, 32]"),
        ("granite-moe", json!({"intermediate_size": 8}), "implies [6, 16, 32]"),
        ("granite-moe", json!({"residual_multiplier": 0}), "not a positive number"),
        ("gpt-oss-mxfp4", json!({"intermediate_size": 32}), "implies [4, 64, 16]"),
        ("gemma4-moe", json!({"top_k_experts": null}), "has no num_experts_per_tok"),
        ("gemma4-e2b", json!({"num_kv_shared_layers": 3}), "no earlier layer of their type"),
        ("qwen35", json!({"linear_num_value_heads": 5}), "not a multiple"),
    ];
    for (name, overrides, detail) in cases {
        assert_corrupted(convert_with_overrides(name, overrides), detail);
    }
}

#[test]
fn validate_config_rejects_unsupported_variants() {
    let cases = [
        ("mixtral", json!({"num_local_experts": 2000}), "the limit is"),
        ("qwen3-moe", json!({"mlp_only_layers": [0]}), "mlp_only_layers is [0]"),
        ("gpt-oss", json!({"swiglu_limit": 10}), "swiglu_limit is 10"),
        ("llama4-scout", json!({"moe_layers": [0, 3]}), "moe_layers"),
        ("mistral-small", json!({"model_type": "mistral4"}), "architecture is mistral4"),
        ("gemma4-31b", json!({"use_bidirectional_attention": "all"}), "embedding model"),
        ("qwen35", json!({"linear_value_head_dim": 32}), "values of size 32"),
        ("qwen35", json!({"num_hidden_layers": 3}), "last layer has no attention"),
    ];
    for (name, overrides, detail) in cases {
        assert_unsupported(
            validate_config(&edit_fixture(name, overrides, |_| ()).path().join("config.json")),
            detail,
        );
    }
}

#[test]
fn invalid_config_values_never_panic() {
    for name in EXPERT_FIXTURES.into_iter().chain(["gemma4-e2b", "ministral3"]) {
        let directory = copy_fixture(name);
        let (path, tensors) =
            (directory.path().join("config.json"), shards::read_tensors(directory.path()).unwrap());
        let original = serde_json::Value::Object(text_config::read_json_object(&path).unwrap());
        let mut error_count = 0;
        for key in original.get("text_config").unwrap_or(&original).as_object().unwrap().keys() {
            for value in [json!(null), json!(0), json!(1), json!(-1), json!(u32::MAX), json!([])] {
                fs::write(&path, original.to_string()).unwrap();
                edit_config(directory.path(), json!({key: value}));
                let plan = CheckpointConfig::from_file(&path).and_then(|config| {
                    tensor_plan::plan_tensors(directory.path(), &config, Quantization::F32, &tensors)
                });
                error_count += usize::from(plan.is_err());
            }
        }
        assert!(error_count > 0, "{name}");
    }
}

#[test]
fn conversion_preserves_settings_that_differ_from_published_models() {
    let read_config =
        |name, overrides| ModelConfig::from_gguf(&convert_with_overrides(name, overrides).unwrap()).unwrap();
    let qwen = read_config("qwen3-moe", json!({"norm_topk_prob": false}));
    assert_eq!(qwen.layers[0].experts.unwrap().weighting, ExpertWeighting::SoftmaxOverAll);

    let llama = read_config("llama4-scout", json!({"use_qk_norm": false, "attn_temperature_tuning": false}));
    assert!(!llama.layers[0].get_attention().unwrap().has_unit_qk_norm);
    assert_eq!(llama.layers[3].get_attention().unwrap().query_scaling, None);
    let llama = read_config("llama4-scout", json!({"attn_temperature_tuning": 4}));
    assert_eq!(llama.layers[3].get_attention().unwrap().query_scaling.unwrap().period, 18);
}

#[test]
fn yarn_extends_context_length() {
    let gguf = convert_with_overrides("qwen3-yarn", json!({"max_position_embeddings": 32})).unwrap();
    assert_eq!(ModelConfig::from_gguf(&gguf).unwrap().context_length, 4 * 32);
}
