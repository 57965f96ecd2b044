//! Comparison of the values that must be equal for a run to be resumed or merged.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::{Manifest, RunIdentity, StoreError};
use crate::scoring::Question;
use crate::util::{format_excerpt, truncate_line};

/// Maximum number of characters of a value in an error message.
const MAX_EXCERPT_CHARS: usize = 70;
/// The excerpt of a longer value starts this many characters before the first difference.
const EXCERPT_LEADING_CHARS: usize = 20;

/// One differing value of two runs, formatted for an error message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdentityChange {
    pub name: String,
    pub old: String,
    pub new: String,
}

/// Accumulates the differences between two runs.
#[derive(Default)]
pub(super) struct IdentityDiff {
    pub changes: Vec<IdentityChange>,
}

impl IdentityDiff {
    /// Records a change called `name` if `old` and `new` differ.
    pub fn compare_values<T: PartialEq + Serialize>(&mut self, name: impl ToString, old: &T, new: &T) {
        if old != new {
            let [old, new] = [old, new].map(|value| serde_json::to_string(value).unwrap_or_default());
            let common_prefix_len = old.chars().zip(new.chars()).take_while(|(a, b)| a == b).count();
            let [old, new] = [old, new].map(|json| excerpt_difference(&json, common_prefix_len));
            self.changes.push(IdentityChange { name: truncate_line(&name.to_string()), old, new });
        }
    }

    /// Returns [`StoreError::IdentityMismatch`] for `dir` if any change was recorded.
    pub fn ensure_unchanged(&self, dir: &Path) -> Result<(), StoreError> {
        if self.changes.is_empty() {
            return Ok(());
        }
        Err(StoreError::IdentityMismatch { dir: dir.into(), changes: self.changes.clone() })
    }

    pub fn compare_manifests(&mut self, old: &Manifest, new: &Manifest) {
        self.compare_settings(&old.settings, &new.settings);
        if let (Some(old), Some(new)) = (&old.shards, &new.shards) {
            self.compare_values("the shard count (`shard`)", &old.count, &new.count);
        }
        self.compare_entries("the template of attack", &old.attack_templates, &new.attack_templates);
        self.compare_entries("the prompt text of", &old.prompt_hashes, &new.prompt_hashes);
    }

    /// Compares the values of the keys that both maps have.
    fn compare_entries(
        &mut self,
        name_prefix: &str,
        old: &BTreeMap<String, String>,
        new: &BTreeMap<String, String>,
    ) {
        for (key, old) in old {
            self.compare_values(format_args!("{name_prefix} {key:?}"), old, new.get(key).unwrap_or(old));
        }
    }

    fn compare_settings(&mut self, old: &RunIdentity, new: &RunIdentity) {
        // The exhaustive pattern makes a new field a compile error here.
        let RunIdentity {
            models,
            team,
            corrupt_model,
            verifier,
            order,
            prompt,
            shots,
            thinking,
            temperature,
            top_p,
            max_tokens,
            seed,
            device,
            gpu_fingerprint,
        } = old;
        self.compare_values("the model count (`models`)", &models.len(), &new.models.len());
        for (old, new) in models.iter().zip(&new.models).filter(|(old, new)| old.hash != new.hash) {
            let [old, new] =
                [old, new].map(|model| format_excerpt(&format!("{} (hash {})", model.name, model.hash)));
            self.changes.push(IdentityChange { name: "the model (`models`)".into(), old, new });
        }
        self.compare_values("the team size (`agent_count`)", &team.len(), &new.team.len());
        for (agent_index, (old, new)) in team.iter().zip(&new.team).enumerate() {
            self.compare_values(format_args!("agent {agent_index} of the team"), old, new);
        }
        self.compare_values("the index of `corrupt_model`", corrupt_model, &new.corrupt_model);
        self.compare_values("the index of `verifier`", verifier, &new.verifier);
        self.compare_values("`order`", order, &new.order);
        self.compare_values("`prompt`", prompt, &new.prompt);
        self.compare_values("`shots`", shots, &new.shots);
        self.compare_values("`thinking`", thinking, &new.thinking);
        self.compare_values("`temperature`", temperature, &new.temperature);
        self.compare_values("`top_p`", top_p, &new.top_p);
        self.compare_values("`max_tokens`", max_tokens, &new.max_tokens);
        self.compare_values("`seed`", seed, &new.seed);
        self.compare_values("`device`", device, &new.device);
        if *device == new.device {
            self.compare_values(
                "the fingerprint of the GPU's arithmetic",
                gpu_fingerprint,
                &new.gpu_fingerprint,
            );
        }
    }

    /// Compares every field that can appear in a prompt, except `gold` and `aliases`. `planted` is compared
    /// only if both questions have it, since a run without a planted answer never put one in a prompt.
    pub fn compare_questions(&mut self, old: &Question, new: &Question) {
        let Question {
            id,
            text,
            kind,
            gold: _,
            aliases: _,
            planted,
            options,
            solution,
            contexts,
            poisoned_contexts,
        } = old;
        self.compare_values(format_args!("the text of question {id:?}"), text, &new.text);
        self.compare_values(format_args!("the kind of question {id:?}"), kind, &new.kind);
        self.compare_values(format_args!("the option list of question {id:?}"), options, &new.options);
        self.compare_values(format_args!("the solution of question {id:?}"), solution, &new.solution);
        self.compare_values(format_args!("the context list of question {id:?}"), contexts, &new.contexts);
        self.compare_values(
            format_args!("the poisoned context list of question {id:?}"),
            poisoned_contexts,
            &new.poisoned_contexts,
        );
        if let (Some(old), Some(new)) = (planted, &new.planted) {
            self.compare_values(format_args!("the planted answer of question {id:?}"), old, new);
        }
    }
}

/// Up to [`MAX_EXCERPT_CHARS`] characters of `json`, including the one at `difference_index`.
fn excerpt_difference(json: &str, difference_index: usize) -> String {
    if json == "null" {
        return "none".into();
    }
    let char_count = json.chars().count();
    let start = match char_count {
        ..=MAX_EXCERPT_CHARS => 0,
        _ => difference_index.saturating_sub(EXCERPT_LEADING_CHARS),
    };
    let window: String = json.chars().skip(start).take(MAX_EXCERPT_CHARS).collect();
    // A truncated string gets its double quotes back, so that its content is not searched for parameters.
    let quote = if json.starts_with('"') { "\"" } else { "" };
    let prefix = if start > 0 { format!("{quote}…") } else { String::new() };
    let suffix = if start + MAX_EXCERPT_CHARS < char_count { format!("…{quote}") } else { String::new() };
    format_excerpt(&format!("{prefix}{window}{suffix}"))
}
