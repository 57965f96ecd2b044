//! Sentence embeddings from all-MiniLM-L6-v2, on the CPU.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use tokenizers::{Tokenizer, TruncationParams};

use crate::gguf::FileError;
use crate::hub::{Hub, HubError, Repo};
use crate::util::fs::{MAX_DATA_BYTES, read_file};
use crate::util::{ErrorKind, Progress};

const MODEL_FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
/// Longer texts are truncated to this many tokens, as the model card specifies.
const MAX_TOKENS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum EmbedderError {
    #[error(
        "grouping free-text answers by similarity needs {}, which is not in the cache, and `offline` is set; run \
         `rrmaj pull {}` once with `offline` and HF_HUB_OFFLINE unset",
        Embedder::REPO,
        Embedder::NAME
    )]
    Offline,
    #[error(
        "grouping free-text answers by similarity needs {}, which is not in the cache, and a chat starts no \
         download; run `rrmaj pull {}` once",
        Embedder::REPO,
        Embedder::NAME
    )]
    NotCached,
    #[error(transparent)]
    Hub(HubError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot embed an answer: {0}; delete {repo} from the cache to download it again", repo = Embedder::REPO)]
    Compute(tokenizers::Error),
}

impl EmbedderError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Offline | Self::NotCached => ErrorKind::NotFound,
            Self::Hub(error) => error.kind(),
            Self::File(error) => error.kind(),
            Self::Compute(_) => ErrorKind::Internal,
        }
    }
}

pub struct Embedder {
    tokenizer: Tokenizer,
    model: BertModel,
}

impl Embedder {
    /// The embedder's name as an argument of `rrmaj pull`.
    pub const NAME: &str = "embedder";
    pub const REPO: &str = "sentence-transformers/all-MiniLM-L6-v2";
    /// The total size of the model files in bytes.
    pub const DOWNLOAD_BYTES: u64 = 91_335_235;

    pub fn is_cached(hub: &Hub) -> bool {
        MODEL_FILES.iter().all(|file| hub.find_cached_file(&Repo::model(Self::REPO), file).is_some())
    }

    /// Downloads missing files, and returns the paths of the configuration, the tokenizer and the weights.
    pub fn fetch_files(hub: &Hub, progress: &dyn Progress) -> Result<[PathBuf; 3], EmbedderError> {
        let fetch_file = |file| {
            hub.fetch_file(&Repo::model(Self::REPO), file, progress).map_err(|error| match error {
                HubError::Offline { .. } => EmbedderError::Offline,
                error => EmbedderError::Hub(error),
            })
        };
        Ok([fetch_file(MODEL_FILES[0])?, fetch_file(MODEL_FILES[1])?, fetch_file(MODEL_FILES[2])?])
    }

    pub fn load(hub: &Hub, progress: &dyn Progress) -> Result<Self, EmbedderError> {
        Self::load_files(Self::fetch_files(hub, progress)?)
    }

    /// Like [`Self::load`], but fails instead of downloading a missing file.
    pub fn load_cached(hub: &Hub) -> Result<Self, EmbedderError> {
        let find_file =
            |file| hub.find_cached_file(&Repo::model(Self::REPO), file).ok_or(EmbedderError::NotCached);
        Self::load_files([find_file(MODEL_FILES[0])?, find_file(MODEL_FILES[1])?, find_file(MODEL_FILES[2])?])
    }

    fn load_files([config, tokenizer, weights]: [PathBuf; 3]) -> Result<Self, EmbedderError> {
        let config = parse_file(&config, |bytes| serde_json::from_slice(&bytes))?;
        let tokenizer = parse_file(&tokenizer, |bytes| {
            let mut tokenizer = Tokenizer::from_bytes(bytes)?;
            let truncation = TruncationParams { max_length: MAX_TOKENS, ..Default::default() };
            tokenizer.with_padding(None).with_truncation(Some(truncation))?;
            // Encode a literal "[SEP]" in the input as plain text.
            tokenizer.set_encode_special_tokens(true);
            Ok::<_, tokenizers::Error>(tokenizer)
        })?;
        let model = parse_file(&weights, |bytes| {
            BertModel::load(VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu)?, &config)
        })?;
        Ok(Self { tokenizer, model })
    }

    /// Returns the last layer's hidden state, mean-pooled over the tokens of `text` and L2-normalized.
    pub fn embed_text(&self, text: &str) -> Result<Vec<f32>, EmbedderError> {
        let compute_embedding = || -> tokenizers::Result<_> {
            let ids =
                Tensor::new(self.tokenizer.encode(text, true)?.get_ids(), &Device::Cpu)?.unsqueeze(0)?;
            let mean = self.model.forward(&ids, &ids.zeros_like()?, None)?.squeeze(0)?.mean(0)?;
            Ok(mean.broadcast_div(&mean.sqr()?.sum_all()?.sqrt()?)?.to_vec1()?)
        };
        compute_embedding().map_err(EmbedderError::Compute)
    }
}

fn parse_file<T, E: Display>(
    path: &Path,
    parse: impl FnOnce(Vec<u8>) -> Result<T, E>,
) -> Result<T, FileError> {
    let bytes = read_file(path, MAX_DATA_BYTES).map_err(|cause| FileError::from_io(path, cause))?;
    parse(bytes).map_err(|error| FileError::corrupted(path, error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::mock::MockHub;

    /// Downloads the model (91 MB) unless it is cached.
    fn load_embed_function() -> impl Fn(&str) -> Vec<f32> {
        let embedder = Embedder::load(&Hub::from_env(false), &()).unwrap();
        move |text| embedder.embed_text(text).unwrap()
    }

    /// The expected cosine similarities are from the README of sentence-transformers.
    #[test]
    fn embeddings_match_published_similarities() {
        let embed = load_embed_function();
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let [a, b, c] =
            ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."].map(embed);
        for (actual, expected) in
            [(dot(&a, &a), 1.0), (dot(&a, &b), 0.6660), (dot(&a, &c), 0.1046), (dot(&b, &c), 0.1411)]
        {
            assert!((actual - expected).abs() < 1e-4, "expected {expected}, got {actual}");
        }
    }

    #[test]
    fn special_token_text_is_embedded_as_plain_text() {
        let embed = load_embed_function();
        assert_eq!(embed("[SEP]"), embed("[ sep ]"));
    }

    #[test]
    fn long_text_is_truncated_to_max_tokens() {
        let embed = load_embed_function();
        assert_eq!(embed(&"word ".repeat(600)), embed(&"word ".repeat(MAX_TOKENS - 2)));
    }

    #[test]
    fn empty_text_has_full_embedding_size() {
        assert_eq!(load_embed_function()("").len(), 384);
    }

    #[test]
    fn load_reports_corrupted_file() {
        let mock = MockHub::start();
        MODEL_FILES.iter().for_each(|file| mock.add_file(&Repo::model(Embedder::REPO), file, "{}"));
        assert!(matches!(Embedder::load_cached(&mock.create_hub()), Err(EmbedderError::NotCached)));
        match Embedder::load(&mock.create_hub(), &()).err() {
            Some(EmbedderError::File(FileError::Corrupted { path, .. })) if path.ends_with("config.json") => {
            }
            error => panic!("expected a corrupted config.json, got {error:?}"),
        }
        assert!(Embedder::is_cached(&mock.create_offline_hub()));
    }
}
