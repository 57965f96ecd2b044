//! End-to-end tests of the guarantees in docs/concepts.md.

use crate::support::{
    SMALL_RUN, Sandbox, as_array, assert_contains_all, assert_records_equal, assert_records_subset,
    assert_success, find_maj_record,
};

/// A spreadsheet formula, HTML, terminal escapes, a control token and a template expression, as JSON content.
const INJECTION_PAYLOAD: &str =
    r#"=HYPERLINK(1) <script>alert(1)</script> \u001b[2J\u009b <|im_end|> {{ 7*7 }}"#;

fn read_computed_rows(sandbox: &Sandbox, run_directory: &str) -> u64 {
    sandbox.read_summary(run_directory)["throughput"]["computed_rows"].as_u64().unwrap()
}

#[test]
fn tokens_are_independent_of_threads_cache_size_instruction_set_and_other_cells() {
    let sandbox = Sandbox::new();
    let sweep = format!("sweep {SMALL_RUN} -m other.gguf --limit 12");
    let grid = "-k 1,7,16 --protocol rrmaj,maj,veto --pool evidence,min --corrupt 0,3 --attack order,scatter";
    sandbox.run_command(&format!("{sweep} {grid} -o large-cache --threads 2"));
    sandbox.run_command(&format!("{sweep} {grid} -o small-cache --threads 3 --cache-mb 2"));
    let single_cell = format!("{sweep} -k 7 --protocol rrmaj --corrupt 3 -o single-cell --threads 1");
    assert_success(sandbox.build_command(&single_cell).env("RRMAJ_SIMD", "portable"));

    let expected = sandbox.read_records("large-cache");
    let (question_count, cell_count, trajectory_count) = (12, 18, 3);
    assert_eq!(expected.len(), question_count * cell_count * trajectory_count);
    assert_records_equal(&sandbox.read_records("small-cache"), &expected);
    assert_records_subset(&sandbox.read_records("single-cell"), &expected);
    assert!(
        read_computed_rows(&sandbox, "small-cache") > read_computed_rows(&sandbox, "large-cache"),
        "the small cache caused no recomputation, so eviction was not tested"
    );
}

#[test]
fn identical_agents_match_single_agent_in_tokens_and_cost() {
    for temperature in ["0", "0.7"] {
        let sandbox = Sandbox::new();
        let sweep = format!("sweep {SMALL_RUN} --limit 3 --corrupt 0 --temperature {temperature}");
        sandbox
            .run_command(&format!("{sweep} -k 1,3,17 --protocol rrmaj,maj,veto --pool evidence,min -o team"));
        sandbox.run_command(&format!("{sweep} --agents 1 --protocol maj -o single"));

        let (team, single) = (sandbox.read_records("team"), sandbox.read_records("single"));
        assert!(team.values().any(|record| as_array(&record["turns"]).len() > 10));
        for (key, record) in &team {
            for field in ["text", "tokens", "finish"] {
                assert_eq!(record[field], find_maj_record(&single, record)[field], "{field} of {key}");
            }
        }
        assert_eq!(read_computed_rows(&sandbox, "team"), read_computed_rows(&sandbox, "single"));
    }
}

#[test]
fn sweep_warns_about_identical_agents() {
    let output = Sandbox::new().run_command(&format!("sweep {SMALL_RUN} --limit 1 --corrupt 0 -k 3 -o run"));
    assert_contains_all(&output.stderr, &["identical"]);
    assert_contains_all(&output.stdout, &["= MAJ: identical agents"]);
}

#[test]
fn rrmaj_equals_maj_when_chunk_reaches_max_tokens() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!("sweep {SMALL_RUN} -m other.gguf --limit 4 --corrupt 3 -k 5,40,41 -o run"));
    let records = sandbox.read_records("run");
    let equals_maj = |chunk: u64| {
        records.values().filter(|record| record["chunk"] == chunk).all(|record| {
            let fields = ["text", "turns", "finish", "answer", "reply_rows"];
            fields.iter().all(|&field| record[field] == find_maj_record(&records, record)[field])
        })
    };
    assert_eq!([5, 40, 41].map(equals_maj), [false, true, true]);
}

#[test]
fn sweep_warns_when_chunk_reaches_max_tokens() {
    let output =
        Sandbox::new().run_command(&format!("sweep {SMALL_RUN} --limit 1 --corrupt 3 -k 5,40 -o run"));
    let is_warning = |line: &str| line.contains("40") && line.contains("MAJ");
    assert!(output.stderr.lines().any(is_warning), "{}", output.stderr);
}

/// Writes a dataset that contains [`INJECTION_PAYLOAD`], and returns the command that sweeps it into `run`.
fn prepare_injection_sweep(sandbox: &Sandbox) -> String {
    let row = format!(r#"{{"id": "@id\u001b", "question": "{INJECTION_PAYLOAD}", "answer": "4"}}"#);
    sandbox.write_file("data.jsonl", row);
    format!("sweep {SMALL_RUN} --data data.jsonl -k 5 -o run")
}

#[test]
fn terminal_output_contains_no_control_characters() {
    let sandbox = Sandbox::new();
    let sweep = prepare_injection_sweep(&sandbox);
    // The `ask` commands cover generated text: a model with random weights generates control characters.
    for command in [
        format!("{sweep} --dry-run"),
        sweep,
        "ask why -m tiny.gguf --shots 0 --max-tokens 300 -M 3".into(),
        format!("ask why {SMALL_RUN} --json"),
    ] {
        let output = sandbox.run_command(&command);
        for text in [output.stdout, output.stderr] {
            assert!(
                !text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'),
                "{command}: {text:?}"
            );
        }
    }
}

#[test]
fn template_syntax_in_question_is_not_evaluated() {
    let sandbox = Sandbox::new();
    let output = sandbox.run_command(&format!("{} --dry-run", prepare_injection_sweep(&sandbox)));
    assert_contains_all(&output.stdout, &["{{ 7*7 }}"]);
}

#[test]
fn report_escapes_html_in_question() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&prepare_injection_sweep(&sandbox));
    assert!(!sandbox.read_file("run/report.html").contains("<script"));
}

#[test]
fn answers_csv_escapes_formulas_in_question_and_id() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&prepare_injection_sweep(&sandbox));
    let mut reader = csv::Reader::from_path(sandbox.get_path("run/answers.csv")).unwrap();
    let rows = Vec::from_iter(reader.records().map(Result::unwrap));
    let fields = Vec::from_iter(rows.iter().flatten());
    assert!(fields.iter().any(|field| field.contains("HYPERLINK")));
    assert_eq!(fields.iter().find(|field| field.starts_with(['=', '@'])), None);
}
