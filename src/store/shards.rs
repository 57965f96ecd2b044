//! Partitioning a sweep's questions into shards. Question `i` belongs to shard `i % count`.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::StoreError;
use crate::scoring::Question;
use crate::util::Seed;

/// Maximum shard count; far above the job array limit of a typical cluster.
const MAX_SHARDS: usize = 100_000;
/// Maximum number of indices that [`ShardSet::format_missing_shards`] lists.
const MAX_LISTED_SHARDS: usize = 20;

/// Shard `index` of `count`, parsed from `I/N`.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        numbers
            .map(|(index, count)| Self { index, count })
            .filter(|shard| shard.index < shard.count && shard.count <= MAX_SHARDS)
            .ok_or_else(|| format!("use I/N, with I from 0 to N - 1 and N at most {MAX_SHARDS}"))
    }
}

impl Shard {
    /// Returns this shard's subset of `questions`, and the value of `Manifest::shards`, which is `None`
    /// if there is only one shard.
    pub(crate) fn select_questions(
        self,
        questions: Vec<Question>,
    ) -> Result<(Vec<Question>, Option<ShardSet>), StoreError> {
        let Self { index, count } = self;
        if count > questions.len() {
            return Err(StoreError::TooManyShards { shard_count: count, question_count: questions.len() });
        }
        let shards = (count > 1).then(|| ShardSet {
            count,
            indices: [index].into(),
            question_ids_hash: ShardSet::hash_question_ids(&questions),
        });
        Ok((questions.into_iter().skip(index).step_by(count).collect(), shards))
    }
}

/// The shards that an incomplete run directory contains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSet {
    /// The total number of shards.
    pub count: usize,
    /// The indices of the contained shards: at least one, each below `count`.
    #[serde(rename = "held")]
    pub indices: BTreeSet<usize>,
    /// A hash of the question ids of all `count` shards, in order.
    #[serde(rename = "of")]
    pub question_ids_hash: String,
}

impl ShardSet {
    pub(super) fn is_valid(&self) -> bool {
        self.count <= MAX_SHARDS && self.indices.last().is_some_and(|&max_index| max_index < self.count)
    }

    pub(super) fn hash_question_ids(questions: &[Question]) -> String {
        let hash = questions.iter().fold(Seed::new(0), |hash, question| hash.with(&question.id));
        format!("{:016x}", hash.bits())
    }

    /// The indices that these shards' questions have in the unsharded run, ascending and unbounded.
    pub(super) fn iter_question_indices(&self) -> impl Iterator<Item = usize> {
        (0..).step_by(self.count).flat_map(move |base| self.indices.iter().map(move |index| base + index))
    }

    /// The union with `other`, or `None` if that is complete. `other` is ignored if it partitions a
    /// different question list.
    pub(super) fn merge_incomplete(mut self, other: &Self) -> Option<Self> {
        if self.question_ids_hash == other.question_ids_hash {
            self.indices.extend(&other.indices);
        }
        (self.indices.len() < self.count).then_some(self)
    }

    /// A finding for the summary that lists the indices of the missing shards.
    pub fn format_missing_shards(&self) -> String {
        let missing = (0..self.count).filter(|index| !self.indices.contains(index));
        let mut listed: Vec<_> = missing.take(MAX_LISTED_SHARDS + 1).map(|index| index.to_string()).collect();
        if listed.len() > MAX_LISTED_SHARDS {
            listed[MAX_LISTED_SHARDS] = "…".into();
        }
        format!(
            "This is part of a run: of its {} shards, these are missing: {}. `rrmaj report DIR... -o OUT` merges them.",
            self.count,
            listed.join(", ")
        )
    }
}
