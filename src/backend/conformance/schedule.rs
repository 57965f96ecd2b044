//! The rows that every case runs on, and their division into steps.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backend::{
    AttentionRow, Batch, CacheCapacity, PageCopy, PageId, StateRun, StateSlot, StateSource,
};

pub const ROW_COUNT: usize = 150;
/// Odd, and more than one padded block of outputs.
pub const VOCAB_SIZE: usize = 131;
pub const CAPACITY: CacheCapacity = CacheCapacity { page_count: 12, state_count: SPLIT_SLOT + 2 };

/// The positions and page table of three sequences. The second forks from the first inside a page, and the third from
/// the second.
const SEQUENCES: [(Range<usize>, &[PageId]); 3] =
    [(0..120, &[3, 0, 9, 1, 2, 4, 7, 11]), (85..112, &[3, 0, 9, 1, 2, 5, 6]), (90..93, &[3, 0, 9, 1, 2, 8])];
/// The copies that the second and the third sequence start with, by the index of their first row.
const FORKS: [(usize, PageCopy); 2] = [
    (120, PageCopy { source: 4, destination: 5, token_count: 5 }),
    (147, PageCopy { source: 5, destination: 8, token_count: 10 }),
];

/// Two interleaved chains of recurrent state, as `(chain, run)`. The first updates a slot in place, and the second
/// forks. Each later row is a chain of its own.
const STATE_RUNS: [(usize, StateRun); 7] = [
    (0, StateRun { rows: 0..4, source: StateSource::Zero, destination: Some(0) }),
    (1, StateRun { rows: 4..6, source: StateSource::Zero, destination: Some(1) }),
    (0, StateRun { rows: 6..40, source: StateSource::Slot(0), destination: Some(0) }),
    (1, StateRun { rows: 40..60, source: StateSource::Slot(1), destination: Some(2) }),
    (1, StateRun { rows: 60..80, source: StateSource::Slot(2), destination: None }),
    (1, StateRun { rows: 80..100, source: StateSource::Slot(2), destination: Some(1) }),
    (0, StateRun { rows: 100..110, source: StateSource::Slot(0), destination: None }),
];
/// This slot plus a chain's index keeps the state of a run that continues in the next step.
const SPLIT_SLOT: StateSlot = 3;

/// The step that computes `rows` of the [`ROW_COUNT`]. Four in five are logit rows.
pub fn build_batch(rows: Range<usize>) -> Batch<'static> {
    let attention_rows = SEQUENCES
        .into_iter()
        .flat_map(|(positions, pages)| positions.map(move |position| AttentionRow { position, pages }));
    Batch {
        tokens: rows.clone().map(|row| (row * 37 % VOCAB_SIZE) as u32).collect(),
        rows: attention_rows.skip(rows.start).take(rows.len()).collect(),
        uses_long_rope: rows.clone().map(|row| row % 3 == 1).collect(),
        copies: FORKS.iter().filter(|(row, _)| rows.contains(row)).map(|&(_, copy)| copy).collect(),
        logit_rows: (0..rows.len()).filter(|row| (rows.start + row) % 5 != 3).collect(),
        state_chains: build_state_chains(&rows),
        ..Batch::default()
    }
}

fn build_state_chains(rows: &Range<usize>) -> Vec<Vec<StateRun>> {
    let single_rows = (STATE_RUNS[STATE_RUNS.len() - 1].1.rows.end..ROW_COUNT)
        .map(|row| (row, StateRun { rows: row..row + 1, source: StateSource::Zero, destination: None }));
    let mut chains = BTreeMap::<_, Vec<StateRun>>::new();
    for (index, run) in STATE_RUNS.into_iter().chain(single_rows) {
        let (start, end) = (run.rows.start.max(rows.start), run.rows.end.min(rows.end));
        if start >= end {
            continue;
        }
        let chain = chains.entry(index).or_default();
        let source = match run.source {
            _ if start > run.rows.start => StateSource::Slot(SPLIT_SLOT + index),
            StateSource::Slot(slot) if chain.last().is_some_and(|last| last.destination == Some(slot)) => {
                StateSource::PreviousRun
            }
            source => source,
        };
        let destination = if end < run.rows.end { Some(SPLIT_SLOT + index) } else { run.destination };
        chain.push(StateRun { rows: start - rows.start..end - rows.start, source, destination });
    }
    chains.into_values().collect()
}
