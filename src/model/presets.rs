//! Short names for well-known models. The TOML files in `models/` are embedded in the binary.

use serde::Deserialize;

/// The preset that is used when no model is specified.
pub const DEFAULT_MODEL: &str = "smollm2-1.7b";

macro_rules! include_presets {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/models/", $name, ".toml")))),*]
    };
}

const PRESET_FILES: &[(&str, &str)] = include_presets![
    "smollm2-135m",
    "smollm2-360m",
    "smollm2-1.7b",
    "smollm3-3b",
    "granite3.1-1b",
    "qwen2.5-1.5b",
    "qwen2.5-32b",
    "qwen3-4b",
    "qwen3-30b",
    "qwen3.5-4b",
    "llama3.2-3b",
    "llama3.1-8b",
    "llama3.3-70b",
    "llama4-scout",
    "gemma3-4b",
    "gemma4-e4b",
    "phi4-mini",
    "mistral-7b",
    "mistral-small3.1-24b",
    "gpt-oss-20b",
];

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    /// The TOML file's name without its extension.
    #[serde(skip)]
    pub name: String,
    /// The Hub repository, as `owner/repo`.
    pub source: String,
    pub description: String,
    /// The download size in bytes when no `:QUANT` is given.
    pub bytes: u64,
}

/// Lists all presets, grouped by model family.
pub fn list_presets() -> Vec<Preset> {
    let parse_preset = |text| toml::from_str(text).expect("a test parses every preset");
    PRESET_FILES.iter().map(|&(name, text)| Preset { name: name.into(), ..parse_preset(text) }).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::hub::Repo;

    #[test]
    fn presets_match_model_files() {
        let entries = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/models")).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let files: BTreeSet<_> =
            names.filter_map(|name| Some(name.strip_suffix(".toml")?.to_string())).collect();
        assert_eq!(list_presets().into_iter().map(|preset| preset.name).collect::<BTreeSet<_>>(), files);
        assert!(files.contains(DEFAULT_MODEL));
    }

    #[test]
    fn presets_have_valid_repository_ids() {
        assert!(list_presets().iter().all(|preset| Repo::model(&preset.source).is_valid()));
    }
}
