//! Orders the rows of one step into the state chains that a backend executes.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::{StateRun, StateSlot, StateSource};

/// Where a row's input state comes from.
#[derive(Clone, Copy)]
pub enum RowParent {
    Zero,
    /// Written by an earlier step.
    Snapshot(StateSlot),
    /// An earlier row of this step.
    Row(usize),
}

/// Each tree is executed depth first, with siblings in index order. A subtree's last leaf is therefore written after
/// all of its other rows have read their input, so its slot can be the tree's source, or store a fork meanwhile.
#[derive(Default)]
pub struct StateForest {
    /// By row.
    pub parents: Vec<RowParent>,
    /// By row. Every leaf has one.
    pub destinations: Vec<Option<StateSlot>>,
}

impl StateForest {
    /// For each slot that roots read, the last row that descends from it.
    pub fn find_last_leaves_by_source(&self) -> BTreeMap<StateSlot, usize> {
        let get_entry = |(parent, last_leaf): (&RowParent, usize)| match *parent {
            RowParent::Snapshot(slot) => Some((slot, last_leaf)),
            _ => None,
        };
        let mut last_leaves = BTreeMap::new();
        last_leaves.extend(self.parents.iter().zip(self.find_last_leaves()).filter_map(get_entry));
        last_leaves
    }

    /// `batch_indices` maps each row to its index in the batch.
    pub fn build_chains(&self, batch_indices: &[usize]) -> Vec<Vec<StateRun>> {
        let (last_leaves, written_slots) =
            (self.find_last_leaves(), BTreeSet::from_iter(self.destinations.iter().flatten()));
        let mut children = vec![Vec::new(); self.parents.len()];
        // Trees that read one slot share a chain only if one of them overwrites it.
        let (mut independent_roots, mut roots_by_slot) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (row, &parent) in self.parents.iter().enumerate() {
            match parent {
                RowParent::Row(parent) => children[parent].push(row),
                RowParent::Snapshot(slot) if written_slots.contains(&slot) => {
                    roots_by_slot.entry(slot).or_default().push(row)
                }
                _ => independent_roots.push(vec![row]),
            }
        }
        let get_destination = |row: usize| {
            self.destinations[row].or(self.destinations[last_leaves[row]].filter(|_| children[row].len() > 1))
        };
        let build_chain = |mut stack: Vec<usize>| {
            let mut chain: Vec<StateRun> = Vec::new();
            stack.reverse();
            while let Some(row) = stack.pop() {
                stack.extend(children[row].iter().rev());
                let source = match self.parents[row] {
                    RowParent::Zero => StateSource::Zero,
                    RowParent::Snapshot(slot) => StateSource::Slot(slot),
                    RowParent::Row(parent) if children[parent][0] == row => StateSource::PreviousRun,
                    RowParent::Row(parent) => {
                        StateSource::Slot(get_destination(parent).expect("a leaf has a slot"))
                    }
                };
                let (index, destination) = (batch_indices[row], get_destination(row));
                match chain.last_mut() {
                    Some(run)
                        if source == StateSource::PreviousRun
                            && run.destination.is_none()
                            && run.rows.end == index =>
                    {
                        (run.rows.end, run.destination) = (index + 1, destination)
                    }
                    _ => chain.push(StateRun { rows: index..index + 1, source, destination }),
                }
            }
            chain
        };
        independent_roots.into_iter().chain(roots_by_slot.into_values()).map(build_chain).collect()
    }

    /// By row, the last leaf of its subtree.
    fn find_last_leaves(&self) -> Vec<usize> {
        let mut last_leaves = Vec::from_iter(0..self.parents.len());
        for (row, &parent) in self.parents.iter().enumerate().rev() {
            if let RowParent::Row(parent) = parent
                && last_leaves[parent] == parent
            {
                last_leaves[parent] = last_leaves[row];
            }
        }
        last_leaves
    }
}
