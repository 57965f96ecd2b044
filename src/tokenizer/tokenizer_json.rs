//! Parses a checkpoint's `tokenizer.json`.
//!
//! The `tokenizers` crate's loader is not used: it lets plain text produce control tokens, accepts pipelines
//! whose tokens cannot be mapped to bytes, and panics on some corrupted files.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenizers::PreTokenizerWrapper;

use super::encoder::{EncodingScheme, Merges, SpacePrefix, TokenizerDefinition};
use super::pre_tokenizer;
use super::vocabulary::{METASPACE, TokenEntry, TokenKind};
use crate::gguf::FileError;

/// The maximum number of unassigned ids, so that a corrupted id cannot cause a huge allocation.
const MAX_SKIPPED_IDS: usize = 65_536;
const TEKKEN_VOCAB_SIZE: usize = 1 << 17;

#[derive(Deserialize)]
struct TokenizerJson<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(borrow)]
    model: ModelJson<'a>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

#[derive(Deserialize)]
struct ModelJson<'a> {
    /// Missing in older files, such as GPT-2's.
    #[serde(rename = "type")]
    kind: Option<String>,
    /// Its JSON type depends on `kind`, so it is parsed after `kind` is validated.
    #[serde(borrow)]
    vocab: &'a RawValue,
    merges: Option<Vec<MergeJson>>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum MergeJson {
    Line(String),
    Pair(String, String),
}

/// Parses the contents of a `tokenizer.json`. `path` is used in errors.
pub fn parse_definition(path: &Path, json: &str) -> Result<TokenizerDefinition, FileError> {
    let create_corrupted_error =
        |error| FileError::corrupted(path, format!("its tokenizer is not valid: {error}"));
    let file: TokenizerJson = serde_json::from_str(json).map_err(create_corrupted_error)?;
    let scheme = parse_scheme(&file).map_err(|reason| FileError::unsupported(path, reason))?;
    let pieces = serde_json::from_str(file.model.vocab.get()).map_err(create_corrupted_error)?;
    let tokens = build_tokens(path, pieces, file.added_tokens, file.model.unk_token)?;
    // Mistral Small 3.1 and other Tekken checkpoints were published with another model's pattern.
    let is_tekken =
        tokens.len() == TEKKEN_VOCAB_SIZE && tokens[3].text == "[INST]" && !scheme.has_byte_tokens();
    let scheme = is_tekken.then(|| pre_tokenizer::find_scheme("tekken")).flatten().unwrap_or(scheme);
    let pairs = file.model.merges.into_iter().flatten().map(|merge| match merge {
        MergeJson::Line(line) => parse_merge(path, &line),
        MergeJson::Pair(left, right) => Ok((left, right)),
    });
    Ok(TokenizerDefinition { tokens, merges: Merges::Listed(pairs.collect::<Result<_, _>>()?), scheme })
}

/// Parses a merge in the form `"left right"`.
pub fn parse_merge(path: &Path, line: &str) -> Result<(String, String), FileError> {
    match line.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(FileError::corrupted(path, format!("its tokenizer's merge {line:?} is not a pair"))),
    }
}

fn build_tokens(
    path: &Path,
    pieces: HashMap<String, u32>,
    added_tokens: Vec<AddedToken>,
    unknown_token: Option<String>,
) -> Result<Vec<TokenEntry>, FileError> {
    let ids = pieces.values().chain(added_tokens.iter().map(|token| &token.id));
    let max_id = ids.max().map_or(0, |&id| id as usize);
    if max_id > pieces.len() + added_tokens.len() + MAX_SKIPPED_IDS {
        return Err(FileError::corrupted(
            path,
            format!("its tokenizer's id {max_id} exceeds the token count by more than {MAX_SKIPPED_IDS}"),
        ));
    }
    let mut tokens = vec![TokenEntry::default(); max_id + 1];
    for (text, id) in pieces {
        if tokens[id as usize].kind != TokenKind::Unused {
            return Err(FileError::corrupted(path, format!("its tokenizer assigns id {id} to two tokens")));
        }
        let kind = if unknown_token.as_ref() == Some(&text) { TokenKind::Control } else { TokenKind::Piece };
        tokens[id as usize] = TokenEntry { text, kind, ..TokenEntry::default() };
    }
    for AddedToken { id, content, special, lstrip, rstrip } in added_tokens {
        let kind = if special { TokenKind::Control } else { TokenKind::AddedWord };
        tokens[id as usize] = TokenEntry { text: content, kind, strips_left: lstrip, strips_right: rstrip };
    }
    Ok(tokens)
}

/// On failure, returns the reason for [`FileError::Unsupported`].
fn parse_scheme(file: &TokenizerJson) -> Result<EncodingScheme, String> {
    let model = &file.model;
    let kind = model.kind.as_deref().unwrap_or(if model.merges.is_some() { "BPE" } else { "unnamed" });
    if kind != "BPE" {
        return Err(format!("its tokenizer model is {kind:?}, not BPE"));
    }
    if [&model.continuing_subword_prefix, &model.end_of_word_suffix]
        .into_iter()
        .flatten()
        .any(|affix| !affix.is_empty())
    {
        return Err("its tokenizer uses continuing_subword_prefix or end_of_word_suffix".into());
    }
    let normalizers = flatten_steps(&file.normalizer, "normalizers");
    let pre_tokenizers = flatten_steps(&file.pre_tokenizer, "pretokenizers");
    match pre_tokenizers.split_last() {
        Some((last_step, splitters)) if last_step["type"] == "ByteLevel" => {
            let is_splitter =
                |step: &Value| matches!(step["type"].as_str(), Some("Split" | "Digits" | "Punctuation"));
            ensure_steps_supported("normalizer", &normalizers, |step| step["type"] == "NFC")?;
            ensure_steps_supported("pre-tokenizer", splitters, is_splitter)?;
            ensure_steps_supported("pre-tokenizer", &[last_step], |step| step["add_prefix_space"] == false)?;
            let pre_tokenizer = PreTokenizerWrapper::deserialize(&file.pre_tokenizer)
                .map_err(|error| format!("its pre-tokenizer cannot be built: {error}"))?;
            Ok(EncodingScheme::ByteLevel {
                pre_tokenizer,
                normalizes_nfc: !normalizers.is_empty(),
                ignore_merges: model.ignore_merges,
            })
        }
        _ if model.byte_fallback => {
            Ok(EncodingScheme::SentencePiece { prefix: parse_space_prefix(&normalizers, &pre_tokenizers)? })
        }
        _ => Err("its tokenizer is neither byte-level nor SentencePiece with byte fallback".into()),
    }
}

/// Derives the space prefix rule, which a file expresses either as normalizers or as a `Metaspace`
/// pre-tokenizer.
fn parse_space_prefix(normalizers: &[&Value], pre_tokenizers: &[&Value]) -> Result<SpacePrefix, String> {
    let prepend = json!({"type": "Prepend", "prepend": METASPACE});
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": METASPACE});
    let is_metaspace = |step: &Value| {
        step["type"] == "Metaspace" && step["replacement"] == METASPACE && step["split"] == false
    };
    // Gemma splits at spaces after its normalizer has replaced them all, which has no effect.
    let is_no_op = |step: &Value| step["pattern"] == replace["pattern"] && normalizers.contains(&&replace);
    ensure_steps_supported("normalizer", normalizers, |step| *step == prepend || *step == replace)?;
    ensure_steps_supported("pre-tokenizer", pre_tokenizers, |step| is_metaspace(step) || is_no_op(step))?;
    let metaspace = pre_tokenizers.iter().find(|step| is_metaspace(step));
    Ok(match metaspace.map(|step| step["prepend_scheme"].as_str()) {
        _ if normalizers.contains(&&prepend) => SpacePrefix::Each,
        None | Some(Some("never")) => SpacePrefix::Never,
        Some(Some("first")) => SpacePrefix::FirstUnlessPresent,
        Some(_) => SpacePrefix::EachUnlessPresent,
    })
}

/// Flattens a pipeline `stage`, which is null, one step, or a sequence under `sequence_key`.
fn flatten_steps<'a>(stage: &'a Value, sequence_key: &str) -> Vec<&'a Value> {
    match stage[sequence_key].as_array() {
        Some(sequence) => sequence.iter().flat_map(|step| flatten_steps(step, sequence_key)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn ensure_steps_supported(
    stage: &str,
    steps: &[&Value],
    is_supported: impl Fn(&Value) -> bool,
) -> Result<(), String> {
    match steps.iter().find(|step| !is_supported(step)) {
        // Truncate the JSON, because a step can contain a large table.
        Some(step) => Err(format!("its tokenizer has the {stage} {:.120}", step.to_string())),
        None => Ok(()),
    }
}
