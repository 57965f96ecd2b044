//! Parsing a `ModelConfig` from GGUF metadata.

use candle_core::quantized::gguf_file::Value;

use super::*;
use crate::backend::{AttentionWindow, ExpertWeighting};
use crate::gguf::WeightType;
use crate::gguf::test_support::{GgufBuilder, assert_corrupted, assert_unsupported, get_fixture_directory};
use crate::model::config::AttentionConfig;

/// Parses a file with `head_count` 4, `head_size` 16 and `hidden_size` 32, after applying `overrides`.
fn parse_config(
    architecture: &str,
    layer_count: u32,
    overrides: &[(&str, Value)],
) -> Result<ModelConfig, FileError> {
    let defaults = [
        ("block_count", Value::U32(layer_count)),
        ("context_length", Value::U32(64)),
        ("embedding_length", Value::U32(32)),
        ("feed_forward_length", Value::U32(8)),
        ("attention.head_count", Value::U32(4)),
        ("attention.key_length", Value::U32(16)),
        ("attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
    ];
    let mut builder =
        GgufBuilder::default().with_metadata("general.architecture", Value::String(architecture.into()));
    for (key, value) in defaults.iter().chain(overrides) {
        builder = builder.with_metadata(&format!("{architecture}.{key}"), value.clone());
    }
    for layer in 0..layer_count {
        builder = builder.with_tensor(&format!("blk.{layer}.attn_output.weight"), WeightType::F16, &[32, 64]);
        builder = builder.with_tensor(&format!("blk.{layer}.ffn_down.weight"), WeightType::F16, &[32, 8]);
        builder =
            builder.with_tensor(&format!("blk.{layer}.ffn_down_exps.weight"), WeightType::F16, &[4, 32, 8]);
    }
    ModelConfig::from_gguf(&builder.with_tensor("token_embd.weight", WeightType::F16, &[5, 32]).open()?)
}

fn get_attention(config: &ModelConfig, layer_index: usize) -> AttentionConfig {
    *config.layers[layer_index].get_attention().unwrap()
}

/// Parses a file that uses 2 of 4 experts, after applying `overrides`.
fn parse_expert_config(architecture: &str, overrides: &[(&str, Value)]) -> Result<ModelConfig, FileError> {
    let defaults = [("expert_count", Value::U32(4)), ("expert_used_count", Value::U32(2))];
    parse_config(architecture, 2, &[&defaults, overrides].concat())
}

#[test]
fn expert_period_leaves_other_layers_dense() {
    let config = parse_expert_config("llama", &[("interleave_moe_layer_step", Value::U32(2))]).unwrap();
    let layers = config.layers.iter().map(|layer| (layer.dense_size, layer.experts.is_some()));
    assert_eq!(Vec::from_iter(layers), [(Some(8), false), (None, true)]);
}

#[test]
fn unnormalized_expert_weights_use_all_logits() {
    let config = parse_expert_config("qwen3moe", &[("expert_weights_norm", Value::Bool(false))]).unwrap();
    assert_eq!(config.layers[0].experts.unwrap().weighting, ExpertWeighting::SoftmaxOverAll);
}

#[test]
fn inconsistent_expert_metadata_is_corrupted() {
    let cases = [
        ("expert_used_count", Value::U32(0), "expert_used_count must be in"),
        ("expert_used_count", Value::U32(5), "uses 5 experts per token, but has only 4"),
        ("expert_count", Value::U32(5), "implies [5, 32, 8]"),
        ("expert_count", Value::I32(-4), "not a non-negative integer"),
        ("expert_count", Value::String("4".into()), "not a number"),
        ("expert_feed_forward_length", Value::U32(16), "implies [4, 32, 16]"),
        ("expert_shared_feed_forward_length", Value::U32(8), "no tensor blk.0.ffn_down_shexp.weight"),
        ("interleave_moe_layer_step", Value::U32(3), "no tensor blk.2.ffn_down_exps.weight"),
    ];
    for (key, value, detail) in cases {
        assert_corrupted(parse_expert_config("llama", &[(key, value)]), detail);
    }
    assert_corrupted(parse_expert_config("phi3", &[]), "which phi3 models do not have");
    assert_corrupted(parse_expert_config("llama4", &[]), "no tensor blk.0.ffn_down_shexp.weight");
}

#[test]
fn unimplemented_routing_is_unsupported() {
    let cases = [
        ("expert_count", Value::U32(u32::MAX), "the limit is 32 of 1024"),
        ("expert_weights_scale", Value::F32(2.5), "expert_weights_scale is 2.5"),
        ("expert_group_count", Value::U32(2), "expert_group_count is 2"),
    ];
    for (key, value, detail) in cases {
        assert_unsupported(parse_expert_config("llama", &[(key, value)]), detail);
    }
}

#[test]
fn shared_kv_layers_read_the_last_storing_layer_with_their_window() {
    let parse = |shared_count| {
        let overrides = [
            ("attention.sliding_window", Value::U32(8)),
            ("attention.sliding_window_pattern", Value::U32(3)),
            ("attention.shared_kv_layers", Value::U32(shared_count)),
        ];
        parse_config("gemma4", 6, &overrides)
    };
    let config = parse(3).unwrap();
    let sources = (0..6).map(|layer_index| get_attention(&config, layer_index).kv_source_layer);
    assert_eq!(Vec::from_iter(sources), [None, None, None, Some(1), Some(1), Some(2)]);
    assert_corrupted(parse(4), "layer 2 shares keys and values");
    assert_corrupted(parse(7), "layer 0 shares keys and values");
}

#[test]
fn llama4_defaults_to_published_constants() {
    let config = parse_config("llama4", 4, &[]).unwrap();
    let [chunked, global] = [2, 3].map(|layer_index| get_attention(&config, layer_index));
    assert_eq!((chunked.window, chunked.query_scaling), (AttentionWindow::Chunked(8192), None));
    assert_eq!((global.window, global.rope_index), (AttentionWindow::Full, None));
    let factors = [8190, 8191].map(|position| global.query_scaling.unwrap().compute_factor(position));
    assert_eq!(factors, [1.0, 1.0 + 0.1 * std::f32::consts::LN_2]);
}

#[test]
fn missing_optional_keys_use_defaults() {
    let config = parse_config("llama", 1, &[]).unwrap();
    let attention = get_attention(&config, 0);
    assert_eq!((config.vocab_size, attention.kv_head_count, attention.scale), (5, 4, 0.25));
    assert_eq!((attention.rope_index, attention.window), (Some(0), AttentionWindow::Full));
    let frequencies = &config.ropes[0].frequencies;
    assert_eq!((frequencies.len(), frequencies[0], frequencies[4]), (8, 1.0, 0.01));
}

#[test]
fn legacy_scale_key_divides_frequencies() {
    let config = parse_config("llama", 1, &[("rope.scale_linear", Value::F32(4.0))]).unwrap();
    assert_eq!(config.ropes[0].frequencies[0], 0.25);
}

#[test]
fn yarn_attention_factor_below_one_keeps_default_magnitude() {
    let default_magnitude = 1.0 + 0.1 * 4_f64.ln();
    for (factor, expected) in [(0.878, default_magnitude), (1.0, 1.0), (1.5, 1.5)] {
        let overrides = [
            ("rope.scaling.type", Value::String("yarn".into())),
            ("rope.scaling.factor", Value::F32(4.0)),
            ("rope.scaling.yarn_attn_factor", Value::F32(factor)),
        ];
        let magnitude = parse_config("qwen3", 1, &overrides).unwrap().ropes[0].magnitude;
        assert!((magnitude - expected).abs() < 1e-12, "{factor}: {magnitude}");
    }
}

#[test]
fn zero_value_disables_feature() {
    let zeros = ["attention.sliding_window", "attention.scale", "expert_count", "rope.scaling.factor"]
        .map(|key| (key, Value::U32(0)));
    assert_eq!(parse_config("phi3", 1, &zeros).unwrap(), parse_config("phi3", 1, &[]).unwrap());
}

#[test]
fn only_gemma_27b_derives_attention_scale_from_hidden_size() {
    assert_eq!(get_attention(&parse_config("gemma3", 48, &[]).unwrap(), 0).scale, 0.25);
    assert_eq!(get_attention(&parse_config("llama", 62, &[]).unwrap(), 0).scale, 0.25);
    assert_eq!(get_attention(&parse_config("gemma3", 62, &[]).unwrap(), 0).scale, 0.125_f32.sqrt());
}

#[test]
fn longrope_has_both_sets_of_frequencies() {
    let config =
        ModelConfig::from_gguf(&Gguf::open(&get_fixture_directory("phi3/model.gguf")).unwrap()).unwrap();
    assert_eq!((config.original_context_length, config.context_length), (Some(48), 4096));
    assert_eq!((config.ropes[0].frequencies[0], config.ropes[0].long_frequencies[0]), (1.0, 0.5));
}

#[test]
fn unknown_architecture_is_unsupported() {
    assert_unsupported(parse_config("mamba", 1, &[]), "architecture is mamba, not one of llama, smollm3");
}

#[test]
fn unimplemented_features_are_unsupported() {
    let cases = [
        ("attn_logit_softcapping", Value::F32(50.0), "soft-caps attention"),
        ("pooling_type", Value::U32(3), "embedding model"),
        ("rope.scaling.type", Value::String("dynamic".into()), "RoPE scaling is dynamic"),
        ("attention.key_length", Value::U32(100), "head size is 100"),
        ("attention.value_length", Value::U32(32), "value head size 32"),
    ];
    for (key, value, detail) in cases {
        assert_unsupported(parse_config("llama", 1, &[(key, value)]), detail);
    }
}

#[test]
fn inconsistent_metadata_is_corrupted() {
    let cases = [
        ("rope.scaling.factor", Value::F32(-2.0), "rope.scaling.factor must be positive, got -2"),
        ("rope.freq_base", Value::F32(f32::NAN), "rope.freq_base must be positive, got NaN"),
        ("rope.dimension_count", Value::U32(18), "at most 16, got 18"),
        ("attention.head_count_kv", Value::U32(3), "KV head count 3"),
        ("attention.head_count", Value::U32(0), "head_count must be in 1..=2^32-1, got 0"),
        ("attention.head_count", Value::U32(8), "implies [32, 128]"),
        ("attention.sliding_window_pattern", Value::Array(vec![Value::Bool(true); 3]), "list of 1 flags"),
        ("embedding_length", Value::U32(64), "token_embd.weight has shape [5, 32]"),
        ("feed_forward_length", Value::U32(9), "implies [32, 9]"),
        ("block_count", Value::U32(u32::MAX), "4294967295 layers"),
        ("block_count", Value::U32(2), "no tensor blk.1.attn_output.weight"),
        ("nextn_predict_layers", Value::U32(1), "of which 1 predict"),
        ("feed_forward_length", Value::Array(vec![Value::U32(8); 2]), "2 values for 1 layers"),
    ];
    for (key, value, detail) in cases {
        assert_corrupted(parse_config("llama", 1, &[(key, value)]), detail);
    }
}
