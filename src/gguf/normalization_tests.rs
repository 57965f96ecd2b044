//! Files in the conventions of Ollama's converter.

use candle_core::quantized::gguf_file::Value;

use super::test_support::{GgufBuilder, assert_unsupported};
use super::{CHAT_TEMPLATE_KEY, Gguf, WeightType};

fn to_string_value(text: &str) -> Value {
    Value::String(text.into())
}

fn build_ollama_file(architecture: &str, tensor_names: &[&str]) -> GgufBuilder {
    let builder = GgufBuilder::default()
        .with_metadata("general.architecture", to_string_value(architecture))
        .with_metadata("tokenizer.ggml.pre", to_string_value("default"))
        .with_metadata("tokenizer.ggml.scores", Value::Array(vec![Value::F32(0.0)]));
    tensor_names.iter().fold(builder, |builder, name| builder.with_tensor(name, WeightType::F32, &[2, 3, 4]))
}

fn list_tensor_names(gguf: &Gguf) -> Vec<&str> {
    gguf.iter_tensors().map(|tensor| tensor.name.as_str()).collect()
}

#[test]
fn gpt_oss_gets_standard_names_and_missing_keys() {
    let names =
        ["blk.0.attn_out.bias", "blk.0.attn_sinks", "blk.0.ffn_gate_exps.weight", "blk.0.ffn_norm.weight"];
    let gguf = build_ollama_file("gptoss", &names)
        .with_metadata("gptoss.block_count", Value::U32(1))
        .open()
        .unwrap();
    assert_eq!(
        list_tensor_names(&gguf),
        ["blk.0.attn_output.bias", "blk.0.attn_sinks.weight", names[2], "blk.0.post_attention_norm.weight"]
    );
    let keys = ["general.architecture", "gpt-oss.rope.scaling.type", "tokenizer.ggml.pre"];
    assert_eq!(keys.map(|key| gguf.get_string(key).unwrap().unwrap()), ["gpt-oss", "yarn", "gpt-4o"]);
    let keys = ["gpt-oss.block_count", "gpt-oss.expert_feed_forward_length"];
    assert_eq!(keys.map(|key| gguf.get_integer(key).unwrap().unwrap()), [1, 3]);
}

#[test]
fn layouts_that_would_compute_other_values_are_rejected() {
    assert_unsupported(build_ollama_file("gptoss", &["blk.0.ffn_gate_up_exps.weight"]).open(), "interleaved");
    let builder =
        build_ollama_file("qwen35", &[]).with_metadata("qwen35.ssm.v_head_reordered", Value::Bool(false));
    assert_unsupported(builder.open(), "value heads");
}

#[test]
fn qwen35_loses_encoders_and_draft_head() {
    let head_counts = Value::Array([0, 0, 0, 2].map(Value::U32).into());
    let gguf = build_ollama_file(
        "qwen35moe",
        &["v.blk.0.ffn_up.weight", "blk.0.ssm_dt", "mtp.fc.weight", "mm.0.weight"],
    )
    .with_metadata("qwen35moe.attention.head_count_kv", head_counts)
    .open()
    .unwrap();
    assert_eq!(list_tensor_names(&gguf), ["blk.0.ssm_dt.bias"]);
    assert_eq!(gguf.get_integer("qwen35moe.attention.head_count_kv").unwrap(), Some(2));
}

#[test]
fn mistral3_gets_standard_rope_keys() {
    let gguf = build_ollama_file("mistral3", &[])
        .with_metadata("mistral3.rope.scaling.type", to_string_value(""))
        .with_metadata("mistral3.rope.scaling.mscale", Value::F32(2.0))
        .with_metadata("mistral3.rope.scaling.mscale_all_dim", Value::F32(1.0))
        .with_metadata("mistral3.rope.scaling_beta", Value::F32(0.25))
        .open()
        .unwrap();
    let keys = ["rope.scaling.type", "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"];
    assert_eq!(
        keys.map(|key| gguf.get_float(&format!("mistral3.{key}")).unwrap()),
        [None, Some(1.0), Some(0.25)]
    );
    assert_eq!(gguf.get_string("tokenizer.ggml.pre").unwrap(), Some("tekken"));
}

#[test]
fn gemma3_constants_depend_on_layer_count() {
    for (layer_count, expected) in
        [(26, [None, None]), (34, [Some(30.0), Some(8.0)]), (32, [Some(30.0), None])]
    {
        let gguf = build_ollama_file("gemma3", &[])
            .with_metadata("gemma3.block_count", Value::U32(layer_count))
            .with_metadata("gemma3.final_logit_softcapping", Value::F32(30.0))
            .with_metadata("gemma3.rope.global.freq_base", Value::F32(500.0))
            .open()
            .unwrap();
        let get_float = |key: &str| gguf.get_float(&format!("gemma3.{key}")).unwrap();
        assert_eq!(["final_logit_softcapping", "rope.scaling.factor"].map(get_float), expected);
        assert_eq!(
            ["rope.freq_base", "attention.layer_norm_rms_epsilon"].map(get_float),
            [Some(500.0), Some(1e-6)]
        );
    }
}

#[test]
fn template_is_supplied_only_to_ollama_file_without_one() {
    let has_template =
        |builder: GgufBuilder| builder.open().unwrap().get_string(CHAT_TEMPLATE_KEY).unwrap().is_some();
    assert!(has_template(build_ollama_file("llama4", &[])));
    assert!(!has_template(
        build_ollama_file("llama4", &[]).with_metadata("general.name", to_string_value("Base"))
    ));
    assert!(!has_template(build_ollama_file("llama", &[])));
    let gguf = build_ollama_file("gemma4", &[])
        .with_metadata(CHAT_TEMPLATE_KEY, to_string_value("own"))
        .open()
        .unwrap();
    assert_eq!(gguf.get_string(CHAT_TEMPLATE_KEY).unwrap(), Some("own"));
}

#[test]
fn llama3_vocabulary_implies_its_pre_tokenizer() {
    for (last_token, expected) in [("<|eot_id|>", "llama-bpe"), ("word", "default")] {
        let tokens = std::iter::repeat_n("", 128_009).chain([last_token]).map(to_string_value).collect();
        let gguf =
            build_ollama_file("llama", &[]).with_metadata("tokenizer.ggml.tokens", Value::Array(tokens));
        assert_eq!(gguf.open().unwrap().get_string("tokenizer.ggml.pre").unwrap(), Some(expected));
    }
}
