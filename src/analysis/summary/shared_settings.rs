//! Settings that are equal in all cells of a protocol or vote rule. Labels omit them, and the report lists
//! them once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::store::Cell;
use crate::util::sanitize_line;
use crate::voting::VOTE_SETTING;

type SettingsMap = BTreeMap<String, String>;

/// Maps the label of a multi-round protocol or of a vote rule to the settings that all its cells share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SharedSettings(BTreeMap<String, SettingsMap>);

impl SharedSettings {
    pub fn from_cells<'a>(cells: impl IntoIterator<Item = &'a Cell>) -> Self {
        let mut shared = BTreeMap::<_, SettingsMap>::new();
        for (owner, cell_settings) in cells.into_iter().flat_map(group_settings_by_owner) {
            let common = shared.entry(owner).or_insert_with(|| cell_settings.clone());
            common.retain(|key, value| cell_settings.get(key) == Some(value));
        }
        shared.retain(|_, settings| !settings.is_empty());
        Self(shared)
    }

    /// A copy of `cell` without its shared settings. It is valid only for display.
    pub fn remove_from_cell(&self, cell: &Cell) -> Cell {
        let mut label_cell = cell.clone();
        for shared in group_settings_by_owner(cell).filter_map(|(owner, _)| self.0.get(&owner)) {
            label_cell.settings.retain(|key, _| !shared.contains_key(key));
        }
        label_cell
    }

    /// For example `SAC: f=2 rounds=6; vote=quorum: retries=1`; `None` if there are no shared settings.
    pub fn format_settings(&self) -> Option<String> {
        let format_entry = |(owner, settings): (&String, &SettingsMap)| {
            settings.iter().fold(format!("{owner}:"), |text, (key, value)| format!("{text} {key}={value}"))
        };
        self.0
            .iter()
            .map(format_entry)
            .reduce(|text, part| format!("{text}; {part}"))
            .map(|text| sanitize_line(&text))
    }
}

/// The settings of `cell` that a label may omit, keyed by the label of the protocol or vote rule that
/// defines them.
fn group_settings_by_owner(cell: &Cell) -> impl Iterator<Item = (String, SettingsMap)> {
    let protocol =
        cell.has_rounds().then(|| (cell.get_protocol_label().to_owned(), cell.get_protocol_settings()));
    let rule = cell.parse_vote_policy().rule.map(|rule| {
        let mut settings = rule.settings();
        let name = settings.remove(VOTE_SETTING).unwrap_or_default();
        (format!("{VOTE_SETTING}={name}"), settings)
    });
    protocol.into_iter().chain(rule)
}
