//! The questions of a sweep, with the fingerprint of their source.

use super::Machine;
use crate::dataset::{self, DataOptions, Dataset, load_sample_questions};
use crate::error::Error;
use crate::scoring::Question;
use crate::store::{Fingerprint, Shard, ShardSet};
use crate::util::Progress;

/// The questions of a sweep.
#[derive(Clone, Debug)]
pub struct Questions {
    pub(crate) all: Vec<Question>,
    pub(crate) source: Fingerprint,
    diagnostics: Vec<String>,
    /// The shard to run in this process, or `None` to run all questions.
    pub(crate) shard: Option<Shard>,
}

impl Questions {
    /// The source name that `run.json` records for the built-in questions.
    pub(crate) const BUILT_IN_NAME: &str = "built-in questions";

    /// Reads a JSONL, JSON, CSV, TSV, XLSX or Parquet file, or a Hub dataset such as `openai/gsm8k`.
    pub fn load(source: &str, options: &DataOptions, machine: Machine) -> Result<Self, Error> {
        Self::load_with_progress(source, options, machine, &())
    }

    /// Like [`Questions::load`], with a `progress` that observes any download and can cancel it.
    pub fn load_with_progress(
        source: &str,
        options: &DataOptions,
        machine: Machine,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        Ok(Self::from_dataset(dataset::load_dataset(source, options, &machine.create_hub(), progress)?))
    }

    /// Reads `text` as if it were a JSONL file called `name`.
    pub fn from_json_lines(name: &str, text: &str, options: &DataOptions) -> Result<Self, Error> {
        Ok(Self::from_dataset(dataset::read_json_lines(name, text, options)?))
    }

    fn from_dataset(Dataset { name, hash, questions, diagnostics }: Dataset) -> Self {
        Self { diagnostics, ..Self::new(questions, Fingerprint { name, hash }) }
    }

    /// Makes a sweep run only `shard` of the questions.
    #[must_use]
    pub fn with_shard(self, shard: impl Into<Option<Shard>>) -> Self {
        Self { shard: shard.into(), ..self }
    }

    /// The 20 built-in, model-written questions, after the `offset`, `limit`, `sample` and `kind` of `options`.
    pub fn built_in(options: &DataOptions) -> Result<Self, Error> {
        let all = load_sample_questions();
        let hash = xxhash_rust::xxh3::xxh3_128(&serde_json::to_vec(&all).map_err(std::io::Error::from)?);
        let source = Fingerprint { name: Self::BUILT_IN_NAME.into(), hash: format!("{hash:032x}") };
        Ok(Self::new(dataset::select_builtin_questions(all, options)?, source))
    }

    pub(crate) fn new(all: Vec<Question>, source: Fingerprint) -> Self {
        Self { all, source, diagnostics: Vec::new(), shard: None }
    }

    /// Diagnostics from loading: the column mapping, the inferred kind of answer, and any warnings.
    pub fn notes(&self) -> &[String] {
        &self.diagnostics
    }

    /// The [notes](Self::notes) without those that any dataset has, such as its column mapping.
    pub fn iter_warnings(&self) -> impl Iterator<Item = &String> {
        self.diagnostics.iter().filter(|note| dataset::is_warning(note))
    }

    /// Applies `shard`. Returns the selected questions, their source, and the shard metadata if sharded.
    pub(crate) fn into_parts(self) -> Result<(Vec<Question>, Fingerprint, Option<ShardSet>), Error> {
        let (questions, shards) = match self.shard {
            Some(shard) => shard.select_questions(self.all)?,
            None => (self.all, None),
        };
        Ok((questions, self.source, shards))
    }
}
