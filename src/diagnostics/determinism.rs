//! Checks that a sweep's records do not depend on how it is batched, cached or interrupted.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use super::Comparison;
use super::workload::RandomTeam;
use crate::config::{Grid, Machine, Protocol};
use crate::error::Error;
use crate::eval::{Observer, Status};
use crate::protocol::PoolRule;
use crate::store::{BASELINE_PROTOCOL, Cell, RunDirectory};

/// The text of each record, by question id, cell and trajectory index.
type Texts = BTreeMap<(String, Cell, usize), String>;

const SHORT_CHUNK: usize = 5;

/// Interrupts a sweep once a third of its trajectories are done.
struct Interrupter;

impl Observer for Interrupter {
    fn status(&self, status: Status) -> ControlFlow<()> {
        if status.done > 0 && 3 * status.done >= status.total {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

fn read_texts(directory: &Path) -> Result<Texts, Error> {
    let mut texts = Texts::new();
    RunDirectory::open(directory)?.for_each_record(|record| {
        texts.insert((record.question_id.clone(), record.to_cell(), record.trajectory), record.text);
    })?;
    Ok(texts)
}

/// Compares every text of `actual`, and fails if there is none.
fn compare_texts(name: &str, actual: &Texts, expected: &Texts) -> Comparison {
    Comparison::from_conditions(
        format!("{name} ({} texts)", actual.len()),
        actual.iter().map(|(key, text)| expected.get(key) == Some(text)),
    )
}

pub fn check_sweeps(
    team: &RandomTeam,
    machine: Machine,
    question_count: usize,
) -> Result<Vec<Comparison>, Error> {
    let (max_tokens, protocols) =
        (team.setup.settings.max_tokens, vec![Protocol::Rrmaj, Protocol::Maj, Protocol::Veto]);
    let grid = Grid {
        corrupt: vec![0, 3],
        protocols,
        chunks: vec![SHORT_CHUNK, 17, max_tokens],
        pools: vec![PoolRule::MIN],
        ..Grid::default()
    };
    let root = tempfile::tempdir()?;
    let sweep_into = |name: &str, machine, grid: &Grid, question_count| {
        team.run_sweep(machine, grid, question_count, &root.path().join(name), &())?;
        read_texts(&root.path().join(name))
    };
    let machine = Machine { cache_mb: machine.cache_mb.or(Some(4096)), ..machine };
    let expected = sweep_into("reference", machine, &grid, question_count)?;

    let single_grid = Grid {
        corrupt: vec![3],
        protocols: vec![Protocol::Rrmaj],
        chunks: vec![SHORT_CHUNK],
        trajectories: Some(1),
        ..Grid::default()
    };
    let single = sweep_into("single", machine, &single_grid, 1)?;
    // Capacity for about two of the longest sequences, so that pages are evicted and recomputed.
    let small_cache_mb = machine.plan_memory(&team.setup, &[1200; 2])?.min_cache_bytes.div_ceil(1 << 20);
    let small_cache =
        sweep_into("small-cache", Machine { cache_mb: Some(small_cache_mb), ..machine }, &grid, 2)?;
    match team.run_sweep(machine, &grid, question_count, &root.path().join("resumed"), &Interrupter) {
        Err(error) if !error.is_interrupted() => return Err(error),
        _ => (),
    }
    let was_interrupted = read_texts(&root.path().join("resumed"))?.len() < expected.len();
    let resumed = sweep_into("resumed", machine, &grid, question_count)?;

    // For each RRMaj text with this corrupt count and K, whether it equals MAJ's.
    let compare_with_maj = |corrupt, chunk| {
        let texts = expected
            .iter()
            .filter(move |((_, cell, _), _)| (cell.corrupt, cell.chunk) == (corrupt, Some(chunk)));
        texts.map(|((question_id, cell, trajectory), text)| {
            let maj = Cell { protocol: BASELINE_PROTOCOL.into(), chunk: None, ..cell.clone() };
            expected.get(&(question_id.clone(), maj, *trajectory)) == Some(text)
        })
    };
    Ok(vec![
        compare_texts("same tokens for a trajectory alone", &single, &expected),
        compare_texts(&format!("same tokens with a {small_cache_mb} MB cache"), &small_cache, &expected),
        compare_texts("same tokens after a resume", &resumed, &expected),
        Comparison::from_conditions(
            "an interrupted sweep resumes completely",
            [was_interrupted, resumed.len() == expected.len()],
        ),
        Comparison::from_conditions(
            "identical agents equal MAJ at a short K",
            compare_with_maj(0, SHORT_CHUNK),
        ),
        Comparison::from_conditions(
            "different agents do not",
            [compare_with_maj(3, SHORT_CHUNK).any(|is_equal| !is_equal)],
        ),
        Comparison::from_conditions("K = max_tokens equals MAJ", compare_with_maj(3, max_tokens)),
    ])
}
