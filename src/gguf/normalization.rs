//! Translates the files of Ollama's converter to llama.cpp's conventions, in memory. The rules follow the
//! compatibility layer and the model code in Ollama's repository.

use super::value::MetadataValues;
use super::{CHAT_TEMPLATE_KEY, FileError, Gguf};

const ARCHITECTURE_KEY: &str = "general.architecture";
const PRE_TOKENIZER_KEY: &str = "tokenizer.ggml.pre";
/// Ollama stores the vision and audio encoders in the file of the language model.
const ENCODER_PREFIXES: [&str; 4] = ["v.", "a.", "mm.", "model.vision_tower."];
const GEMMA4_TEMPLATE: &str = include_str!("templates/gemma4.jinja");
const MISTRAL_TEMPLATE: &str = include_str!("templates/mistral3.jinja");

/// The differences of one architecture. A key is relative to the architecture's prefix.
struct Rules {
    /// Ollama's value of `general.architecture`, and llama.cpp's.
    architecture: (&'static str, &'static str),
    renamed_keys: &'static [(&'static str, &'static str)],
    renamed_tensor_suffixes: &'static [(&'static str, &'static str)],
    /// Replaces `default`, which the converter writes for a pre-tokenizer that it does not know.
    pre_tokenizer: &'static str,
    /// For a file without one: Ollama keeps the prompt format in a Go template or in its code. It renders chats of text
    /// as the publisher's template does.
    template: &'static str,
    /// Runs last. Its second parameter is llama.cpp's architecture name.
    fix_metadata: fn(&mut Gguf, &str) -> Result<(), FileError>,
}

const LLAMA4: Rules = Rules {
    architecture: ("llama4", "llama4"),
    renamed_keys: &[],
    renamed_tensor_suffixes: &[],
    pre_tokenizer: "llama4",
    template: include_str!("templates/llama4.jinja"),
    fix_metadata: |_, _| Ok(()),
};
const QWEN35: Rules = Rules {
    architecture: ("qwen35", "qwen35"),
    renamed_keys: &[],
    renamed_tensor_suffixes: &[(".ssm_dt", ".ssm_dt.bias")],
    pre_tokenizer: "qwen35",
    template: include_str!("templates/qwen35.jinja"),
    fix_metadata: fix_qwen35,
};
const RULES: [Rules; 7] = [
    LLAMA4,
    QWEN35,
    Rules { architecture: ("qwen35moe", "qwen35moe"), ..QWEN35 },
    Rules {
        architecture: ("mistral3", "mistral3"),
        renamed_keys: &[
            ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
            ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
            // Keys are renamed in alphabetical order, so `mscale_all_dim` takes precedence.
            ("rope.scaling.mscale", "rope.scaling.yarn_log_multiplier"),
            ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
            ("rope.scaling_beta", "attention.temperature_scale"),
        ],
        pre_tokenizer: "tekken",
        template: MISTRAL_TEMPLATE,
        ..LLAMA4
    },
    Rules {
        architecture: ("gemma3", "gemma3"),
        renamed_keys: &[
            ("rope.global.freq_base", "rope.freq_base"),
            ("rope.local.freq_base", "rope.freq_base_swa"),
        ],
        renamed_tensor_suffixes: &[],
        pre_tokenizer: "default",
        template: include_str!("templates/gemma3.jinja"),
        fix_metadata: fix_gemma3,
    },
    Rules {
        architecture: ("gemma4", "gemma4"),
        renamed_keys: &[],
        renamed_tensor_suffixes: &[(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")],
        pre_tokenizer: "gemma4",
        template: GEMMA4_TEMPLATE,
        fix_metadata: fix_gemma4,
    },
    Rules {
        architecture: ("gptoss", "gpt-oss"),
        renamed_keys: &[],
        renamed_tensor_suffixes: &[
            (".attn_out.weight", ".attn_output.weight"),
            (".attn_out.bias", ".attn_output.bias"),
            (".attn_sinks", ".attn_sinks.weight"),
            (".ffn_norm.weight", ".post_attention_norm.weight"),
        ],
        pre_tokenizer: "gpt-4o",
        template: include_str!("templates/gpt-oss.jinja"),
        fix_metadata: fix_gpt_oss,
    },
];

impl Gguf {
    pub(super) fn normalize(&mut self) -> Result<(), FileError> {
        // llama.cpp's converter may write the name of one of llama.cpp's built-in formats in place of a template.
        if matches!(self.get_string(CHAT_TEMPLATE_KEY), Ok(Some("mistral-v7-tekken"))) {
            self.set_value(CHAT_TEMPLATE_KEY, MISTRAL_TEMPLATE);
        }
        let architecture = self.get_string(ARCHITECTURE_KEY).unwrap_or_default().unwrap_or_default();
        if architecture == "llama" && self.lacks_pre_tokenizer() && self.has_llama3_vocabulary() {
            self.set_value(PRE_TOKENIZER_KEY, "llama-bpe");
            return Ok(());
        }
        let is_match = |rules: &&Rules| <[&str; 2]>::from(rules.architecture).contains(&architecture);
        let Some(rules) = RULES.iter().find(is_match) else { return Ok(()) };
        // Unlike llama.cpp's converter, Ollama's writes no name, and scores for every kind of vocabulary.
        let is_from_ollama = architecture != rules.architecture.1
            || self.tensors.keys().any(|name| is_encoder_tensor(name))
            || (["tokenizer.ggml.scores", PRE_TOKENIZER_KEY]
                .iter()
                .all(|&key| self.metadata.contains_key(key))
                && !self.metadata.contains_key("general.name"));
        if is_from_ollama { self.apply_rules(rules) } else { Ok(()) }
    }

    fn apply_rules(&mut self, rules: &Rules) -> Result<(), FileError> {
        let (ollama_name, architecture) = rules.architecture;
        let prefix = format!("{ollama_name}.");
        for (key, values) in std::mem::take(&mut self.metadata) {
            let Some(key) = key.strip_prefix(&prefix) else {
                self.metadata.insert(key, values);
                continue;
            };
            let key = rules
                .renamed_keys
                .iter()
                .find(|(old_key, _)| *old_key == key)
                .map_or(key, |(_, new_key)| new_key);
            // The converter writes an empty string for a setting that the model does not have.
            if values.to_strings() != Some(vec![""]) {
                self.metadata.insert(format!("{architecture}.{key}"), values);
            }
        }
        self.set_value(ARCHITECTURE_KEY, architecture);
        self.set_default(CHAT_TEMPLATE_KEY, rules.template);
        if self.lacks_pre_tokenizer() {
            self.set_value(PRE_TOKENIZER_KEY, rules.pre_tokenizer);
        }

        // `mtp.` is a draft head for speculative decoding.
        let mut tensors = Vec::from_iter(std::mem::take(&mut self.tensors).into_values());
        tensors.retain(|tensor| !is_encoder_tensor(&tensor.name) && !tensor.name.starts_with("mtp."));
        for tensor in &mut tensors {
            for (old_suffix, new_suffix) in rules.renamed_tensor_suffixes {
                if let Some(stem) = tensor.name.strip_suffix(old_suffix) {
                    tensor.name = format!("{stem}{new_suffix}");
                }
            }
        }
        self.add_tensors(tensors)?;
        (rules.fix_metadata)(self, architecture)
    }

    fn lacks_pre_tokenizer(&self) -> bool {
        matches!(self.get_string(PRE_TOKENIZER_KEY), Ok(None | Some("" | "default")))
    }

    fn has_llama3_vocabulary(&self) -> bool {
        let tokens = self.get_strings("tokenizer.ggml.tokens").unwrap_or_default().unwrap_or_default();
        tokens.get(128_009) == Some(&"<|eot_id|>")
    }

    fn set_value(&mut self, key: &str, value: impl Into<MetadataValues>) {
        self.metadata.insert(key.into(), value.into());
    }

    fn set_default(&mut self, key: &str, value: impl Into<MetadataValues>) {
        self.metadata.entry(key.into()).or_insert_with(|| value.into());
    }
}

fn is_encoder_tensor(name: &str) -> bool {
    ENCODER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The files omit constants that Ollama's model code supplied, and that code identifies a size by its layer count.
fn fix_gemma3(gguf: &mut Gguf, _: &str) -> Result<(), FileError> {
    gguf.set_default("gemma3.attention.layer_norm_rms_epsilon", 1e-6);
    gguf.set_default("gemma3.rope.freq_base", 1e6);
    gguf.set_default("tokenizer.ggml.add_space_prefix", 0_i64);
    match gguf.get_integer("gemma3.block_count")? {
        // The file of the 1B model has a soft cap, but the model does not.
        Some(26) => drop(gguf.metadata.remove("gemma3.final_logit_softcapping")),
        Some(34 | 48 | 62) => {
            gguf.set_value("gemma3.rope.scaling.type", "linear");
            gguf.set_value("gemma3.rope.scaling.factor", 8.0);
        }
        _ => {}
    }
    Ok(())
}

fn fix_gemma4(gguf: &mut Gguf, _: &str) -> Result<(), FileError> {
    // The scores are placeholders: the vocabulary is defined by its merges.
    if gguf.get_string("tokenizer.ggml.model")? == Some("llama") {
        gguf.set_value("tokenizer.ggml.model", "gemma4");
    }
    // Only the small models, E2B and E4B, have per-layer embeddings.
    if gguf.get_string(CHAT_TEMPLATE_KEY)? == Some(GEMMA4_TEMPLATE)
        && gguf.get_tensor("per_layer_token_embd.weight").is_none()
    {
        gguf.set_value(CHAT_TEMPLATE_KEY, &*format!("{{%- set is_large_model = true %}}{GEMMA4_TEMPLATE}"));
    }
    Ok(())
}

fn fix_gpt_oss(gguf: &mut Gguf, _: &str) -> Result<(), FileError> {
    if gguf.get_tensor("blk.0.ffn_gate_up_exps.weight").is_some() {
        let reason = "it has the interleaved experts of Ollama's first gpt-oss files; pull it again";
        return Err(FileError::unsupported(gguf.path(), reason));
    }
    gguf.set_default("gpt-oss.rope.scaling.type", "yarn");
    gguf.set_value(PRE_TOKENIZER_KEY, "gpt-4o");
    if let Some(&size) = gguf.get_tensor("blk.0.ffn_gate_exps.weight").and_then(|tensor| tensor.shape.get(1))
    {
        gguf.set_default("gpt-oss.expert_feed_forward_length", size as i64);
    }
    Ok(())
}

fn fix_qwen35(gguf: &mut Gguf, architecture: &str) -> Result<(), FileError> {
    if gguf.get_bool(&format!("{architecture}.ssm.v_head_reordered"))? == Some(false) {
        return Err(FileError::unsupported(gguf.path(), "its value heads are not in llama.cpp's order"));
    }
    // The list has one count per layer, with 0 for a recurrent layer.
    let key = format!("{architecture}.attention.head_count_kv");
    if let Some(max_count) = gguf.get_integers(&key)?.into_iter().flatten().max() {
        gguf.set_value(&key, max_count);
    }
    Ok(())
}
