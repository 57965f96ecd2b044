//! Parses a tokenizer from GGUF metadata.

use serde_json::{Map, Value as Json};

use super::encoder::{EncodingScheme, Merges, SpacePrefix, TokenizerDefinition};
use super::vocabulary::{SpecialTokens, TokenEntry, TokenKind, Vocabulary};
use super::{pre_tokenizer, tokenizer_json};
pub use crate::gguf::CHAT_TEMPLATE_KEY;
use crate::gguf::{FileError, Gguf};

pub const TOKENIZER_JSON_KEY: &str = "tokenizer.huggingface.json";
pub const BOS_KEY: &str = "tokenizer.ggml.bos_token_id";
pub const EOS_KEY: &str = "tokenizer.ggml.eos_token_id";
/// An rrmaj-specific key: GGUF has no standard key for a checkpoint's full list of stop tokens.
pub const STOP_TOKENS_KEY: &str = "tokenizer.rrmaj.end_token_ids";
/// An rrmaj-specific key: a JSON object with the checkpoint's other named tokens that its template uses.
pub const NAMED_TOKENS_KEY: &str = "tokenizer.rrmaj.named_tokens";
/// (chat template variable, key of its token id). GGUF misspells "separator".
const TEMPLATE_VARIABLE_KEYS: [(&str, &str); 7] = [
    ("bos_token", BOS_KEY),
    ("eos_token", EOS_KEY),
    ("unk_token", "tokenizer.ggml.unknown_token_id"),
    ("pad_token", "tokenizer.ggml.padding_token_id"),
    ("sep_token", "tokenizer.ggml.seperator_token_id"),
    ("cls_token", "tokenizer.ggml.cls_token_id"),
    ("mask_token", "tokenizer.ggml.mask_token_id"),
];
const PRE_TOKENIZER_KEY: &str = "tokenizer.ggml.pre";
/// The supported pre-tokenizers for which llama.cpp adds a BOS token by default.
const BOS_PRE_TOKENIZERS: [&str; 5] = ["llama-bpe", "llama3", "llama-v3", "tekken", "pixtral"];
/// Ollama's key for the full list of stop tokens.
const EOS_LIST_KEY: &str = "tokenizer.ggml.eos_token_ids";
const EOT_KEY: &str = "tokenizer.ggml.eot_token_id";
const EOM_KEY: &str = "tokenizer.ggml.eom_token_id";
const MODEL_KEY: &str = "tokenizer.ggml.model";
const TOKENS_KEY: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES_KEY: &str = "tokenizer.ggml.token_type";
const SCORES_KEY: &str = "tokenizer.ggml.scores";
const MERGES_KEY: &str = "tokenizer.ggml.merges";

pub fn read_definition(gguf: &Gguf) -> Result<TokenizerDefinition, FileError> {
    if let Some(json) = gguf.get_string(TOKENIZER_JSON_KEY)? {
        return tokenizer_json::parse_definition(gguf.path(), json);
    }
    let (scheme, tokens) = (read_scheme(gguf)?, read_tokens(gguf)?);
    let merges = if gguf.get_string(MODEL_KEY)? == Some("llama") {
        Merges::Scored(require_per_token_values(
            gguf,
            SCORES_KEY,
            gguf.get_floats(SCORES_KEY)?,
            tokens.len(),
        )?)
    } else {
        let merges = require_value(gguf, MERGES_KEY, gguf.get_strings(MERGES_KEY)?)?;
        let pairs = merges.iter().map(|merge| tokenizer_json::parse_merge(gguf.path(), merge));
        Merges::Listed(pairs.collect::<Result<_, _>>()?)
    };
    Ok(TokenizerDefinition { tokens, merges, scheme })
}

/// Checks that the kind of tokenizer in `gguf` is supported, without building its vocabulary.
pub fn validate_scheme(gguf: &Gguf) -> Result<(), FileError> {
    gguf.get_string(TOKENIZER_JSON_KEY)?.map_or_else(|| read_scheme(gguf).map(drop), |_| Ok(()))
}

pub fn read_special_tokens(gguf: &Gguf) -> Result<SpecialTokens, FileError> {
    let read_token_id = |key| Ok::<_, FileError>(gguf.get_integer(key)?.and_then(to_token_id));
    let stop_lists = [gguf.get_integers(STOP_TOKENS_KEY)?, gguf.get_integers(EOS_LIST_KEY)?];
    let stop_tokens = stop_lists.into_iter().flatten().flatten().map(to_token_id);
    // A converted checkpoint has neither key: in transformers, only the template adds a BOS token to a chat.
    let adds_bos_by_default = matches!(gguf.get_string(MODEL_KEY)?, Some("llama" | "gemma4"))
        || gguf.get_string(PRE_TOKENIZER_KEY)?.is_some_and(|name| BOS_PRE_TOKENIZERS.contains(&name));
    Ok(SpecialTokens {
        bos: read_token_id(BOS_KEY)?,
        eos: read_token_id(EOS_KEY)?,
        extra_stop_tokens: stop_tokens
            .chain([read_token_id(EOT_KEY)?, read_token_id(EOM_KEY)?])
            .flatten()
            .collect(),
        add_bos: gguf.get_bool("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos_by_default),
    })
}

/// Returns the chat template's variables for named tokens, such as `pad_token`.
pub fn read_named_tokens(gguf: &Gguf, vocabulary: &Vocabulary) -> Result<Map<String, Json>, FileError> {
    let mut named_tokens: Map<String, Json> =
        serde_json::from_str(gguf.get_string(NAMED_TOKENS_KEY)?.unwrap_or("{}")).map_err(|error| {
            FileError::corrupted(gguf.path(), format!("{NAMED_TOKENS_KEY} is invalid: {error}"))
        })?;
    for (name, key) in TEMPLATE_VARIABLE_KEYS {
        if let Some(id) = gguf.get_integer(key)?.and_then(to_token_id) {
            named_tokens.insert(name.into(), vocabulary.get_token_text(id).into());
        }
    }
    Ok(named_tokens)
}

/// Converters encode a missing token as `u32::MAX`.
fn to_token_id(value: impl TryInto<u32>) -> Option<u32> {
    value.try_into().ok().filter(|&id| id != u32::MAX)
}

fn read_scheme(gguf: &Gguf) -> Result<EncodingScheme, FileError> {
    let create_error = |reason| FileError::unsupported(gguf.path(), reason);
    match require_value(gguf, MODEL_KEY, gguf.get_string(MODEL_KEY)?)? {
        "gpt2" => {
            // Older files lack this key and are rejected: assuming a pre-tokenizer could silently change the tokens.
            let name = gguf.get_string(PRE_TOKENIZER_KEY)?.unwrap_or("default");
            pre_tokenizer::find_scheme(name).ok_or_else(|| {
                let supported = pre_tokenizer::format_supported_names();
                create_error(format!("its pre-tokenizer {name:?} is not one of {supported}"))
            })
        }
        "llama" if gguf.get_bool("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) => {
            Ok(EncodingScheme::SentencePiece { prefix: SpacePrefix::EachUnlessPresent })
        }
        "llama" | "gemma4" => Ok(EncodingScheme::SentencePiece { prefix: SpacePrefix::Never }),
        model_name => Err(create_error(format!(
            "its tokenizer model is {model_name:?}, not gpt2 (byte-level BPE), llama or gemma4 (SentencePiece)"
        ))),
    }
}

fn read_tokens(gguf: &Gguf) -> Result<Vec<TokenEntry>, FileError> {
    let texts = require_value(gguf, TOKENS_KEY, gguf.get_strings(TOKENS_KEY)?)?;
    let types =
        require_per_token_values(gguf, TOKEN_TYPES_KEY, gguf.get_integers(TOKEN_TYPES_KEY)?, texts.len())?;
    // Phi's role markers strip the whitespace after them, which GGUF does not record.
    let is_phi = gguf.get_string("general.architecture")? == Some("phi3");
    let build_token = |(text, token_type): (&&str, _)| {
        let kind = match token_type {
            // NORMAL and BYTE. `Vocabulary::new` distinguishes them by their text.
            1 | 6 => TokenKind::Piece,
            // UNKNOWN and CONTROL.
            2 | 3 => TokenKind::Control,
            4 => TokenKind::AddedWord,
            5 => TokenKind::Unused,
            token_type => {
                return Err(FileError::corrupted(
                    gguf.path(),
                    format!("{TOKEN_TYPES_KEY} contains invalid type {token_type}"),
                ));
            }
        };
        let strips_right = is_phi && text.starts_with("<|") && *text != "<|endoftext|>";
        Ok(TokenEntry { text: text.to_string(), kind, strips_left: false, strips_right })
    };
    texts.iter().zip(types).map(build_token).collect()
}

fn require_value<T>(gguf: &Gguf, key: &str, value: Option<T>) -> Result<T, FileError> {
    value.ok_or_else(|| FileError::corrupted(gguf.path(), format!("it has no {key}")))
}

fn require_per_token_values<T>(
    gguf: &Gguf,
    key: &str,
    values: Option<Vec<T>>,
    token_count: usize,
) -> Result<Vec<T>, FileError> {
    let values = require_value(gguf, key, values)?;
    if values.len() != token_count {
        return Err(FileError::corrupted(
            gguf.path(),
            format!("{key} has {} entries for {token_count} tokens", values.len()),
        ));
    }
    Ok(values)
}
