//! The input of one decoder step, and the KV cache pages and recurrent states that it refers to.

use std::ops::Range;

use rustc_hash::FxHashMap;

/// The consecutive positions in one KV cache page. A page starts at a multiple of this within its sequence.
pub const PAGE_TOKENS: usize = 16;

pub type PageId = usize;
/// The storage for one sequence's state in every recurrent layer of a model.
pub type StateSlot = usize;

/// The size of one model's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheCapacity {
    pub page_count: usize,
    /// A model without recurrent layers ignores it.
    pub state_count: usize,
}

impl CacheCapacity {
    /// A capacity without recurrent states.
    #[cfg(any(test, feature = "internals"))]
    pub fn from_pages(page_count: usize) -> Self {
        Self { page_count, state_count: 0 }
    }

    /// The largest capacity within both.
    pub fn intersect(self, other: Self) -> Self {
        Self {
            page_count: self.page_count.min(other.page_count),
            state_count: self.state_count.min(other.state_count),
        }
    }
}

/// The dimensions of a model's KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub layer_count: usize,
    pub kv_head_count: usize,
    /// A multiple of 16.
    pub head_size: usize,
}

/// One token's position, and its sequence's page table up to at least that position.
#[derive(Clone, Copy, Debug)]
pub struct AttentionRow<'a> {
    pub position: usize,
    pub pages: &'a [PageId],
}

/// A fork inside a page: `destination` starts with a copy of the first `token_count` positions of `source`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    pub source: PageId,
    pub destination: PageId,
    pub token_count: usize,
}

/// The recurrent state before the first row of a [`StateRun`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSource {
    /// The run starts a sequence.
    Zero,
    Slot(StateSlot),
    /// The state after the preceding run of the same chain.
    PreviousRun,
}

/// Consecutive rows of a batch, at consecutive positions of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateRun {
    /// Not empty.
    pub rows: Range<usize>,
    pub source: StateSource,
    /// Receives the state after the last row. It may equal the source.
    pub destination: Option<StateSlot>,
}

/// The tokens of one step. A row may attend to other rows of the same batch, in any order.
#[derive(Default)]
pub struct Batch<'a> {
    /// One per row.
    pub tokens: Vec<u32>,
    pub rows: Vec<AttentionRow<'a>>,
    /// Applied in order, after each layer has stored the keys and values of `rows`.
    pub copies: Vec<PageCopy>,
    /// The rows whose logits are requested, in ascending order.
    pub logit_rows: Vec<usize>,
    /// The rows whose residual stream after the middle layer is requested. A row may be repeated.
    pub hidden_state_rows: Vec<usize>,
    /// By row, whether it is rotated with the long RoPE frequencies. It may be empty if no row is.
    pub uses_long_rope: Vec<bool>,
    /// For a model with recurrent layers, runs that cover each row once. A chain's runs execute in order, so a fork
    /// can read what an earlier run wrote. Chains are independent: no other chain accesses a slot that one writes.
    pub state_chains: Vec<Vec<StateRun>>,
}

impl Batch<'_> {
    pub fn is_long_rope_row(&self, row: usize) -> bool {
        self.uses_long_rope.get(row) == Some(&true)
    }

    /// Panics unless `state_chains` has its documented invariants, and its slots are below `slot_count`. Kernels
    /// rely on this to run the chains in parallel.
    pub fn check_state_chains(&self, slot_count: usize) {
        let mut run_counts = vec![0_usize; self.rows.len()];
        let mut writer_by_slot = FxHashMap::default();
        let chains = self.state_chains.iter().enumerate();
        let runs = chains.flat_map(|(index, chain)| chain.iter().map(move |run| (index, run)));
        writer_by_slot.extend(runs.clone().filter_map(|(index, run)| Some((run.destination?, index))));
        for (index, run) in runs {
            assert!(!run.rows.is_empty(), "a state run has no rows");
            run_counts[run.rows.clone()].iter_mut().for_each(|count| *count += 1);
            let source = if let StateSource::Slot(slot) = run.source { Some(slot) } else { None };
            for slot in source.into_iter().chain(run.destination) {
                assert!(slot < slot_count, "state slot {slot} is out of range for {slot_count} slots");
                let is_exclusive = writer_by_slot.get(&slot).is_none_or(|&writer| writer == index);
                assert!(is_exclusive, "state slot {slot} is written by one chain and accessed by another");
            }
        }
        assert!(run_counts.iter().all(|&count| count == 1), "each row must be in exactly one state run");
        let has_source = |chain: &Vec<StateRun>| chain[0].source != StateSource::PreviousRun;
        assert!(self.state_chains.iter().all(has_source), "a state chain starts without a source");
    }
}

/// The step sizes that suit a device.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// The row count from which a step is compute-bound rather than memory-bound.
    pub target_rows: usize,
    pub max_rows: usize,
    /// The limit on logit rows × vocabulary size.
    pub max_logits: usize,
    /// The row count up to which draft tokens may fill a step. One more row in a step of `n` rows is assumed to
    /// cost `n / max_draft_step_rows` of the time that an accepted draft saves.
    pub max_draft_step_rows: usize,
}

impl BatchLimits {
    pub fn get_max_logit_rows(self, vocab_size: usize) -> usize {
        (self.max_logits / vocab_size).clamp(1, self.max_rows)
    }
}
