//! Classifies the tokens of a vocabulary and maps their ids to bytes.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use xxhash_rust::xxh3::Xxh3;

use super::encoder::EncodingScheme;

/// SentencePiece's replacement for a space (U+2581).
pub const METASPACE: &str = "▁";

/// Twice the length of the longest token in any supported model. It bounds the matching cost per character.
const MAX_TOKEN_BYTES: usize = 2048;

/// Control tokens that end a turn or a text in some model family. Model files often declare only one.
/// `<|assistant|>` is a stop token of Phi-3.
const KNOWN_STOP_TOKENS: [&str; 16] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eom|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|assistant|>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "</s>",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TokenKind {
    /// A BPE token. Its text is in the scheme's alphabet.
    Piece,
    /// A SentencePiece byte-fallback token, such as `<0x0A>`.
    Byte,
    /// An added plain-text token, such as a run of spaces. It is matched before BPE.
    AddedWord,
    /// An added tag that decodes to its text, such as `<think>`. Plain text never encodes to it.
    Marker,
    /// A special token that ends a response and decodes to nothing. Plain text never encodes to it.
    Control,
    /// Padding, or an unassigned id.
    #[default]
    Unused,
}

/// One vocabulary entry, as the model file defines it.
#[derive(Clone, Debug, Default)]
pub struct TokenEntry {
    pub text: String,
    pub kind: TokenKind,
    /// Whether an added token strips the whitespace before it (left) and after it (right).
    pub strips_left: bool,
    pub strips_right: bool,
}

/// The special token ids that the model file declares.
#[derive(Default)]
pub struct SpecialTokens {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// Stop tokens other than `eos`.
    pub extra_stop_tokens: Vec<u32>,
    pub add_bos: bool,
}

pub struct Vocabulary {
    tokens: Vec<TokenEntry>,
    /// Token `i` decodes to `bytes[offsets[i]..offsets[i + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    stop_tokens: Vec<u32>,
    /// The BOS and stop tokens that the model file declares.
    declared_tokens: Vec<u32>,
    fingerprint: u64,
}

impl Vocabulary {
    /// Computes each token's kind and bytes. On failure, returns the reason for `FileError::Corrupted`.
    pub fn new(
        mut tokens: Vec<TokenEntry>,
        scheme: &EncodingScheme,
        special_tokens: &SpecialTokens,
    ) -> Result<Self, String> {
        let mut stop_tokens: Vec<u32> =
            special_tokens.eos.iter().chain(&special_tokens.extra_stop_tokens).copied().collect();
        let token_count = tokens.len();
        let declared_tokens = Vec::from_iter(stop_tokens.iter().copied().chain(special_tokens.bos));
        for &id in &declared_tokens {
            let format_range_error =
                || format!("special token id {id} is out of range (vocab_size = {token_count})");
            tokens.get_mut(id as usize).ok_or_else(format_range_error)?.kind = TokenKind::Control;
        }
        for (id, token) in (0..).zip(&mut tokens) {
            if token.text.len() > MAX_TOKEN_BYTES {
                return Err(format!("token {id} is longer than {MAX_TOKEN_BYTES} bytes"));
            }
            token.kind = classify_token(id, token, scheme);
            // Check the kind too: in Qwen and Gemma, `</s>` is an ordinary HTML tag.
            if token.kind == TokenKind::Control && KNOWN_STOP_TOKENS.contains(&token.text.as_str()) {
                stop_tokens.push(id);
            }
        }
        if !tokens.iter().any(|token| token.kind == TokenKind::Piece) {
            return Err("its vocabulary has no text tokens".into());
        }
        while tokens.pop_if(|token| token.kind == TokenKind::Unused).is_some() {}

        let (bytes, offsets) = decode_tokens(&tokens, scheme);
        let mut vocabulary = Self { tokens, bytes, offsets, stop_tokens, declared_tokens, fingerprint: 0 };
        vocabulary.fingerprint = vocabulary.compute_fingerprint();
        Ok(vocabulary)
    }

    /// Makes `control_tokens` the only control tokens, and every other special token a marker. The fingerprint
    /// is unchanged, because it describes the vocabulary without a template.
    pub fn set_control_tokens(&mut self, control_tokens: &BTreeSet<u32>, scheme: &EncodingScheme) {
        for (id, token) in (0..).zip(&mut self.tokens) {
            if matches!(token.kind, TokenKind::Control | TokenKind::Marker) {
                token.kind =
                    if control_tokens.contains(&id) { TokenKind::Control } else { TokenKind::Marker };
            }
        }
        self.stop_tokens.retain(|id| control_tokens.contains(id));
        (self.bytes, self.offsets) = decode_tokens(&self.tokens, scheme);
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn iter_tokens(&self) -> impl Iterator<Item = (u32, &TokenEntry)> {
        (0..).zip(&self.tokens)
    }

    pub fn get_token_bytes(&self, id: u32) -> &[u8] {
        match self.offsets.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn get_token_text(&self, id: u32) -> &str {
        self.tokens
            .get(id as usize)
            .filter(|token| token.kind != TokenKind::Unused)
            .map_or("", |token| &token.text)
    }

    /// Returns a text token's bytes, or the text of a control token.
    pub fn get_display_bytes(&self, id: u32) -> &[u8] {
        match self.get_token_bytes(id) {
            [] => self.get_token_text(id).as_bytes(),
            bytes => bytes,
        }
    }

    pub fn is_stop_token(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id)
    }

    pub fn is_declared_token(&self, id: u32) -> bool {
        self.declared_tokens.contains(&id)
    }

    /// Whether plain text can encode to `id`.
    pub fn is_text_token(&self, id: u32) -> bool {
        let kind = self.tokens.get(id as usize).map(|token| token.kind);
        matches!(kind, Some(TokenKind::Piece | TokenKind::Byte | TokenKind::AddedWord))
    }

    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn compute_fingerprint(&self) -> u64 {
        let mut hasher = Xxh3::new();
        for (id, token) in self.iter_tokens() {
            let display_bytes = self.get_display_bytes(id);
            hasher.update(&[u8::from(token.kind == TokenKind::Control)]);
            hasher.update(&(display_bytes.len() as u32).to_le_bytes());
            hasher.update(display_bytes);
        }
        hasher.digest()
    }
}

/// Determines a token's kind. Its text overrides the declared kind, on which converters disagree.
fn classify_token(id: u32, token: &TokenEntry, scheme: &EncodingScheme) -> TokenKind {
    let text = token.text.as_str();
    let strip_delimiters =
        |open, close| text.strip_prefix(open).and_then(|rest: &str| rest.strip_suffix(close));
    let is_tag =
        |open, close| strip_delimiters(open, close).is_some_and(|name| name.contains(char::is_alphanumeric));
    let is_control = is_tag("<|", "|>")
        || is_tag("<｜", "｜>")
        || is_tag("<unused", ">")
        || matches!(text, "<start_of_turn>" | "<end_of_turn>" | "<|\"|>");
    match token.kind {
        _ if text.is_empty()
            || strip_delimiters("[PAD", "]").is_some_and(|digits| digits.parse() == Ok(id)) =>
        {
            TokenKind::Unused
        }
        _ if is_control => TokenKind::Control,
        TokenKind::Piece | TokenKind::AddedWord
            if scheme.has_byte_tokens() && parse_fallback_byte(text).is_some() =>
        {
            TokenKind::Byte
        }
        TokenKind::AddedWord if is_tag("<", ">") || is_tag("[", "]") => TokenKind::Marker,
        kind => kind,
    }
}

fn parse_fallback_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

/// Returns the `bytes` and `offsets` of a [`Vocabulary`].
fn decode_tokens(tokens: &[TokenEntry], scheme: &EncodingScheme) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
    for token in tokens {
        append_bytes(token, scheme, &mut bytes);
        offsets.push(bytes.len());
    }
    (bytes, offsets)
}

fn append_bytes(token: &TokenEntry, scheme: &EncodingScheme, bytes: &mut Vec<u8>) {
    let text = &token.text;
    match (token.kind, scheme) {
        (TokenKind::Control | TokenKind::Unused, _) => {}
        (TokenKind::Byte, _) => bytes.extend(parse_fallback_byte(text)),
        (_, EncodingScheme::SentencePiece { .. }) => bytes.extend(text.replace(METASPACE, " ").bytes()),
        (TokenKind::Piece, _) if text.chars().all(|character| decode_alphabet_char(character).is_some()) => {
            bytes.extend(text.chars().filter_map(decode_alphabet_char));
        }
        _ => bytes.extend(text.bytes()),
    }
}

/// Decodes one character of the byte-level alphabet. A byte that is printable in Latin-1 maps to itself; the
/// other bytes map to consecutive code points from U+0100.
fn decode_alphabet_char(character: char) -> Option<u8> {
    fn is_printable(byte: &u8) -> bool {
        matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff)
    }
    static NON_PRINTABLE_BYTES: LazyLock<Vec<u8>> =
        LazyLock::new(|| (0..=255).filter(|byte| !is_printable(byte)).collect());
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => NON_PRINTABLE_BYTES.get(character as usize - 0x100).copied(),
    }
}
