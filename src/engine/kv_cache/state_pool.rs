//! The recurrent state snapshots of one hybrid model: their slots, their prefix tree nodes and their eviction order.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::prefix_tree::NodeId;
use crate::backend::StateSlot;
use crate::engine::admission::Priority;

/// What will continue from a snapshot. A smaller value is a higher priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StateOwner {
    pub priority: Priority,
    pub kind: OwnerKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnerKind {
    PinnedPrefix,
    /// A sequence between two turns. It outranks its client's requests, which therefore wait instead of evicting it.
    IdleSequence,
    /// A pending request, by its serial.
    Request(u64),
}

/// The snapshots that an allocation may evict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StateClaim {
    /// Any, which guarantees progress.
    FirstRequest(StateOwner),
    /// Those without an owner, or with a lower-priority one.
    Owner(StateOwner),
    /// Those without an owner.
    Unowned,
    /// Likewise, but only from the last quarter of the slots, since a draft saves less than a snapshot does.
    Draft,
}

/// The state after the token of `node`, which has a KV page.
pub struct Snapshot {
    pub node: NodeId,
    /// The highest-priority owner for which this is the nearest snapshot. It is recomputed for every step.
    pub owner: Option<StateOwner>,
    /// The highest priority that has computed or read the snapshot.
    pub max_priority: Priority,
    /// The snapshot cannot be evicted while this step is being scheduled. Steps in flight need no protection, since
    /// they execute in order.
    pub last_step: u64,
    /// Whether a fork is likely here, so that a continuation should copy the state instead of overwriting it.
    pub is_checkpoint: bool,
    /// The sequence length at the last checkpoint up to `node`, which may have been evicted since.
    pub checkpoint_length: usize,
    /// Whether an accepted draft has continued from the snapshot, which is then freed unless it has an owner.
    pub is_superseded: bool,
}

pub struct StatePool {
    snapshots: Slab<Snapshot>,
    slot_by_node: FxHashMap<NodeId, StateSlot>,
    capacity: usize,
    /// The last node of each pinned prefix, with the number of its guards.
    pinned_nodes: FxHashMap<NodeId, usize>,
}

impl StateOwner {
    /// The owner of a pinned prefix that has been used at `priority`. It outranks that whole group.
    pub fn from_pinned_prefix(priority: Priority) -> Self {
        Self { priority: priority.get_group(), kind: OwnerKind::PinnedPrefix }
    }
}

impl StateClaim {
    /// Whether a sequence with this claim may advance its source `snapshot` in place.
    pub fn can_overwrite(self, snapshot: &Snapshot) -> bool {
        match self {
            Self::FirstRequest(claimant) | Self::Owner(claimant) => {
                snapshot.owner.is_none_or(|owner| owner >= claimant)
            }
            Self::Unowned | Self::Draft => snapshot.owner.is_none(),
        }
    }
}

impl StatePool {
    pub fn new(capacity: usize) -> Self {
        let (slot_by_node, pinned_nodes) = Default::default();
        Self { snapshots: Slab::new(), slot_by_node, capacity, pinned_nodes }
    }

    pub fn find_slot(&self, node: NodeId) -> Option<StateSlot> {
        self.slot_by_node.get(&node).copied()
    }

    pub fn get_snapshot(&mut self, slot: StateSlot) -> &mut Snapshot {
        &mut self.snapshots[slot]
    }

    /// The owner of each snapshot.
    pub fn iter_owners(&self) -> impl Iterator<Item = Option<StateOwner>> {
        self.snapshots.iter().map(|(_, snapshot)| snapshot.owner)
    }

    pub fn clear_owners(&mut self) {
        self.snapshots.iter_mut().for_each(|(_, snapshot)| snapshot.owner = None);
    }

    pub fn pin_prefix(&mut self, node: NodeId) {
        *self.pinned_nodes.entry(node).or_default() += 1;
    }

    pub fn unpin_prefix(&mut self, node: NodeId) {
        if let Some(count @ 2..) = self.pinned_nodes.remove(&node) {
            self.pinned_nodes.insert(node, count - 1);
        }
    }

    pub fn list_pinned_nodes(&self) -> Vec<NodeId> {
        self.pinned_nodes.keys().copied().collect()
    }

    /// Frees the snapshot of `node`, if it has one.
    pub fn remove_snapshot(&mut self, node: NodeId) {
        if let Some(slot) = self.slot_by_node.remove(&node) {
            self.snapshots.remove(slot);
        }
    }

    /// See [`Snapshot::is_superseded`].
    pub fn mark_superseded(&mut self, node: NodeId) {
        if let Some(slot) = self.find_slot(node) {
            self.snapshots[slot].is_superseded = !self.snapshots[slot].is_checkpoint;
        }
    }

    /// Frees the superseded snapshots without an owner. The others become ordinary snapshots.
    pub fn remove_superseded(&mut self) {
        self.snapshots.retain(|_, snapshot| {
            let is_obsolete = std::mem::take(&mut snapshot.is_superseded) && snapshot.owner.is_none();
            if is_obsolete {
                self.slot_by_node.remove(&snapshot.node);
            }
            !is_obsolete
        });
    }

    /// Frees the least recently used snapshots without an owner, until `max_count` remain.
    pub fn limit_unowned(&mut self, max_count: usize) {
        let unowned = self.snapshots.iter().filter(|(_, snapshot)| snapshot.owner.is_none());
        let mut unowned = Vec::from_iter(unowned.map(|(_, snapshot)| (snapshot.last_step, snapshot.node)));
        unowned.sort_by_key(|&(last_step, _)| Reverse(last_step));
        unowned.into_iter().skip(max_count).for_each(|(_, node)| self.remove_snapshot(node));
    }

    /// Evicts snapshots that `step` does not read until `free_count` slots are free. Returns whether they are.
    pub fn evict_until_free(&mut self, free_count: usize, claim: StateClaim, step: u64) -> bool {
        while self.snapshots.len() + free_count > self.capacity {
            if claim == StateClaim::Draft && 4 * self.snapshots.len() <= 3 * self.capacity {
                return false;
            }
            let Some(node) = self.select_victim(claim, step) else { return false };
            self.remove_snapshot(node);
        }
        true
    }

    /// Stores one step's new snapshots, each in the slot of the snapshot that it overwrites or else in a free slot.
    /// Returns their slots.
    pub fn insert_snapshots(&mut self, entries: Vec<(Snapshot, Option<StateSlot>)>) -> Vec<StateSlot> {
        for slot in entries.iter().filter_map(|(_, overwritten)| *overwritten) {
            self.slot_by_node.remove(&self.snapshots[slot].node);
        }
        // A recomputed node's old slot is freed last, because the step may read it.
        let (mut slots, mut replaced_slots) = (Vec::new(), Vec::new());
        for (snapshot, overwritten) in entries {
            let node = snapshot.node;
            let slot = match overwritten {
                Some(slot) => {
                    self.snapshots[slot] = snapshot;
                    slot
                }
                None => self.snapshots.insert(snapshot),
            };
            if let Some(replaced) = self.slot_by_node.insert(node, slot) {
                self.snapshots[slot].is_checkpoint |= self.snapshots[replaced].is_checkpoint;
                replaced_slots.push(replaced);
            }
            slots.push(slot);
        }
        replaced_slots.into_iter().for_each(|slot| _ = self.snapshots.remove(slot));
        slots
    }

    /// Selects the least recently used snapshot without an owner, or else that of the lowest-priority owner. The first
    /// request evicts its own client's sequences last, since it needs them at every turn.
    fn select_victim(&self, claim: StateClaim, step: u64) -> Option<NodeId> {
        let rank_snapshot = |snapshot: &Snapshot| match (snapshot.owner, claim) {
            (None, _) => Some((2, None, Reverse(snapshot.last_step))),
            (Some(owner), StateClaim::FirstRequest(first)) => {
                let is_own = owner.priority == first.priority && owner.kind == OwnerKind::IdleSequence;
                Some((u8::from(!is_own), Some(owner), Reverse(snapshot.last_step)))
            }
            (Some(owner), StateClaim::Owner(claimant)) if owner > claimant => {
                Some((1, Some(owner), Reverse(snapshot.last_step)))
            }
            (Some(_), _) => None,
        };
        let candidates = self.snapshots.iter().filter(|(_, snapshot)| snapshot.last_step != step);
        let ranked = candidates.filter_map(|(_, snapshot)| Some((rank_snapshot(snapshot)?, snapshot.node)));
        ranked.max_by_key(|&(rank, _)| rank).map(|(_, node)| node)
    }
}
