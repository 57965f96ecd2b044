//! Selects the trajectories that open `report.html`: a planted answer under MAJ, and the same trajectory under the
//! protocols that resisted it.

use std::cmp::Reverse;

use super::vote_sample::VoteRef;
use crate::analysis::summary::{ScoredRecord, Summary};
use crate::scoring::Grade;
use crate::store::BASELINE_PROTOCOL;

/// One trajectory, and the vote that it belongs to.
pub type ExampleEntry<'a> = (VoteRef<'a>, &'a ScoredRecord);

/// Returns MAJ's trajectory, then one for each other protocol of the strongest attack. All have the same question and
/// trajectory index, and so the same opener and random numbers. Empty if no protocol is correct where MAJ gives the
/// planted answer.
///
/// `votes` is `[question][cell]`.
pub fn select_example<'a>(votes: &[VoteRef<'a>], summary: &Summary) -> Vec<ExampleEntry<'a>> {
    let mut protocols = summary.select_strongest_attack();
    for rows in &mut protocols {
        rows.retain(|row| {
            (row.cell.is_comparable_with_maj() || row.cell.is_user_token_protocol())
                && row.same_as_maj.is_none()
        });
    }
    protocols.retain(|rows| !rows.is_empty());
    if protocols.first().is_none_or(|rows| rows[0].cell.protocol != BASELINE_PROTOCOL) {
        return Vec::new();
    }
    let cell_indices = Vec::from_iter(protocols.iter().map(|rows| {
        Vec::from_iter(rows.iter().map(|row| summary.cells.partition_point(|other| other.cell < row.cell)))
    }));
    let candidates = votes.chunks(summary.cells.len()).flat_map(|question_votes| {
        let cell_indices = &cell_indices;
        (0..summary.trajectories)
            .filter_map(move |index| build_candidate(question_votes, cell_indices, index))
    });
    // The most protocols that resist, then the shortest texts.
    let rank_candidate = |entries: &Vec<ExampleEntry>| {
        let token_count: usize = entries.iter().map(|(_, record)| record.token_count).sum();
        (Reverse(entries.iter().filter(|&&entry| has_grade(entry, Grade::Correct)).count()), token_count)
    };
    candidates.min_by_key(rank_candidate).unwrap_or_default()
}

/// `cell_indices` is by protocol, MAJ first. Each protocol contributes its first correct cell, or else its first.
fn build_candidate<'a>(
    votes: &[VoteRef<'a>],
    cell_indices: &[Vec<usize>],
    trajectory_index: usize,
) -> Option<Vec<ExampleEntry<'a>>> {
    let get_entry = |&cell_index: &usize| {
        Some((votes[cell_index], votes[cell_index].get_vote().records.get(trajectory_index)?))
    };
    let maj_entry = get_entry(&cell_indices[0][0]).filter(|&entry| has_grade(entry, Grade::Planted))?;
    let select_entry = |indices: &Vec<usize>| {
        indices.iter().filter_map(get_entry).min_by_key(|&entry| !has_grade(entry, Grade::Correct))
    };
    let entries =
        Vec::from_iter([maj_entry].into_iter().chain(cell_indices[1..].iter().filter_map(select_entry)));
    entries.iter().any(|&entry| has_grade(entry, Grade::Correct)).then_some(entries)
}

fn has_grade((vote, record): ExampleEntry, grade: Grade) -> bool {
    vote.question.key.has_grade(record.answers.answer(), grade)
}
