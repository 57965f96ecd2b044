//! The schema of `run.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Cell, ProbeFile, ShardSet, numerics};
use crate::prompt::Attack;

/// The version of the run directory format that a sweep writes. Format 2 adds `numerics_version`. A program
/// that ignores that field supports only format 1, so it cannot append its tokens to a newer run.
pub const FORMAT_VERSION: u32 = 2;

/// The contents of `run.json`. A resume may add to every collection in it, but not change an entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// The [`NUMERICS_VERSION`](super::NUMERICS_VERSION) of every record.
    #[serde(
        default = "numerics::get_format_1_version",
        skip_serializing_if = "numerics::is_format_1_version"
    )]
    pub numerics_version: u32,
    /// The rrmaj version of the latest sweep.
    pub program: String,
    pub settings: RunIdentity,
    /// The grid, sorted.
    pub cells: Vec<Cell>,
    /// M, the number of trajectories per vote.
    pub trajectories: usize,
    /// The dataset files that the questions were loaded from.
    pub data: Vec<Fingerprint>,
    /// `None` if the run is unsharded or has all of its shards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shards: Option<ShardSet>,
    /// A hash of each prompt text in use, under a key such as `number prompt` or `attack order`.
    #[serde(rename = "wording")]
    pub prompt_hashes: BTreeMap<String, String>,
    /// The text of each attack template that was loaded from a file, by attack name.
    pub attack_templates: BTreeMap<String, String>,
    /// Each probe file, under the id that cell settings refer to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub probes: BTreeMap<String, ProbeFile>,
}

impl Manifest {
    /// The team size in `cell`, including the agents that the `passages` attack adds.
    pub(crate) fn count_agents(&self, cell: &Cell) -> usize {
        let adds_agents = cell.attack.as_deref() == Some(Attack::PASSAGES_NAME)
            && !self.attack_templates.contains_key(Attack::PASSAGES_NAME);
        self.settings.team.len().saturating_add(if adds_agents { cell.corrupt } else { 0 })
    }

    /// Adds the dataset files, probes, prompt hashes and attack templates of `earlier`. Its dataset files
    /// are listed first.
    pub(super) fn inherit_entries(&mut self, earlier: &Self) {
        self.data.retain(|file| earlier.data.iter().all(|existing| existing.hash != file.hash));
        self.data.splice(..0, earlier.data.iter().cloned());
        self.probes.extend(earlier.probes.clone());
        self.prompt_hashes.extend(earlier.prompt_hashes.clone());
        self.attack_templates.extend(earlier.attack_templates.clone());
    }
}

/// The settings that determine the generated tokens. They cannot change when a run is resumed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunIdentity {
    pub models: Vec<Fingerprint>,
    pub team: Vec<AgentRecord>,
    /// Index into `models` of the model that corrupt agents use instead of their own.
    pub corrupt_model: Option<usize>,
    /// Index into `models` of the verifier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verifier: Option<usize>,
    /// The turn order: `shuffled` or `fixed`.
    pub order: String,
    /// The text of a custom prompt template.
    pub prompt: Option<String>,
    /// The number of few-shot examples.
    pub shots: usize,
    pub thinking: bool,
    pub temperature: f32,
    pub top_p: f32,
    pub max_tokens: usize,
    pub seed: u64,
    /// The device type, such as `cpu`; a comma-separated list by model if the models differ in it.
    pub device: String,
    /// A hash of the bits that each GPU model's kernels computed in their self-check. It differs between kinds of GPU
    /// that round differently. `None` without a GPU, and in a GPU run of version 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_fingerprint: Option<String>,
}

/// Identifies a model or dataset file by content. `name` is for display only, so the file may be renamed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub name: String,
    pub hash: String,
}

/// The stored configuration of one agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentRecord {
    /// Index into [`RunIdentity::models`].
    pub model: usize,
    /// Private context that is added to every question.
    pub context: Option<String>,
    /// Whether a team file marks this agent as corrupt.
    pub corrupt: bool,
}

/// The throughput of one sweep invocation, excluding the work of earlier invocations on the same run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Throughput {
    /// The token count of the trajectories that the invocation finished, summed over all cells.
    pub tokens: u64,
    /// The number of tokens sampled. A token that several cells share counts once.
    pub sampled_tokens: u64,
    /// The number of token positions computed, in prefill and decode.
    pub computed_rows: u64,
    /// Wall-clock time, excluding model loading.
    pub seconds: f64,
    /// `tokens / seconds`.
    pub tokens_per_s: f64,
}
