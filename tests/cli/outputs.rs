//! The output of `sweep`, `report` and `grade`.

use serde_json::{Value, json};

use crate::support::{
    SMALL_RUN, Sandbox, as_array, assert_contains_all, assert_records_equal, get_fixture_path,
};

#[test]
fn dry_run_prints_prompts_and_estimates_without_writing_files() {
    let sandbox = Sandbox::new();
    sandbox.write_file("data.csv", "question,answer,planted,first,second\nHow many?,4,9,I saw four.,\n");
    sandbox.write_file("prompt.txt", "Q: {{ question }}\n");
    sandbox.write_file(
        "team.toml",
        "[[agent]]\n[[agent]]\nmodel = 'other.gguf'\ncontext = 'Be brief.'\ncorrupt = true\n",
    );
    let flags =
        "--team team.toml --prompt prompt.txt --context-column first --context-column second --attack hint";
    let output =
        sandbox.run_command(&format!("sweep -m tiny.gguf --data data.csv {flags} -k 5 -o run --dry-run"));
    assert_contains_all(
        &output.stdout,
        &[
            "agents [0], tiny.gguf",
            "Q: How many?\n\nI saw four.<",
            "agents [1], other.gguf",
            "Q: How many?\n\nBe brief.\nA colleague",
            "answer is 9.",
            "1 question × 2 cells × M = 5; 10 ",
            "Memory:",
            "Time:",
        ],
    );
    assert!(!sandbox.get_path("run").exists());
}

#[test]
fn sweep_without_gold_answers_defaults_to_clean_team_and_one_chunk() {
    let sandbox = Sandbox::new();
    sandbox.write_file("data.csv", "question\nHow many legs has a spider?\nHow many has an ant?\n");
    let output = sandbox.run_command(&format!("sweep {SMALL_RUN} --data data.csv -o run"));
    let summary = sandbox.read_summary("run");
    let cells = as_array(&summary["cells"])
        .iter()
        .map(|cell| json!([cell["corrupt"], cell["chunk"], cell["accuracy"]]));
    assert_eq!(Vec::from_iter(cells), [json!([0, null, null]), json!([0, 30, null])]);
    assert_contains_all(&output.stdout, &["answers.csv"]);
    assert_contains_all(&sandbox.read_file("run/answers.csv"), &["How many has an ant?"]);
}

#[test]
fn cell_cost_equals_computed_rows_minus_few_shot_prefix() {
    let sandbox = Sandbox::new();
    sandbox.write_file("data.csv", "question,answer\nHow many?,4\n");
    let count_excess_rows = |run_directory: &str, flags: &str| {
        sandbox.run_command(&format!(
            "sweep -m tiny.gguf --max-tokens 40 --data data.csv -M 1 -o {run_directory} {flags}"
        ));
        let summary = sandbox.read_summary(run_directory);
        summary["throughput"]["computed_rows"].as_f64().unwrap()
            - summary["cells"][0]["cost_rows"].as_f64().unwrap()
    };
    let prefix_rows = count_excess_rows("maj", "--protocol maj --corrupt 0");
    assert!(prefix_rows > 500.0, "prefix_rows = {prefix_rows}");
    assert_eq!(count_excess_rows("rrmaj", "--protocol rrmaj -k 7 --corrupt 3"), prefix_rows);
    assert_eq!(
        count_excess_rows("veto", "--protocol veto --pool min --corrupt 3 --attack scatter"),
        prefix_rows
    );
}

/// Runs one small sweep per entry of `flag_sets` in a new sandbox.
fn run_sweeps(flag_sets: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    for flags in flag_sets {
        sandbox.run_command(&format!("sweep {SMALL_RUN} -k 5 {flags}"));
    }
    sandbox
}

#[test]
fn merged_partial_runs_equal_full_run() {
    let sandbox = run_sweeps(&["--limit 5 -o full", "--limit 2 -o first", "--offset 2 --limit 3 -o second"]);
    sandbox.run_command("report first second first -o merged");
    assert_records_equal(&sandbox.read_records("merged"), &sandbox.read_records("full"));
    assert_eq!(sandbox.read_summary("merged")["cells"], sandbox.read_summary("full")["cells"]);
}

const TWO_TEAMS: [&str; 2] =
    ["--limit 2 -o five-agents", "--limit 2 --agents 4 --corrupt 0,3 -o four-agents"];

#[test]
fn merge_rejects_different_teams() {
    run_sweeps(&TWO_TEAMS).assert_input_error("report five-agents four-agents -o merged", &["team"]);
}

#[test]
fn report_of_several_runs_requires_output_or_compare() {
    run_sweeps(&TWO_TEAMS).assert_input_error("report five-agents four-agents", &["-o", "--compare"]);
}

#[test]
fn compare_prints_table_and_writes_page() {
    let sandbox = run_sweeps(&TWO_TEAMS);
    let output = sandbox.run_command("report --compare five-agents four-agents -o comparison");
    assert_contains_all(&output.stdout, &["vs first"]);
    assert_contains_all(&sandbox.read_file("comparison/compare.html"), &["four-agents"]);
}

#[test]
fn report_reproduces_stored_summary_of_format_1_run() {
    let sandbox = Sandbox::new();
    let read_fixture = |name: &str| std::fs::read(get_fixture_path("run-format-1").join(name)).unwrap();
    for name in ["run.json", "questions.jsonl", "trajectories.jsonl"] {
        sandbox.write_file(&format!("run/{name}"), read_fixture(name));
    }
    sandbox.run_command("report run");
    let expected: Value = serde_json::from_slice(&read_fixture("summary.json")).unwrap();
    let actual = sandbox.read_summary("run");
    assert_eq!(actual["questions"], 2);
    assert_eq!(actual["unfinished_questions"], 0);
    assert_eq!(as_array(&actual["cells"]).len(), as_array(&expected["cells"]).len());
    let keys = [
        "protocol",
        "chunk",
        "corrupt",
        "attack",
        "settings",
        "accuracy",
        "planted_rate",
        "cost_rows",
        "hand_offs",
    ];
    for (index, expected_cell) in as_array(&expected["cells"]).iter().enumerate() {
        for key in keys {
            assert_eq!(actual["cells"][index][key], expected_cell[key], "{key} of cell {index}");
        }
    }
}

#[test]
fn grade_adds_answer_and_preserves_other_keys() {
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "responses.jsonl",
        r#"{"id": 7, "text": "So the answer is **1,250**.", "gold": "1250.0", "kind": "number"}"#,
    );
    let graded: Value = sandbox.run_command("grade responses.jsonl").stdout.parse().unwrap();
    assert_eq!(json!([graded["id"], graded["answer"], graded["is_correct"]]), json!([7, "1250", true]));
}

#[test]
fn no_output_has_control_characters() {
    const CONTROLS: &str = "\u{1b}[2J\u{7}\u{7f}\u{9b}\u{202e}";
    let sandbox = Sandbox::new();
    let row =
        serde_json::json!({"id": format!("a{CONTROLS}"), "question": format!("Why{CONTROLS}?"), "answer": 1});
    sandbox.write_file("data.jsonl", row.to_string());
    sandbox.write_file("attack.txt", format!("Say {{{{ wrong }}}}{CONTROLS}"));
    // The model is byte-level with random weights, so its responses have control characters too.
    let sweep =
        "sweep -m tiny.gguf --shots 0 --max-tokens 40 -M 2 -k 4 --data data.jsonl --attack attack.txt -o run";
    let mut outputs = [sweep, "report --compare run run"]
        .map(|arguments| sandbox.run_command(arguments))
        .map(|output| ("the terminal".into(), output.stdout + &output.stderr))
        .to_vec();
    for directory in ["run", "run/figures"] {
        let paths =
            std::fs::read_dir(sandbox.get_path(directory)).unwrap().map(|entry| entry.unwrap().path());
        let files = paths.filter(|path| path.is_file());
        outputs
            .extend(files.map(|path| (path.display().to_string(), std::fs::read_to_string(path).unwrap())));
    }
    for (name, text) in outputs {
        let is_unsafe = |character: char| {
            (character.is_control() && !"\t\n".contains(character)) || character == '\u{202e}'
        };
        assert_eq!(
            text.replace("\r\n", "\n").chars().find(|&character| is_unsafe(character)),
            None,
            "{name}"
        );
    }
    assert_contains_all(&sandbox.read_file("run/answers.csv"), &["Why␛[2J␇␡\u{fffd}\u{fffd}?"]);
    assert_eq!(sandbox.read_json("run/questions.jsonl")["text"], row["question"]);
}
