//! Locating the weights of files that lack a tensor.

use super::StoredWeights;
use crate::backend::BatchLimits;
use crate::gguf::FileError;
use crate::gguf::test_support::{assert_corrupted, open_fixture_without_tensor};
use crate::model::ModelConfig;

fn locate_weights_without_tensor(fixture_name: &str, tensor_name: &str) -> Result<(), FileError> {
    let gguf = open_fixture_without_tensor(fixture_name, tensor_name);
    let config = ModelConfig::from_gguf(&gguf)?;
    let limits = BatchLimits { target_rows: 1, max_rows: 1, max_logits: 1, max_draft_step_rows: 0 };
    StoredWeights::from_gguf(&gguf, &config, config.get_all_layers(), limits).map(drop)
}

#[test]
fn tensor_that_only_some_architectures_have_is_required_in_those() {
    let cases = [
        ("qwen3", "blk.1.attn_q_norm.weight"),
        ("qwen3-moe", "blk.0.attn_k_norm.weight"),
        ("gemma3", "blk.1.post_attention_norm.weight"),
        ("gemma4-moe", "blk.0.post_ffw_norm.weight"),
        ("gemma4-31b", "blk.0.attn_v.weight"),
        ("gemma4-e2b", "blk.3.attn_q_norm.weight"),
        ("gemma4-e2b", "rope_freqs.weight"),
        ("gpt-oss", "blk.0.attn_sinks.weight"),
        ("gpt-oss", "blk.0.attn_k.bias"),
        ("gpt-oss", "blk.1.ffn_gate_inp.bias"),
        ("gpt-oss", "blk.1.ffn_down_exps.bias"),
        ("gpt-oss", "output.weight"),
    ];
    for (fixture_name, tensor_name) in cases {
        assert_corrupted(
            locate_weights_without_tensor(fixture_name, tensor_name),
            &format!("has no tensor {tensor_name}"),
        );
    }
}

#[test]
fn layer_that_shares_keys_and_values_may_omit_their_tensors() {
    for module in ["attn_k", "attn_k_norm", "attn_v"] {
        locate_weights_without_tensor("gemma4-e2b", &format!("blk.3.{module}.weight")).unwrap();
    }
}
