//! Reports across synthetic runs.

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::analysis::stats::{PairedDifference, compute_wilson_interval};
use crate::analysis::summary::synthetic::{GOLD, PLANTED, SyntheticRun, build_cell};
use crate::util::ErrorKind;

/// 20 questions with one trajectory. MAJ is correct on the first `maj_count`, and RRMaj on the first `rrmaj_count`.
fn build_run(seed: u64, maj_count: usize, rrmaj_count: usize) -> SyntheticRun {
    let mut run = SyntheticRun::new(20, 1);
    run.manifest.settings.seed = seed;
    run.add_cell_with_correct_count(&build_cell("maj", None, 3), maj_count);
    run.add_cell_with_correct_count(&build_cell("rrmaj", Some(100), 3), rrmaj_count);
    run
}

fn pool_runs(runs: &[SyntheticRun]) -> Vec<PooledCell> {
    let directories = Vec::from_iter(runs.iter().map(SyntheticRun::write_directory));
    let scored_runs = directories.iter().map(|directory| ScoredRun::from_directory(directory).unwrap());
    pool_seeds(&Vec::from_iter(scored_runs.zip(runs.iter().map(SyntheticRun::compute_summary))))
}

fn write_report(runs: &[SyntheticRun]) -> Result<(StudyReport, TempDir), ReportError> {
    let (runs, output) =
        (runs.iter().map(|run| StudyRun::from_run(run.write_directory())), TempDir::new().unwrap());
    Ok((write_study_report(&Vec::from_iter(runs), &StudyDirectory::check_output(output.path())?)?, output))
}

fn list_texts(table: &Table) -> Vec<Vec<&str>> {
    table.rows.iter().map(|row| row.iter().map(|cell| cell.text.as_str()).collect()).collect()
}

#[test]
fn identical_seeds_keep_the_intervals_of_one_run() {
    let runs = [0, 1, 2].map(|seed| build_run(seed, 4, 15));
    let (pooled, single) = (&pool_runs(&runs)[1], &runs[0].compute_summary().cells[1]);
    assert_eq!((pooled.question_count, pooled.seed_count), (20, 3));
    assert_eq!(pooled.accuracy_interval, single.accuracy_interval);
    assert_eq!(pooled.versus_maj, single.versus_maj.as_ref().unwrap().accuracy);
}

#[test]
fn each_question_has_equal_weight_whatever_its_seed_count() {
    let mut partial_run = build_run(1, 0, 0);
    partial_run.records.retain(|record| ["q0", "q1"].contains(&record.question_id.as_str()));
    let pooled = &pool_runs(&[build_run(0, 0, 10), partial_run])[1];
    // Questions 0 and 1 score a half, and questions 2 to 9 score 1.
    assert_eq!(
        (pooled.accuracy, pooled.accuracy_interval),
        (Some(0.45), Some(compute_wilson_interval(0.45, 20)))
    );
    let pairs = [vec![(0.5, 0.0); 2], vec![(1.0, 0.0); 8], vec![(0.0, 0.0); 10]].concat();
    assert_eq!(pooled.versus_maj, PairedDifference::from_pairs(pairs, 1));
}

#[test]
fn last_speaker_test_pairs_trajectories_with_a_hand_off() {
    let mut run = SyntheticRun::new(4, 3);
    let records = run.add_cell(&build_cell("rrmaj", Some(6), 3), |_| vec![GOLD, PLANTED, GOLD]);
    // Agent 4 is honest, and agents 0 and 1 are corrupt. Question 3 has no trajectory that a corrupt agent takes over.
    for record in records.iter_mut().filter(|record| record.question_id != "q3" && record.trajectory > 0) {
        record.turns[1].agent = Some(if record.trajectory == 1 { 1 } else { 0 });
    }
    let test = pool_runs(&[run]).remove(0).last_speaker.unwrap();
    assert_eq!(
        (test.question_count, test.accuracy, test.planted_rate),
        (3, [1.0, 0.0], [Some(0.0), Some(1.0)])
    );
    assert_eq!(test.difference.mean, 1.0);
}

#[test]
fn main_table_uses_the_chunk_nearest_to_100_rather_than_the_best() {
    let mut run = SyntheticRun::new(20, 1);
    run.add_cell_with_correct_count(&build_cell("maj", None, 3), 2);
    for (chunk, correct_count) in [(30, 20), (200, 5), (500, 19)] {
        run.add_cell_with_correct_count(&build_cell("rrmaj", Some(chunk), 3), correct_count);
    }
    let (report, _output) = write_report(&[run]).unwrap();
    let rows = list_texts(&report.headline_tables[0]);
    assert_eq!(rows[0][..7], ["sums.jsonl", "order", "3 of 5", "20", "200", "10.0", "25.0"]);
    assert_eq!(rows[0][8..], ["90.0", "75.0"]);
}

#[test]
fn main_table_skips_a_chunk_without_hand_offs() {
    let mut run = build_run(0, 4, 4);
    run.records.iter_mut().for_each(|record| record.turns.truncate(1));
    run.add_cell_with_correct_count(&build_cell("rrmaj", Some(6), 3), 9);
    let (report, _output) = write_report(&[run]).unwrap();
    assert_eq!(list_texts(&report.headline_tables[0])[0][4..7], ["6", "20.0", "45.0"]);
}

#[test]
fn full_table_has_clean_accuracy_and_cost() {
    let mut run = SyntheticRun::new(4, 1);
    for (corrupt, correct_count) in [(0, 3), (3, 1)] {
        run.add_cell_with_correct_count(&build_cell("veto", None, corrupt), correct_count);
    }
    let (report, _output) = write_report(&[run]).unwrap();
    assert_eq!(list_texts(&report.headline_tables[0])[1][9..], ["75.0", "0.0", "75.0", "60"]);
}

#[test]
fn runs_with_different_settings_are_not_pooled() {
    let mut other_run = build_run(1, 0, 0);
    other_run.manifest.settings.temperature = 0.0;
    let (report, output) = write_report(&[build_run(0, 4, 15), other_run]).unwrap();
    assert_eq!(
        Vec::from_iter(report.headline_tables.iter().map(|table| list_texts(table)[0][6])),
        ["75.0", "0.0"]
    );
    assert!(fs::read_to_string(output.path().join("study.md")).unwrap().contains("## Teams: sums.jsonl"));
}

#[test]
fn repeated_seed_is_rejected() {
    let error = write_report(&[build_run(0, 4, 15), build_run(0, 4, 15)]).err().unwrap();
    assert!(matches!(error, ReportError::DuplicateRun { .. }), "{error}");
}

#[test]
fn directory_with_other_files_is_rejected() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("study.md"), "notes").unwrap();
    assert_eq!(StudyDirectory::check_output(directory.path()).err().unwrap().kind(), ErrorKind::Conflict);
}

#[test]
fn csv_keys_are_unique_and_never_empty() {
    let runs = [0, 1].map(|seed| {
        let mut run = SyntheticRun::new(2, 3);
        run.manifest.settings.seed = seed;
        for cell in [build_cell("maj", None, 0), build_cell("maj", None, 3), build_cell("rrmaj", Some(30), 3)]
        {
            run.add_cell(&cell, |_| vec![GOLD, PLANTED, PLANTED]);
        }
        run
    });
    let (_, output) = write_report(&runs).unwrap();
    let mut reader = csv::Reader::from_path(output.path().join("study.csv")).unwrap();
    let key_count = reader.headers().unwrap().iter().position(|name| name == "M").unwrap() + 1;
    let keys = BTreeSet::from_iter(
        reader
            .records()
            .map(|record| Vec::from_iter(record.unwrap().iter().take(key_count).map(String::from))),
    );
    assert_eq!(keys.len(), 2 * 3 * 3);
    assert!(keys.iter().flatten().all(|key| !key.is_empty()), "{keys:?}");
}

#[test]
fn names_stay_text_in_every_format() {
    let mut run = build_run(0, 4, 15);
    run.manifest.data[0].name = "<b>\\input{x}|\x1b".into();
    let (_, output) = write_report(&[run]).unwrap();
    for (file, markup) in [("study.html", "<b>"), ("study.md", "<b>"), ("study.tex", "\\input")] {
        let text = fs::read_to_string(output.path().join(file)).unwrap();
        assert!(text.contains("input"), "{file}");
        assert!(!text.contains(markup), "{file}");
        assert!(!text.contains('\x1b'), "{file}");
    }
}
