//! Decides, for one hybrid model and step, which rows are replayed and which states are kept.
//!
//! The rows form a forest whose roots continue snapshots or start sequences. The last row of each request needs a
//! slot, which is reserved when the row is added; a tree may use its source's slot for one of them. All other
//! snapshots are optional, and get the slots that remain.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::chains::{RowParent, StateForest};
use crate::backend::{StateRun, StateSlot};
use crate::engine::admission::Priority;
use crate::engine::kv_cache::{
    KvCacheManager, NodeId, OutOfPages, OwnerKind, PageAccess, PrefixTree, ROOT, Snapshot, StateClaim,
    StateOwner, StatePool,
};

/// With prefix caching, a prompt's checkpoint is this many tokens before its end, because a chat template may render
/// the start of the response differently once that is history.
const CHAT_CHECKPOINT_MARGIN: usize = 16;
/// A fork or a prompt's end gets no checkpoint within this many tokens after another.
const MIN_CHECKPOINT_SPACING: usize = 32;
/// An unforeseen fork replays at most this many tokens, or [`MAX_REPLAY_DIVISOR`]'s share of a longer sequence.
const MAX_CHECKPOINT_SPACING: usize = 256;
/// It makes the number of checkpoints logarithmic in a sequence's length.
const MAX_REPLAY_DIVISOR: usize = 8;

pub struct PlannedRow {
    node: NodeId,
    /// The highest-priority owner for which this row has the nearest state.
    pub owner: Option<StateOwner>,
    /// Of the request that added the row.
    pub priority: Priority,
    /// Set if a slot is reserved for the row.
    claim: Option<StateClaim>,
    is_prompt_end: bool,
}

/// A snapshot that the step keeps only if a slot is available.
#[derive(Clone, Copy)]
enum OptionalSnapshot {
    Row(usize),
    Source(StateSlot),
}

/// Rows have the indices of the batch builder.
#[derive(Default)]
pub struct StatePlanner {
    rows: Vec<PlannedRow>,
    forest: StateForest,
    row_by_node: FxHashMap<NodeId, usize>,
    /// The slots that roots read, and whether each may be overwritten.
    sources: BTreeMap<StateSlot, bool>,
    /// The free slots that the rows need besides the sources that they may overwrite.
    reserved_count: usize,
    /// The node of the current request that precedes its prompt's end by the checkpoint margin.
    prompt_end: Option<NodeId>,
}

/// The parts of a hybrid model's cache.
fn split_cache(cache: &mut KvCacheManager) -> (&PrefixTree, &mut StatePool) {
    (&cache.tree, cache.states.as_mut().expect("a hybrid model has a state pool"))
}

impl StatePlanner {
    pub fn find_row(&mut self, node: NodeId) -> Option<&mut PlannedRow> {
        self.row_by_node.get(&node).map(|&row| &mut self.rows[row])
    }

    /// Protects the snapshot from which `node` will be computed, so that a pooled request cannot evict its own.
    pub fn pin_source(&self, cache: &mut KvCacheManager, node: NodeId, access: PageAccess) {
        let (tree, pool) = split_cache(cache);
        let source = tree.iter_path(node).skip(1).find_map(|node| self.find_state(pool, node));
        if let Some(RowParent::Snapshot(slot)) = source {
            let snapshot = pool.get_snapshot(slot);
            snapshot.last_step = access.step;
            snapshot.max_priority = snapshot.max_priority.min(access.priority);
        }
    }

    /// The ancestors of `node` that need a row before it, deepest first, whether or not they are cached.
    pub fn list_missing_ancestors(&mut self, cache: &mut KvCacheManager, node: NodeId) -> Vec<NodeId> {
        if self.row_by_node.contains_key(&node) {
            return Vec::new();
        }
        let margin = if cache.enable_prefix_caching { CHAT_CHECKPOINT_MARGIN } else { 1 };
        let (tree, pool) = split_cache(cache);
        let path = tree.iter_path(node).skip(1);
        let ancestors = Vec::from_iter(path.take_while(|&node| self.find_state(pool, node).is_none()));
        self.prompt_end = ancestors.get(margin - 1).copied();
        ancestors
    }

    /// Ensures that a slot is available for the state after `node`, whose parent has a row or a pinned snapshot. The
    /// result is the argument of [`Self::add_row`].
    pub fn reserve_slot(
        &mut self,
        cache: &mut KvCacheManager,
        node: NodeId,
        PageAccess { step, claim, .. }: PageAccess,
    ) -> Result<RowParent, OutOfPages> {
        let (tree, pool) = split_cache(cache);
        let parent = self.find_state(pool, tree.get_parent(node)).expect("the parent's state is available");
        let has_slot = match parent {
            RowParent::Row(row) => self.can_take_reservation(row, claim),
            RowParent::Snapshot(slot) if !self.sources.contains_key(&slot) => {
                *self.sources.entry(slot).or_insert(claim.can_overwrite(pool.get_snapshot(slot)))
            }
            _ => false,
        };
        if has_slot {
            return Ok(parent);
        }
        if pool.evict_until_free(self.reserved_count + 1, claim, step) {
            self.reserved_count += 1;
        } else if let StateClaim::FirstRequest(_) = claim
            && let Some(can_overwrite) = self.sources.values_mut().find(|can_overwrite| !**can_overwrite)
        {
            *can_overwrite = true;
        } else {
            return Err(OutOfPages);
        }
        Ok(parent)
    }

    pub fn add_row(
        &mut self,
        node: NodeId,
        parent: RowParent,
        PageAccess { priority, claim, .. }: PageAccess,
    ) {
        if let RowParent::Row(row) = parent
            && self.can_take_reservation(row, claim)
        {
            self.rows[row].claim = None;
        }
        let is_prompt_end = self.prompt_end == Some(node);
        self.row_by_node.insert(node, self.rows.len());
        self.rows.push(PlannedRow { node, owner: None, priority, claim: Some(claim), is_prompt_end });
        self.forest.parents.push(parent);
    }

    /// Selects the snapshots that `step` writes, and records them in the cache. All rows and owners must be final.
    pub fn assign_slots(&mut self, cache: &mut KvCacheManager, step: u64) {
        let (tree, pool) = split_cache(cache);
        let snapshots = self.create_snapshots(tree, pool, step);
        let mut is_kept = Vec::from_iter(self.rows.iter().map(|row| row.claim.is_some()));
        let mut overwriting_rows = self.forest.find_last_leaves_by_source();
        overwriting_rows.retain(|slot, _| self.sources[slot]);
        let mut free_count = is_kept.iter().filter(|&&is_kept| is_kept).count() - overwriting_rows.len();

        let get_claim = |snapshot: &Snapshot| {
            snapshot.owner.map(StateClaim::Owner).or(snapshot.is_checkpoint.then_some(StateClaim::Unowned))
        };
        let mut candidates = Vec::new();
        for &slot in overwriting_rows.keys() {
            candidates.extend(
                get_claim(pool.get_snapshot(slot)).map(|claim| (claim, OptionalSnapshot::Source(slot))),
            );
        }
        // Deepest first, so that a long prefill with few slots keeps its last checkpoints.
        for (row, snapshot) in snapshots.iter().enumerate().rev() {
            if !is_kept[row] && pool.find_slot(snapshot.node).is_none() {
                candidates.extend(get_claim(snapshot).map(|claim| (claim, OptionalSnapshot::Row(row))));
            }
        }
        candidates.sort_by_key(|&(claim, _)| claim);
        for (claim, candidate) in candidates {
            if !pool.evict_until_free(free_count + 1, claim, step) {
                break;
            }
            free_count += 1;
            match candidate {
                OptionalSnapshot::Row(row) => is_kept[row] = true,
                OptionalSnapshot::Source(slot) => _ = overwriting_rows.remove(&slot),
            }
        }

        let overwritten_slots =
            FxHashMap::from_iter(overwriting_rows.iter().map(|(&slot, &row)| (row, slot)));
        let kept_snapshots = snapshots.into_iter().enumerate().filter(|&(row, _)| is_kept[row]);
        let entries = kept_snapshots.map(|(row, snapshot)| (snapshot, overwritten_slots.get(&row).copied()));
        let mut slots = pool.insert_snapshots(entries.collect()).into_iter();
        self.forest.destinations =
            is_kept.iter().map(|&is_kept| is_kept.then(|| slots.next()).flatten()).collect();
    }

    /// `batch_indices` maps each row to its index in the batch.
    pub fn build_chains(&self, batch_indices: &[usize]) -> Vec<Vec<StateRun>> {
        self.forest.build_chains(batch_indices)
    }

    /// Where the state after `node` is available, if it is.
    fn find_state(&self, pool: &StatePool, node: NodeId) -> Option<RowParent> {
        let row = self.row_by_node.get(&node).copied().map(RowParent::Row);
        row.or_else(|| pool.find_slot(node).map(RowParent::Snapshot))
            .or((node == ROOT).then_some(RowParent::Zero))
    }

    /// A request passes its reservation on from row to row. A draft does not, because it may be rejected.
    fn can_take_reservation(&self, row: usize, claim: StateClaim) -> bool {
        claim != StateClaim::Draft && self.rows[row].claim == Some(claim)
    }

    /// By row, the snapshot that would be stored for it.
    fn create_snapshots(&self, tree: &PrefixTree, pool: &mut StatePool, step: u64) -> Vec<Snapshot> {
        let mut snapshots: Vec<Snapshot> = Vec::with_capacity(self.rows.len());
        for (row, &parent) in self.rows.iter().zip(&self.forest.parents) {
            let previous_length = match parent {
                RowParent::Zero => 0,
                RowParent::Snapshot(slot) => pool.get_snapshot(slot).checkpoint_length,
                RowParent::Row(parent) => snapshots[parent].checkpoint_length,
            };
            let length = tree.get_length(row.node);
            let spacing = if row.owner.is_some_and(|owner| owner.kind == OwnerKind::PinnedPrefix) {
                0
            } else if row.is_prompt_end || tree[row.node].is_fork() {
                MIN_CHECKPOINT_SPACING
            } else {
                MAX_CHECKPOINT_SPACING.max(length / MAX_REPLAY_DIVISOR)
            };
            let is_checkpoint = length - previous_length >= spacing;
            snapshots.push(Snapshot {
                node: row.node,
                owner: row.owner,
                max_priority: row.priority,
                last_step: step,
                is_checkpoint,
                checkpoint_length: if is_checkpoint { length } else { previous_length },
                is_superseded: false,
            });
        }
        snapshots
    }
}
