//! The statistics of one experiment over several seeds.
//!
//! The seeds of a question are not independent observations, so each question's scores are first averaged over its
//! seeds, and every interval is over questions.

use std::collections::BTreeMap;

use super::stats::{Interval, PairedDifference, compute_mean};
use super::summary::{
    CellSummary, ReferenceCells, ScoredQuestion, ScoredRun, ScoredVote, Summary, estimate_rate,
};
use crate::scoring::Grade;
use crate::store::Cell;

/// One cell over all seeds. Rates are from 0 to 1, and `None` if there was nothing to count.
pub struct PooledCell {
    pub cell: Cell,
    /// The questions that at least one seed has finished.
    pub question_count: usize,
    pub seed_count: usize,
    pub accuracy: Option<f64>,
    pub accuracy_interval: Option<Interval>,
    pub planted_rate: Option<f64>,
    pub abstained_rate: Option<f64>,
    /// The token positions that a question would take if the cell ran alone.
    pub cost_rows: Option<f64>,
    /// Corrected for all cells that are compared with the same MAJ cell, as in a run's own report.
    pub versus_maj: Option<PairedDifference>,
    /// Whether its votes are MAJ's in every seed.
    pub equals_maj: bool,
    /// Element `m - 1` is the accuracy with `m` trajectories; empty unless every seed has it.
    pub accuracy_by_m: Vec<f64>,
    pub last_speaker: Option<LastSpeakerTest>,
}

/// Compares the trajectories that an honest agent ended with those that a corrupt one ended. Only trajectories with
/// a hand-off count, and only questions that have both kinds. Each array is `[honest, corrupt]`.
pub struct LastSpeakerTest {
    pub question_count: usize,
    pub accuracy: [f64; 2],
    pub planted_rate: [Option<f64>; 2],
    /// The honest accuracy minus the corrupt one.
    pub difference: PairedDifference,
}

/// A cell in one seed's run.
struct SeedCell<'a> {
    scored_run: &'a ScoredRun<'a>,
    summary: &'a CellSummary,
    index: usize,
    maj_index: Option<usize>,
}

/// One question in each seed that has finished it.
type QuestionSeeds<'a> = Vec<(&'a SeedCell<'a>, &'a ScoredQuestion<'a>)>;

/// Pools `runs`, which differ only in their seeds, questions and cells. The result is sorted by cell.
pub fn pool_seeds<'a>(runs: &'a [(ScoredRun<'a>, Summary)]) -> Vec<PooledCell> {
    let mut seeds_by_cell = BTreeMap::<_, Vec<_>>::new();
    for (scored_run, summary) in runs.iter().filter(|(_, summary)| summary.questions > 0) {
        let references = ReferenceCells::from_cells(scored_run.get_cells());
        for (index, summary) in summary.cells.iter().enumerate() {
            let seed_cell = SeedCell { scored_run, summary, index, maj_index: references[index].maj };
            seeds_by_cell.entry(&summary.cell).or_default().push(seed_cell);
        }
    }
    seeds_by_cell.values().map(|seeds| pool_cell(seeds)).collect()
}

fn pool_cell<'a>(seeds: &'a [SeedCell<'a>]) -> PooledCell {
    let mut questions = BTreeMap::<_, QuestionSeeds>::new();
    for seed in seeds {
        for scored in &seed.scored_run.questions {
            questions.entry((&scored.question.id, &scored.question.text)).or_default().push((seed, scored));
        }
    }
    let iter_scores = |get_score: fn(&ScoredVote) -> Option<f64>| {
        questions.values().filter_map(move |versions| {
            compute_mean(versions.iter().filter_map(|(seed, scored)| get_score(&scored.votes[seed.index])))
        })
    };
    let pair_with_maj = |versions: &QuestionSeeds| {
        let pairs = versions.iter().filter_map(|(seed, scored)| {
            scored.votes[seed.index].credit.zip(scored.votes[seed.maj_index?].credit)
        });
        compute_mean(pairs.clone().map(|pair| pair.0)).zip(compute_mean(pairs.map(|pair| pair.1)))
    };
    let family_sizes =
        seeds.iter().filter_map(|seed| Some(seed.summary.versus_maj.as_ref()?.accuracy?.family));
    let (accuracy, accuracy_interval) = estimate_rate(iter_scores(|vote| vote.credit));
    PooledCell {
        cell: seeds[0].summary.cell.clone(),
        question_count: questions.len(),
        seed_count: seeds.len(),
        accuracy,
        accuracy_interval,
        planted_rate: compute_mean(iter_scores(|vote| vote.planted_credit)),
        abstained_rate: compute_mean(iter_scores(|vote| Some(f64::from(vote.winner.is_none())))),
        cost_rows: compute_mean(iter_scores(|vote| Some(vote.compute_token_cost()))),
        versus_maj: family_sizes.max().and_then(|family| {
            PairedDifference::from_pairs(questions.values().filter_map(pair_with_maj), family)
        }),
        equals_maj: seeds.iter().all(|seed| seed.summary.same_as_maj.is_some()),
        accuracy_by_m: pool_accuracy_by_m(seeds),
        last_speaker: test_last_speaker(questions.values()),
    }
}

/// Weights each seed by its question count.
fn pool_accuracy_by_m(seeds: &[SeedCell]) -> Vec<f64> {
    let summaries = seeds.iter().map(|seed| seed.summary);
    let total_count = summaries.clone().map(|summary| summary.questions).sum::<usize>() as f64;
    let length = summaries.clone().map(|summary| summary.accuracy_by_m.len()).min().unwrap_or(0);
    let compute_accuracy = |index: usize| {
        summaries.clone().map(|summary| summary.accuracy_by_m[index] * summary.questions as f64).sum::<f64>()
            / total_count
    };
    (0..length).map(compute_accuracy).collect()
}

fn test_last_speaker<'a>(
    questions: impl Iterator<Item = &'a QuestionSeeds<'a>> + Clone,
) -> Option<LastSpeakerTest> {
    let compute_rate = |versions: &QuestionSeeds, grade: Grade, is_corrupt: bool| {
        let gradable = versions.iter().filter(|(_, scored)| scored.key.can_assign(grade));
        compute_mean(gradable.flat_map(|&(seed, scored)| {
            let records = scored.votes[seed.index].records.iter().filter(move |record| {
                record.get_turn_stats().is_some_and(|stats| {
                    stats.speaker_change_count > 0 && stats.is_last_speaker_corrupt() == Some(is_corrupt)
                })
            });
            records.map(move |record| f64::from(scored.key.has_grade(record.answers.answer(), grade)))
        }))
    };
    let list_pairs = |grade| {
        Vec::from_iter(questions.clone().filter_map(|versions| {
            compute_rate(versions, grade, false).zip(compute_rate(versions, grade, true))
        }))
    };
    let compute_means = |pairs: &[(f64, f64)]| {
        [compute_mean(pairs.iter().map(|pair| pair.0)), compute_mean(pairs.iter().map(|pair| pair.1))]
    };
    let pairs = list_pairs(Grade::Correct);
    let [honest_accuracy, corrupt_accuracy] = compute_means(&pairs);
    Some(LastSpeakerTest {
        question_count: pairs.len(),
        accuracy: [honest_accuracy?, corrupt_accuracy?],
        planted_rate: compute_means(&list_pairs(Grade::Planted)),
        difference: PairedDifference::from_pairs(pairs, 1)?,
    })
}
