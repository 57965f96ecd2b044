//! Checkpoints whose generated text can be decoded back to token ids.
//!
//! Output files hold text, and the byte-level vocabulary of the fixture models loses ids, because invalid UTF-8
//! becomes U+FFFD. These checkpoints pair the fixture weights with a vocabulary of distinct ASCII strings. Some
//! of its tokens state an answer, so random weights also exercise voting, rating and early stopping.
//!
//! | Token ids | Text |
//! |---|---|
//! | 0, 1 | control tokens |
//! | 2 | a newline |
//! | 3..=97 | the printable ASCII characters |
//! | 98..264 | a word that contains the id, such as ` a099`, followed by an answer for every fifth id |

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

const NEWLINE_ID: usize = 2;
const FIRST_PRINTABLE_ID: usize = 3;
const FIRST_WORD_ID: usize = 98;
const VOCAB_SIZE: usize = 264;
const ANSWER_ID_STRIDE: usize = 5;

/// Two vocabularies that differ in the first letter of their word tokens.
#[derive(Clone, Copy)]
pub enum Vocabulary {
    A,
    B,
}

impl Vocabulary {
    /// Returns the text of a token other than a control token.
    fn get_token_text(self, id: usize) -> String {
        let letter = match self {
            Self::A => 'a',
            Self::B => 'b',
        };
        match id {
            NEWLINE_ID => "\n".into(),
            ..FIRST_WORD_ID => char::from(b' ' + (id - FIRST_PRINTABLE_ID) as u8).into(),
            _ if id.is_multiple_of(ANSWER_ID_STRIDE) => {
                format!(" {letter}{id:03}. The answer is {}.\n", 1 + id % 3)
            }
            _ => format!(" {letter}{id:03}"),
        }
    }
}

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Copies the checkpoint of `family` to `directory`, and replaces its vocabulary.
pub fn write_checkpoint(family: &str, vocabulary: Vocabulary, directory: &Path) {
    fs::create_dir(directory).unwrap();
    for entry in fs::read_dir(get_fixture_path("families").join(family)).unwrap() {
        let name = entry.as_ref().unwrap().file_name().into_string().unwrap();
        if !name.ends_with(".gguf") {
            fs::copy(entry.unwrap().path(), directory.join(name)).unwrap();
        }
    }
    let mut ids = Map::from_iter([("<|im_start|>".into(), json!(0)), ("<|im_end|>".into(), json!(1))]);
    for id in NEWLINE_ID..VOCAB_SIZE {
        // Byte-level BPE represents a space as U+0120 and a newline as U+010A.
        ids.insert(vocabulary.get_token_text(id).replace(' ', "\u{120}").replace('\n', "\u{10a}"), json!(id));
    }
    let path = directory.join("tokenizer.json");
    let mut tokenizer: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    tokenizer["model"]["vocab"] = ids.into();
    tokenizer["model"]["merges"] = json!([]);
    fs::write(path, tokenizer.to_string()).unwrap();
}

/// Decodes `text` by longest match over both vocabularies.
///
/// A word spelled by single-character tokens would decode to too few ids, so callers check the token count.
pub fn decode_token_ids(mut text: &str) -> Vec<usize> {
    let tokens: Vec<(usize, String)> = (NEWLINE_ID..VOCAB_SIZE)
        .flat_map(|id| [Vocabulary::A, Vocabulary::B].map(|vocabulary| (id, vocabulary.get_token_text(id))))
        .collect();
    let mut ids = Vec::new();
    while !text.is_empty() {
        let matches = tokens.iter().filter(|(_, token)| text.starts_with(token));
        let longest = matches.max_by_key(|(_, token)| token.len());
        let (id, token) = longest.unwrap_or_else(|| panic!("no token is a prefix of {text:?}"));
        ids.push(*id);
        text = &text[token.len()..];
    }
    ids
}
