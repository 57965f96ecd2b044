//! Finds the reference cells that each cell of a grid is compared with.

use std::collections::BTreeMap;

use crate::store::{BASELINE_PROTOCOL, Cell, EARLY_STOP_SETTING};

impl Cell {
    pub(crate) fn without_chunk(&self) -> Self {
        Self { chunk: None, ..self.clone() }
    }

    /// The same protocol and settings on a clean team.
    pub(crate) fn without_attack(&self) -> Self {
        Self { corrupt: 0, attack: None, ..self.clone() }
    }

    pub(crate) fn without_early_stop(&self) -> Self {
        let mut cell = self.clone();
        cell.settings.remove(EARLY_STOP_SETTING);
        cell
    }

    /// MAJ on the same team, without early stopping or a vote rule.
    fn to_plain_maj(&self) -> Self {
        Self { protocol: BASELINE_PROTOCOL.into(), chunk: None, settings: BTreeMap::new(), ..self.clone() }
    }

    /// MAJ on the same team, with this cell's early stopping and vote rule.
    pub(super) fn to_maj(&self) -> Self {
        let (protocol_settings, mut settings) = (self.get_protocol_settings(), self.settings.clone());
        settings.retain(|key, _| !protocol_settings.contains_key(key));
        Self { settings, ..self.to_plain_maj() }
    }
}

/// The indices of one cell's references. A field is `None` if the grid lacks that cell, or if it is the
/// cell itself.
#[derive(Clone, Copy)]
pub struct ReferenceCells {
    /// MAJ on the same team, with the same vote policy if the grid has that, else plain.
    pub maj: Option<usize>,
    /// Like `maj`, but on the clean team; only for an attacked cell.
    pub clean_maj: Option<usize>,
    /// The same cell on the clean team.
    pub without_attack: Option<usize>,
    /// The same cell without early stopping.
    pub full_vote: Option<usize>,
}

impl ReferenceCells {
    /// Returns one entry per element of `cells`.
    pub fn from_cells(cells: &[Cell]) -> Vec<Self> {
        let indices: BTreeMap<&Cell, usize> = cells.iter().zip(0..).collect();
        let find_references = |cell: &Cell| {
            let find_index = |other: Cell| indices.get(&other).copied().filter(|_| other != *cell);
            let find_maj_index =
                |cell: &Cell| find_index(cell.to_maj()).or_else(|| find_index(cell.to_plain_maj()));
            Self {
                maj: find_maj_index(cell),
                clean_maj: find_maj_index(&cell.without_attack()).filter(|_| cell.corrupt > 0),
                without_attack: find_index(cell.without_attack()),
                full_vote: find_index(cell.without_early_stop()),
            }
        };
        cells.iter().map(find_references).collect()
    }
}

/// Groups `items` by `key`, in the order of the keys.
pub fn group_by<T, K: Ord>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups: BTreeMap<K, Vec<T>> = BTreeMap::new();
    for item in items {
        groups.entry(key(&item)).or_default().push(item);
    }
    groups.into_values().collect()
}
