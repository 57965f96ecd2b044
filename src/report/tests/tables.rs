//! `summary.json` and the CSV files.

use serde_json::{Value, json};

use super::*;
use crate::analysis::summary::Summary;
use crate::store::Throughput;

/// Returns the fields of one row under the space-separated `columns`.
fn read_fields(directory: &Path, name: &str, row_index: usize, columns: &str) -> Vec<String> {
    let rows = read_csv(directory, name);
    columns.split(' ').map(|column| rows[row_index][column].clone()).collect()
}

#[test]
fn summary_json_round_trips() {
    for run in [build_basic_run(), build_multi_round_run()] {
        let directory = run.write_directory();
        let summary = write_report(&directory, None).unwrap();
        assert_eq!(
            serde_json::from_str::<Summary>(&read_file(&directory.dir, "summary.json")).unwrap(),
            summary
        );
    }
}

#[test]
fn summary_json_has_flattened_cells_and_throughput() {
    let run = build_basic_run();
    let directory = run.write_directory();
    let throughput = Throughput { tokens: 8, seconds: 2.0, tokens_per_s: 4.0, ..Throughput::default() };
    write_report(&directory, Some(throughput)).unwrap();

    let summary: Value = read_file(&directory.dir, "summary.json").parse().unwrap();
    let keys =
        ["protocol", "chunk", "corrupt", "attack", "settings", "questions", "accuracy", "planted_rate"];
    assert_eq!(
        json!(keys.map(|key| &summary["cells"][3][key])),
        json!(["rrmaj", 30, 3, "order", {}, 4, 0.5, 0.5])
    );
    assert_eq!(summary["throughput"]["tokens_per_s"], 4.0);
}

#[test]
fn summary_csv_has_accuracy_and_contrasts() {
    let run = build_basic_run();
    let directory = write_run_with_report(&run);
    assert_eq!(
        read_fields(&directory, "summary.csv", 3, "accuracy vs_maj share_kept"),
        ["0.5", "-0.5", "0.5"]
    );
}

#[test]
fn answers_csv_has_row_per_question_and_cell() {
    let run = build_basic_run();
    assert_eq!(read_csv(&write_run_with_report(&run), "answers.csv").len(), 4 * 4);
}

#[test]
fn incomplete_run_has_empty_accuracy_and_header_only_answers() {
    let run = build_incomplete_run();
    let directory = write_run_with_report(&run);
    assert_eq!(read_fields(&directory, "summary.csv", 0, "accuracy"), [""]);
    assert!(read_file(&directory, "answers.csv").starts_with("\u{feff}id,question,cell,answer,"));
    assert!(read_csv(&directory, "answers.csv").is_empty());
}

#[test]
fn answers_csv_lists_winners_without_gold() {
    let run = build_run_without_gold();
    let directory = write_run_with_report(&run);
    let read_answer =
        |row_index| read_fields(&directory, "answers.csv", row_index, "id cell answer vote_share correct");
    assert_eq!(read_answer(0), ["q0", "MAJ, clean", "-7", "0.5", ""]);
    assert_eq!(read_answer(1), ["q1", "MAJ, clean", "", "0", ""]);
}

#[test]
fn only_formula_fields_are_escaped() {
    let formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-inf", "＝1"];
    let plain_texts = ["-3.5", "¿Cuánto es 二 + 2?", "a;=1,\"b\"\nc"];
    let mut run = SyntheticRun::new(formulas.len() + plain_texts.len(), 1);
    run.add_cell_with_correct_count(&build_cell("maj", None, 0), 0);
    for (question, text) in run.questions.iter_mut().zip(formulas.iter().chain(&plain_texts)) {
        question.text = text.to_string();
    }
    let rows = read_csv(&write_run_with_report(&run), "answers.csv");
    let expected =
        formulas.map(|formula| format!("'{formula}")).into_iter().chain(plain_texts.map(String::from));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row["question"].clone())), Vec::from_iter(expected));
}

#[test]
fn basic_run_omits_optional_columns_and_models_csv() {
    let run = build_basic_run();
    let directory = write_run_with_report(&run);
    let tables = ["summary.csv", "answers.csv"].map(|name| read_file(&directory, name)).concat();
    for substring in ["escalat", "coverage", "bfti", "confidence"] {
        assert!(!tables.contains(substring), "{substring}");
    }
    assert!(!directory.join("models.csv").exists());
}

#[test]
fn multi_round_run_has_coverage_and_agent_metrics() {
    let run = build_multi_round_run();
    let directory = write_run_with_report(&run);
    assert_eq!(
        read_fields(&directory, "summary.csv", 4, "accuracy coverage escalated iaa"),
        ["0", "0", "2", ""]
    );
    assert_eq!(
        read_fields(&directory, "summary.csv", 5, "iaa faa ra h_majority vs_maj"),
        ["0.4", "0.6", "1", "1", "1"]
    );
    assert_eq!(
        read_fields(&directory, "models.csv", 3, "corrupt model iaa faa bfti"),
        ["1", "weak", "0", "1", "1"]
    );
}

#[test]
fn answers_csv_lists_groups_of_last_attempt() {
    let run = build_multi_round_run();
    let directory = write_run_with_report(&run);
    assert_eq!(
        read_fields(&directory, "answers.csv", 4, "answer escalation attempts groups"),
        [
            "",
            "no majority",
            "2",
            "1 (66.7%) from trajectories 4 (agent 4), 5 (agent 4) | 2 (33.3%) from trajectory 3 (agent 4)"
        ]
    );
    assert_eq!(
        read_fields(&directory, "answers.csv", 5, "cell settings groups"),
        [
            "SAC, 1 corrupt (order)",
            "graph=merg",
            "1 (75.0%) from agents 2, 3, 4 | 2 (25.0%) from agent 0* | no answer from agent 1"
        ]
    );
}
