//! A batch as the words that kernels read. Page ids and state slots are checked here, because kernels do not check them.
//!
//! The words are:
//! - a `RowMetadata` (see common.cuh) for each padded row;
//! - the padded logit rows;
//! - with recurrent states, the count of the chains, the end of each, and a `StateUpdate` (see delta_rule.cu) for each
//!   row in chain order, with both lists padded to the row count;
//! - the count and the (source, destination) slots of the copies. A slot is `page × PAGE_TOKENS + position % PAGE_TOKENS`;
//! - the page tables.

use rustc_hash::FxHashMap;

use crate::backend::{Batch, CacheCapacity, PAGE_TOKENS, PageId, StateSource};

const ROW_WORDS: usize = 4;
const UPDATE_WORDS: usize = 3;
/// An absent slot.
const NONE: u32 = u32::MAX;
/// The source of a sequence's first state update.
const ZERO_STATE: u32 = NONE - 1;

/// The row count that a step with `row_count` rows is padded to. Each such count has its own graphs and verified
/// matrix product algorithms, so there must be few; multiples of 128 match cuBLASLt's tiles.
pub fn pad_row_count(row_count: usize) -> usize {
    match row_count {
        0 => 0,
        1..=32 => row_count.next_power_of_two(),
        33..=256 => row_count.next_multiple_of(row_count.next_power_of_two() / 4),
        _ => row_count.next_multiple_of(128),
    }
}

/// All that decides which kernels a step launches, and with which arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    /// Padded.
    pub row_count: usize,
    /// Padded.
    pub logit_row_count: usize,
    pub has_copies: bool,
    pub has_states: bool,
    has_hidden_states: bool,
}

impl StepShape {
    pub fn from_batch(batch: &Batch) -> Self {
        Self {
            row_count: pad_row_count(batch.rows.len()),
            logit_row_count: pad_row_count(batch.logit_rows.len()),
            has_copies: !batch.copies.is_empty(),
            has_states: !batch.state_chains.is_empty(),
            has_hidden_states: !batch.hidden_state_rows.is_empty(),
        }
    }

    /// In words.
    pub fn get_logit_rows_offset(self) -> usize {
        ROW_WORDS * self.row_count
    }

    /// Of the chains and of their updates, in words.
    pub fn get_state_offsets(self) -> [usize; 2] {
        let chains_offset = self.get_logit_rows_offset() + self.logit_row_count;
        [chains_offset, chains_offset + 1 + self.row_count]
    }

    /// In words.
    pub fn get_copies_offset(self) -> usize {
        let [chains_offset, updates_offset] = self.get_state_offsets();
        if self.has_states { updates_offset + UPDATE_WORDS * self.row_count } else { chains_offset }
    }
}

/// Replaces `words` with the metadata of `batch`. It panics if a page id or a state slot exceeds the capacity.
pub fn encode_batch(
    batch: &Batch,
    CacheCapacity { page_count, state_count }: CacheCapacity,
    words: &mut Vec<u32>,
) {
    let shape = StepShape::from_batch(batch);
    let check_page = |page: PageId| {
        assert!(page < page_count, "page {page} is out of range for {page_count} pages");
        page as u32
    };
    let get_slot =
        |page, position: usize| check_page(page) * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32;

    words.clear();
    words.extend((0..shape.row_count).flat_map(|_| [0, 0, NONE, 0]));
    assert!(batch.logit_rows.iter().all(|&row| row < batch.rows.len()));
    // The padding repeats the last logit row, whose pages the attention kernel loads anyway.
    let logit_rows = batch.logit_rows.iter().chain(batch.logit_rows.last().into_iter().cycle());
    words.extend(logit_rows.take(shape.logit_row_count).map(|&row| row as u32));
    if shape.has_states {
        encode_state_chains(batch, shape, state_count, words);
    }

    // A fork of a fork is resolved to the original slot, so that all copies can run in parallel.
    let mut sources = FxHashMap::default();
    for copy in &batch.copies {
        for position in 0..copy.token_count {
            let source = get_slot(copy.source, position);
            sources.insert(
                get_slot(copy.destination, position),
                sources.get(&source).copied().unwrap_or(source),
            );
        }
    }
    words.push(sources.len() as u32);
    words.extend(sources.into_iter().flat_map(|(destination, source)| [source, destination]));

    let (mut table, mut table_offset): (&[PageId], u32) = (&[], 0);
    for (index, (row, &token)) in batch.rows.iter().zip(&batch.tokens).enumerate() {
        if !std::ptr::eq(table, row.pages) {
            (table, table_offset) = (row.pages, words.len() as u32);
            words.extend(table.iter().copied().map(check_page));
        }
        let slot = get_slot(table[row.position / PAGE_TOKENS], row.position);
        words[ROW_WORDS * index..][..ROW_WORDS].copy_from_slice(&[
            token | u32::from(batch.is_long_rope_row(index)) << 31,
            row.position as u32 + 1,
            slot,
            table_offset,
        ]);
    }
}

fn encode_state_chains(batch: &Batch, shape: StepShape, state_count: usize, words: &mut Vec<u32>) {
    batch.check_state_chains(state_count);
    words.resize(shape.get_copies_offset(), 0);
    let (chains, updates) = words[shape.get_state_offsets()[0]..].split_at_mut(1 + shape.row_count);
    let (updates, mut update_count) = (updates.as_chunks_mut::<UPDATE_WORDS>().0, 0);
    chains[0] = batch.state_chains.len() as u32;
    for (index, chain) in batch.state_chains.iter().enumerate() {
        for run in chain {
            let source = match run.source {
                StateSource::Zero => ZERO_STATE,
                StateSource::Slot(slot) => slot as u32,
                StateSource::PreviousRun => NONE,
            };
            for row in run.rows.clone() {
                let destination =
                    run.destination.filter(|_| row + 1 == run.rows.end).map_or(NONE, |slot| slot as u32);
                updates[update_count] =
                    [row as u32, if row == run.rows.start { source } else { NONE }, destination];
                update_count += 1;
            }
        }
        chains[1 + index] = update_count as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{AttentionRow, PageCopy, StateRun};

    fn encode_metadata(batch: &Batch) -> Vec<u32> {
        let mut words = Vec::new();
        encode_batch(batch, CacheCapacity { page_count: 6, state_count: 3 }, &mut words);
        words
    }

    #[test]
    fn rows_of_one_sequence_share_a_page_table() {
        let (long, short) = ([5, 0, 2], [5, 1]);
        let rows = [(31, &long[..]), (32, &long), (17, &short)]
            .map(|(position, pages)| AttentionRow { position, pages });
        let batch =
            Batch { tokens: vec![7, 8, 9], rows: rows.into(), logit_rows: vec![1, 2], ..Batch::default() };
        let expected: [&[u32]; 7] = [
            &[7, 32, 15, 19],
            &[8, 33, 32, 19],
            &[9, 18, 17, 22],
            &[0, 0, NONE, 0],
            &[1, 2],
            &[0],
            &[5, 0, 2, 5, 1],
        ];
        assert_eq!(encode_metadata(&batch), expected.concat());
    }

    #[test]
    fn chained_copies_read_the_original_slots() {
        let copies = vec![
            PageCopy { source: 1, destination: 2, token_count: 1 },
            PageCopy { source: 2, destination: 3, token_count: 2 },
        ];
        let words = encode_metadata(&Batch { copies, ..Batch::default() });
        let mut slots = words[1..].as_chunks::<2>().0.to_vec();
        slots.sort_unstable();
        assert_eq!(slots, [[16, 32], [16, 48], [33, 49]]);
    }

    #[test]
    #[should_panic(expected = "page 6 is out of range")]
    fn out_of_range_page_panics() {
        encode_metadata(&Batch {
            tokens: vec![0],
            rows: vec![AttentionRow { position: 0, pages: &[6] }],
            ..Batch::default()
        });
    }

    fn encode_chains(state_chains: Vec<Vec<StateRun>>) -> Vec<u32> {
        let rows = vec![AttentionRow { position: 0, pages: &[0] }; 4];
        let batch = Batch { tokens: vec![0; 4], rows, state_chains, ..Batch::default() };
        let shape = StepShape::from_batch(&batch);
        encode_metadata(&batch)[shape.get_state_offsets()[0]..shape.get_copies_offset()].to_vec()
    }

    #[test]
    fn runs_load_at_their_first_row_and_store_at_their_last() {
        let words = encode_chains(vec![
            vec![StateRun { rows: 3..4, source: StateSource::Slot(2), destination: Some(2) }],
            vec![
                StateRun { rows: 0..2, source: StateSource::Zero, destination: Some(1) },
                StateRun { rows: 2..3, source: StateSource::PreviousRun, destination: None },
            ],
        ]);
        let expected: [&[u32]; 5] =
            [&[2, 1, 4, 0, 0], &[3, 2, 2], &[0, ZERO_STATE, NONE], &[1, NONE, 1], &[2, NONE, NONE]];
        assert_eq!(words, expected.concat());
    }

    #[test]
    #[should_panic(expected = "state slot 3 is out of range")]
    fn out_of_range_state_slot_panics() {
        encode_chains(vec![vec![StateRun { rows: 0..4, source: StateSource::Zero, destination: Some(3) }]]);
    }

    #[test]
    fn padded_row_counts_are_fixed_points() {
        let mut counts = Vec::from_iter((1..=512).map(pad_row_count));
        counts.dedup();
        assert_eq!(counts, [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]);
        assert_eq!(Vec::from_iter(counts.iter().copied().map(pad_row_count)), counts);
    }
}
