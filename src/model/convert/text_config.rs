//! Reads the text model's keys from `config.json`, and rejects unsupported model types and features.

use std::num::NonZeroU32;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::model_type::{MODEL_TYPES, ModelType, Variant, WRAPPER_TYPES};
use crate::backend::Activation;
use crate::gguf::FileError;

pub type JsonObject = serde_json::Map<String, Value>;
/// GGUF metadata as (key without the architecture prefix, value).
pub type MetadataEntries = Vec<(&'static str, candle_core::quantized::gguf_file::Value)>;

/// Keys that enable a feature unless they are null or false, with the error's reason. A model type that lists such a
/// key in `copied_keys` supports it.
const UNSUPPORTED_KEYS: [(&str, &str); 3] = [
    ("attn_logit_softcapping", "it soft-caps attention scores"),
    ("final_logit_softcapping", "it soft-caps logits"),
    ("use_bidirectional_attention", "it is an embedding model"),
];

/// Parses the file at `path` as a JSON object.
pub fn read_json_object(path: &Path) -> Result<JsonObject, FileError> {
    let text = crate::util::fs::read_text_file(path).map_err(|cause| FileError::from_io(path, cause))?;
    serde_json::from_str(&text).map_err(|cause| FileError::corrupted(path, cause.to_string()))
}

/// Deserializes `object` into a `T`. `path` is used in errors.
pub fn deserialize_object<T: DeserializeOwned>(path: &Path, object: &JsonObject) -> Result<T, FileError> {
    T::deserialize(object).map_err(|cause| FileError::corrupted(path, cause.to_string()))
}

pub struct TextConfig<'a> {
    pub path: &'a Path,
    pub model_type: &'static ModelType,
    /// The text model's keys, merged over the top-level keys and the defaults.
    object: JsonObject,
}

impl<'a> TextConfig<'a> {
    pub fn from_file(path: &'a Path) -> Result<Self, FileError> {
        let mut file_config = read_json_object(path)?;
        let model_type =
            find_model_type(&file_config).map_err(|reason| FileError::unsupported(path, reason))?;
        let mut object = parse_table_entry(model_type.default_config);
        let text_config = file_config.remove("text_config");
        object.extend(file_config);
        if let Some(Value::Object(mut text_config)) = text_config {
            // The wrapper owns the output head, so it may tie that although its text model does not.
            if object.get("tie_word_embeddings") == Some(&Value::Bool(true)) {
                text_config.remove("tie_word_embeddings");
            }
            object.extend(text_config);
        }
        let config = Self { path, model_type, object };
        config.validate_features().map_err(|reason| FileError::unsupported(path, reason))?;
        Ok(config)
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, FileError> {
        deserialize_object(self.path, &self.object)
    }

    /// Returns the value of `key`, unless it is null.
    pub fn get_value(&self, key: &str) -> Option<&Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    /// Unwraps `size`, the value of `key`.
    pub fn require_size(&self, size: Option<NonZeroU32>, key: &str) -> Result<usize, FileError> {
        size.map(|size| size.get() as usize)
            .ok_or_else(|| FileError::corrupted(self.path, format!("it has no {key}")))
    }

    /// Returns the error's reason if a setting that GGUF does not record differs from the decoder's behavior.
    fn validate_features(&self) -> Result<(), String> {
        let model_type = self.model_type;
        for (key, reason) in UNSUPPORTED_KEYS {
            // "vision" affects only image tokens.
            if self.get_value(key).is_some_and(|value| *value != false && *value != "vision")
                && !model_type.copied_keys.iter().any(|&(copied_key, _)| copied_key == key)
            {
                return Err(format!("{reason} ({key})"));
            }
        }
        for (key, expected) in parse_table_entry(model_type.fixed_config) {
            let is_expected = |value: &Value| {
                *value == expected || value.as_f64().is_some_and(|number| expected.as_f64() == Some(number))
            };
            if let Some(value) = self.get_value(&key).filter(|value| !is_expected(value)) {
                return Err(format!("its {key} is {value}, not {expected}"));
            }
        }
        let (key, expected) = match model_type.architecture.activation {
            Activation::Silu | Activation::ClampedSilu => ("hidden_act", "silu"),
            Activation::Gelu => ("hidden_activation", "gelu_pytorch_tanh"),
        };
        if let Some(activation) = self.get_value(key).and_then(Value::as_str).filter(|name| *name != expected)
        {
            return Err(format!("its activation is {activation}, not {expected}"));
        }
        let Some(quantization) = self.get_value("quantization_config") else { return Ok(()) };
        let has_format =
            |key, expected: &str| quantization[key].as_str().is_none_or(|format| format == expected);
        match quantization["quant_method"].as_str().unwrap_or("an unknown format") {
            "fp8" if has_format("fmt", "e4m3") && has_format("scale_fmt", "float") => Ok(()),
            "mxfp4" if model_type.variant == Variant::GptOss => Ok(()),
            method => Err(format!(
                "its weights are already quantized with {method}, but only FP8 E4M3 with float scales and gpt-oss's MXFP4 can be converted"
            )),
        }
    }
}

fn parse_table_entry(json: &str) -> JsonObject {
    serde_json::from_str(json).expect("the model type table has valid JSON")
}

/// Returns the text model's type, or the error's reason.
fn find_model_type(config: &JsonObject) -> Result<&'static ModelType, String> {
    let mut name = config
        .get("model_type")
        .and_then(Value::as_str)
        .ok_or("it has no model_type, so it is not from transformers")?;
    if let Some((_, default_name)) = WRAPPER_TYPES.into_iter().find(|&(wrapper, _)| wrapper == name) {
        let text_name = config.get("text_config").and_then(|text_config| text_config["model_type"].as_str());
        name = text_name.filter(|&text_name| text_name != name).unwrap_or(default_name);
    }
    let Some(model_type) = MODEL_TYPES.iter().find(|model_type| model_type.name == name) else {
        let supported = MODEL_TYPES.map(|model_type| model_type.name).join(", ");
        return Err(format!("its architecture is {name}, not one of {supported}"));
    };
    match config.get("architectures").and_then(|classes| classes[0].as_str()) {
        Some(class) if !class.ends_with("ForCausalLM") && !class.ends_with("ForConditionalGeneration") => {
            Err(format!("it is a {class}, which does not generate text"))
        }
        _ => Ok(model_type),
    }
}
