//! The byte-level pre-tokenizers, which split text into words, selected by their GGUF name.

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

use super::encoder::EncodingScheme;

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// An optional space or punctuation character before a word.
const WORD_PREFIX: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPERCASE: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWERCASE: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const WHITESPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
enum PreTokenizerKind {
    Gpt2,
    Neox,
    SmolLm,
    Llama3,
    Qwen2,
    Qwen35,
    Tekken,
    Gpt4o,
}

/// The supported values of `tokenizer.ggml.pre`. SmolLM3 uses `smaug-bpe`, Granite 3 `refact`, Phi-4 and Granite 4
/// `dbrx`, and Phi-4-mini and gpt-oss `gpt-4o`.
const PRE_TOKENIZER_NAMES: [(&str, PreTokenizerKind); 18] = [
    ("gpt-2", PreTokenizerKind::Gpt2),
    ("phi-2", PreTokenizerKind::Gpt2),
    ("mpt", PreTokenizerKind::Neox),
    ("smollm", PreTokenizerKind::SmolLm),
    ("starcoder", PreTokenizerKind::SmolLm),
    ("refact", PreTokenizerKind::SmolLm),
    ("llama-bpe", PreTokenizerKind::Llama3),
    ("llama3", PreTokenizerKind::Llama3),
    ("llama-v3", PreTokenizerKind::Llama3),
    ("smaug-bpe", PreTokenizerKind::Llama3),
    ("dbrx", PreTokenizerKind::Llama3),
    ("qwen2", PreTokenizerKind::Qwen2),
    ("deepseek-r1-qwen", PreTokenizerKind::Qwen2),
    ("qwen35", PreTokenizerKind::Qwen35),
    ("tekken", PreTokenizerKind::Tekken),
    ("pixtral", PreTokenizerKind::Tekken),
    ("gpt-4o", PreTokenizerKind::Gpt4o),
    ("llama4", PreTokenizerKind::Gpt4o),
];

pub fn format_supported_names() -> String {
    PRE_TOKENIZER_NAMES.map(|(name, _)| name).join(", ")
}

pub fn find_scheme(name: &str) -> Option<EncodingScheme> {
    let &(_, kind) = PRE_TOKENIZER_NAMES.iter().find(|(supported_name, _)| *supported_name == name)?;
    let steps = match kind {
        PreTokenizerKind::Gpt2 | PreTokenizerKind::Neox => vec![build_gpt2_splitter()],
        PreTokenizerKind::SmolLm => vec![Digits::new(true).into(), build_gpt2_splitter()],
        PreTokenizerKind::Llama3 => build_letter_splitter(r"\p{L}", 3),
        PreTokenizerKind::Qwen2 => build_letter_splitter(r"\p{L}", 1),
        PreTokenizerKind::Qwen35 => build_letter_splitter(r"\p{L}\p{M}", 1),
        PreTokenizerKind::Tekken => build_case_splitter("", 1),
        PreTokenizerKind::Gpt4o => build_case_splitter(&format!("{CONTRACTION}?"), 3),
    };
    Some(EncodingScheme::ByteLevel {
        pre_tokenizer: Sequence::new(steps).into(),
        normalizes_nfc: matches!(
            kind,
            PreTokenizerKind::Neox | PreTokenizerKind::Qwen2 | PreTokenizerKind::Qwen35
        ),
        ignore_merges: matches!(
            kind,
            PreTokenizerKind::Llama3 | PreTokenizerKind::Tekken | PreTokenizerKind::Gpt4o
        ),
    })
}

fn build_gpt2_splitter() -> PreTokenizerWrapper {
    ByteLevel::default().add_prefix_space(false).into()
}

/// Splits text into runs of the character classes `letters` and groups of up to `max_digits` digits.
fn build_letter_splitter(letters: &str, max_digits: usize) -> Vec<PreTokenizerWrapper> {
    build_regex_splitter(format!(
        r"{CONTRACTION}|{WORD_PREFIX}[{letters}]+|\p{{N}}{{1,{max_digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{WHITESPACE}"
    ))
}

/// Like [`build_letter_splitter`], but also splits between a lowercase and an uppercase letter.
fn build_case_splitter(suffix_pattern: &str, max_digits: usize) -> Vec<PreTokenizerWrapper> {
    let word_pattern = format!(
        "{WORD_PREFIX}{UPPERCASE}*{LOWERCASE}+{suffix_pattern}|{WORD_PREFIX}{UPPERCASE}+{LOWERCASE}*{suffix_pattern}"
    );
    build_regex_splitter(format!(
        r"{word_pattern}|\p{{N}}{{1,{max_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITESPACE}"
    ))
}

fn build_regex_splitter(pattern: String) -> Vec<PreTokenizerWrapper> {
    let split = Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false)
        .expect("the built-in patterns are valid");
    vec![split.into(), ByteLevel::default().add_prefix_space(false).use_regex(false).into()]
}
