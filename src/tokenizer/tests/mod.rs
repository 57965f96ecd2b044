//! Test support: builds tiny vocabularies and loads them from GGUF files.

mod chat;
mod families;
mod files;
mod response_format;
mod text;

use candle_core::quantized::gguf_file::{self, Value};
use fastrand::Rng;

pub use response_format::{HARMONY, THINK_PREFILL, load_chat_model, load_model_without_byte};

use super::{Tokenizer, gguf_metadata};
use crate::gguf::{FileError, Gguf};

// The values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                      {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// The byte-level merges. Some lead to `<think>`, to test that merging cannot produce a marker.
const MERGES: [&str; 16] = [
    "h e", "Ġ t", "Ġt he", "Ċ Ċ", "1 2", "12 3", "123 4", "Ã ©", "a B", "' s", "he 's", "t h", "th i",
    "thi n", "thin k", "< think",
];

/// Builds the tokenizer metadata of a GGUF file.
#[derive(Clone)]
struct TokenizerBuilder {
    tokens: Vec<(String, i32)>,
    entries: Vec<(String, Value)>,
}

impl TokenizerBuilder {
    /// Ids 0..256 are the single bytes, followed by the merged pieces and the added tokens.
    fn new_byte_level(pre_tokenizer: &str) -> Self {
        let pieces = (0..=255)
            .map(encode_alphabet_char)
            .map(String::from)
            .chain(MERGES.map(|merge| merge.replace(' ', "")));
        let merges = MERGES.into_iter().chain(["<think >"]);
        Self { tokens: pieces.map(|piece| (piece, NORMAL)).collect(), entries: Vec::new() }
            .with_tokens(CONTROL, &["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "[INST]"])
            .with_tokens(USER_DEFINED, &["<think>", "</think>", "    "])
            .with_metadata("tokenizer.ggml.model", to_string_value("gpt2"))
            .with_metadata("tokenizer.ggml.pre", to_string_value(pre_tokenizer))
            .with_metadata("tokenizer.ggml.merges", Value::Array(merges.map(to_string_value).collect()))
            .with_template(CHATML)
    }

    /// Pieces with lower ids have higher scores.
    fn new_sentence_piece() -> Self {
        let builder = Self {
            tokens: (0..=255).map(|byte| (format!("<0x{byte:02X}>"), BYTE)).collect(),
            entries: Vec::new(),
        }
        .with_tokens(UNKNOWN, &["<unk>"])
        .with_tokens(CONTROL, &["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]"])
        .with_tokens(USER_DEFINED, &["<think>", "</think>"])
        .with_tokens(NORMAL, &["he", "▁t", "▁the", "th", "▁▁", "<s", "▁", "t", "h", "e", "é", "s", "<", ">"]);
        let scores = (0..builder.tokens.len()).map(|id| Value::F32(-(id as f32))).collect();
        builder
            .with_metadata("tokenizer.ggml.model", to_string_value("llama"))
            .with_metadata("tokenizer.ggml.scores", Value::Array(scores))
            .with_template(CHATML)
    }

    fn with_tokens(mut self, token_type: i32, texts: &[&str]) -> Self {
        self.tokens.extend(texts.iter().map(|text| (text.to_string(), token_type)));
        self
    }

    fn without_key(mut self, key: &str) -> Self {
        self.entries.retain(|(existing, _)| existing != key);
        self
    }

    fn with_metadata(self, key: &str, value: Value) -> Self {
        let mut builder = self.without_key(key);
        builder.entries.push((key.into(), value));
        builder
    }

    fn with_template(self, source: &str) -> Self {
        self.with_metadata(gguf_metadata::CHAT_TEMPLATE_KEY, to_string_value(source))
    }

    /// Sets `key` to the id of the token with this `text`.
    fn with_special_token(self, key: &str, text: &str) -> Self {
        let id = self.get_token_id(text);
        self.with_metadata(key, Value::U32(id))
    }

    fn get_token_id(&self, text: &str) -> u32 {
        self.tokens.iter().position(|(existing, _)| existing == text).expect(text) as u32
    }

    /// Joins the token texts of `ids` with spaces.
    fn format_tokens(&self, ids: &[u32]) -> String {
        ids.iter().map(|&id| self.tokens[id as usize].0.as_str()).collect::<Vec<_>>().join(" ")
    }

    fn try_load(&self) -> Result<Tokenizer, FileError> {
        let (texts, types) = self
            .tokens
            .iter()
            .map(|(text, token_type)| (to_string_value(text), Value::I32(*token_type)))
            .unzip();
        let lists = [("tokenizer.ggml.tokens", texts), ("tokenizer.ggml.token_type", types)];
        let mut entries = self.entries.clone();
        entries.extend(lists.map(|(key, list)| (key.to_owned(), Value::Array(list))));
        load_tokenizer(&entries)
    }

    fn load(&self) -> Tokenizer {
        self.try_load().unwrap()
    }
}

fn load_tokenizer(entries: &[(String, Value)]) -> Result<Tokenizer, FileError> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    let entries: Vec<_> = entries.iter().map(|(key, value)| (key.as_str(), value)).collect();
    gguf_file::write(&mut bytes, &entries, &[]).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes.into_inner()).unwrap();
    Tokenizer::from_gguf(&Gguf::open(file.path())?)
}

fn to_string_value(value: &str) -> Value {
    Value::String(value.into())
}

/// Maps `byte` to its character in the byte-level alphabet.
fn encode_alphabet_char(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7f..=0xa0 => code - 0x7f + 0x121,
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).unwrap()
}

/// Concatenates random words, markers, marker fragments and arbitrary characters.
fn generate_random_text(rng: &mut Rng) -> String {
    const FRAGMENTS: [&str; 28] = [
        " the",
        "he's",
        " ",
        "     ",
        "\n",
        "\r\n",
        "1234",
        "é",
        "e\u{301}",
        "日本",
        "🙂",
        "▁",
        "<0x41>",
        "\u{f0000}",
        "<|im_end|>",
        "<|im_start|>",
        "<s>",
        "</s>",
        "<think>",
        "</think>",
        "[INST]",
        "<unk>",
        "<|im_",
        "end|>",
        "<",
        ">",
        "think",
        "im_end",
    ];
    let generate_fragment = |rng: &mut Rng| match rng.u8(..8) {
        0 => rng.char(..).to_string(),
        1 => rng.char('\0'..'\u{180}').to_string(),
        _ => FRAGMENTS[rng.usize(..FRAGMENTS.len())].to_owned(),
    };
    (0..rng.usize(..7)).map(|_| generate_fragment(rng)).collect()
}
