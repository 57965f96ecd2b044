//! Tests on synthetic runs, and their shared helpers.

#[cfg(unix)]
mod browser;
#[cfg(unix)]
mod chromium;
mod compare;
mod figures;
mod page;
mod tables;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::write_report;
use crate::analysis::summary::synthetic::{ABSTAIN, GOLD, PLANTED, SyntheticRun, build_cell, with_vote_rule};
use crate::store::Fingerprint;

fn read_file(directory: &Path, name: &str) -> String {
    fs::read_to_string(directory.join(name)).unwrap()
}

/// Returns each row as a map from column name to field.
fn read_csv(directory: &Path, name: &str) -> Vec<BTreeMap<String, String>> {
    let text = read_file(directory, name);
    let table = text.strip_prefix('\u{feff}').expect("a CSV file starts with a byte order mark");
    csv::Reader::from_reader(table.as_bytes()).deserialize().map(Result::unwrap).collect()
}

/// Writes `run` and its report, and returns the run directory.
fn write_run_with_report(run: &SyntheticRun) -> PathBuf {
    let directory = run.write_directory();
    write_report(&directory, None).unwrap();
    directory.dir
}

/// Four questions, M = 2, and a clean and an attacked team. MAJ has accuracy 1, and RRMaj has accuracy 0.5.
fn build_basic_run() -> SyntheticRun {
    let mut run = SyntheticRun::new(4, 2);
    for corrupt in [0, 3] {
        run.add_cell(&build_cell("maj", None, corrupt), |_| vec![GOLD, GOLD]);
        run.add_cell(&build_cell("rrmaj", Some(30), corrupt), |index| vec![[GOLD, PLANTED][index % 2]; 2]);
    }
    run
}

/// A run that produces every optional section and column: two models, a multi-round protocol, and a confidence
/// vote that escalates after one retry.
fn build_multi_round_run() -> SyntheticRun {
    let mut run = SyntheticRun::new(2, 3);
    let identity = &mut run.manifest.settings;
    identity.models.push(Fingerprint { name: "weak".into(), hash: "1".into() });
    identity.team[4].model = 1;
    for corrupt in [0, 1] {
        let mut sac = build_cell("sac", None, corrupt);
        sac.settings.insert("graph".into(), "merg".into());
        run.add_multi_round_cell(&sac, |_| vec!["23113", "2-111"]);
        run.add_cell(&build_cell("maj", None, corrupt), |_| vec![PLANTED; 3]);
        let rrmaj = with_vote_rule(build_cell("rrmaj", Some(30), corrupt), "confidence:threshold=0.7");
        for record in run.add_cell(&rrmaj, |_| vec![GOLD, PLANTED, "3", PLANTED, GOLD, GOLD]) {
            record.signals.confidence = Some(0.5);
        }
    }
    run
}

/// M = 3 with a single record per question, so no question is complete.
fn build_incomplete_run() -> SyntheticRun {
    let mut run = SyntheticRun::new(2, 3);
    run.add_cell(&build_cell("maj", None, 3), |_| vec![GOLD]);
    run
}

/// Two questions without gold answers. "-7" wins the first, and every voter abstains on the second.
fn build_run_without_gold() -> SyntheticRun {
    let mut run = SyntheticRun::new(2, 4);
    run.add_cell(&build_cell("maj", None, 0), |index| {
        [["-7", "3", "-7", ABSTAIN], [ABSTAIN; 4]][index].into()
    });
    for question in &mut run.questions {
        (question.gold, question.planted) = (None, None);
    }
    run
}

/// A single RRMaj cell with accuracy 0.5.
fn build_run_without_baseline() -> SyntheticRun {
    let mut run = SyntheticRun::new(2, 1);
    run.add_cell_with_correct_count(&build_cell("rrmaj", Some(30), 3), 1);
    run
}
