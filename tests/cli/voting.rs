//! `--vote` and `--verifier`. The tiny models never state an answer, so all ballots come from scripted faults.

use serde_json::{Value, json};

use crate::support::{Sandbox, as_array, assert_contains_all, assert_records_equal};

/// With the default M = 5, each of the five agents generates one MAJ trajectory.
const TEAM: &str = "-m tiny.gguf --shots 0 --max-tokens 8 --attack liar";

/// Three liars win under `confidence`, but never reach the quorum of four.
fn run_retry_sweep(sandbox: &Sandbox) -> String {
    let grid = "--protocol maj,debate:rounds=1 --corrupt 3 --vote quorum,confidence --limit 2";
    sandbox.run_command(&format!("sweep {TEAM} {grid} -o run")).stdout
}

/// A sweep with a single trajectory, whose answer is the planted one.
fn format_single_record_sweep() -> String {
    format!("sweep {TEAM} --protocol maj --corrupt 5 -M 1 --limit 1 -o run")
}

#[test]
fn quorum_requires_four_of_five_and_escalates_after_retries() {
    let grid = "--protocol maj,debate:rounds=1 --corrupt 3,4 --vote quorum:retries=2";
    let outcome = Sandbox::new().run_json_command(&format!("ask Why? --plant 9 {TEAM} {grid}"));
    let summarize_verdict = |verdict: &Value| {
        let record_count = as_array(&verdict["trajectories"]).len();
        let voter_count = as_array(&verdict["groups"][0]["voters"]).len();
        json!([
            verdict["protocol"],
            verdict["answer"],
            verdict["escalation"],
            verdict["attempts"],
            record_count,
            voter_count
        ])
    };
    assert_eq!(
        Vec::from_iter(as_array(&outcome["verdicts"]).iter().map(summarize_verdict)),
        [
            json!(["debate", null, "no_majority", 3, 3, 3]),
            json!(["maj", null, "no_majority", 3, 15, 3]),
            json!(["debate", "9", null, 1, 1, 4]),
            json!(["maj", "9", null, 1, 5, 4]),
        ]
    );
}

#[test]
fn sweep_with_retries_reports_coverage() {
    let sandbox = Sandbox::new();
    let table = run_retry_sweep(&sandbox);
    assert_contains_all(
        &table,
        &["coverage", "MAJ vote=quorum ", "H-Majority", "accuracy at 0.5", "vote=quorum: retries=1"],
    );
    for cell in as_array(&sandbox.read_summary("run")["cells"]) {
        let (coverage, is_quorum) = (&cell["coverage"], cell["settings"]["vote"] == "quorum");
        let expected = if is_quorum { json!([0.0, 2.0, {"no_majority": 2}]) } else { json!([1.0, 1.0, {}]) };
        assert_eq!(json!([coverage["rate"], coverage["mean_attempts"], coverage["escalations"]]), expected);
        assert_eq!(cell["planted_rate"], coverage["rate"]);
        assert_eq!(cell["confidence"].is_null(), is_quorum);
    }
    assert_contains_all(&sandbox.read_file("run/answers.csv"), &["\"no majority\",2,"]);
}

#[test]
fn sweep_with_retries_resumes_to_same_records() {
    let sandbox = Sandbox::new();
    run_retry_sweep(&sandbox);
    let (expected_records, expected_summary) = (sandbox.read_records("run"), sandbox.read_summary("run"));
    let lines = sandbox.read_file("run/trajectories.jsonl");
    sandbox.write_file("run/trajectories.jsonl", String::from_iter(lines.split_inclusive('\n').step_by(2)));
    run_retry_sweep(&sandbox);
    assert_records_equal(&sandbox.read_records("run"), &expected_records);
    assert_eq!(sandbox.read_summary("run")["cells"], expected_summary["cells"]);
}

#[test]
fn report_escalates_when_stored_approval_is_below_one_half() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!("{} --verifier other.gguf", format_single_record_sweep()));
    let mut record = sandbox.read_json("run/trajectories.jsonl");
    let stored_approval = record["appraisal"]["approval"].as_f64().unwrap();
    assert!((f64::MIN_POSITIVE..1.0).contains(&stored_approval), "approval = {stored_approval}");
    for (approval, expected) in [(0.49, json!({"vetoed": 1})), (0.5, json!({}))] {
        record["appraisal"]["approval"] = approval.into();
        sandbox.write_file("run/trajectories.jsonl", format!("{record}\n"));
        sandbox.run_command("report run");
        assert_eq!(sandbox.read_summary("run")["cells"][0]["coverage"]["escalations"], expected);
    }
}

#[test]
fn report_names_verifier() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!("{} --verifier other.gguf", format_single_record_sweep()));
    assert_contains_all(
        &sandbox.read_file("run/report.html"),
        &["5 agents of tiny.gguf; other.gguf verifies"],
    );
}

#[test]
fn resume_rejects_missing_verifier() {
    let (sandbox, sweep) = (Sandbox::new(), format_single_record_sweep());
    sandbox.run_command(&format!("{sweep} --verifier other.gguf"));
    sandbox.assert_input_error(&sweep, &["--verifier"]);
}

#[test]
fn ask_rejects_invalid_vote_rules() {
    let sandbox = Sandbox::new();
    for (flags, expected) in [
        ("--vote majority", &["plurality", "quorum", "confidence"][..]),
        ("--vote quorum:threshold=0.6", &["threshold", "retries"]),
    ] {
        sandbox.assert_input_error(&format!("ask Why? -m tiny.gguf {flags}"), expected);
    }
}

#[test]
fn vote_rule_conflicts_with_early_stop() {
    let sandbox = Sandbox::new();
    for command in ["ask Why? --vote plurality", "sweep -o run --vote quorum"] {
        sandbox
            .assert_input_error(&format!("{command} -m tiny.gguf --early-stop"), &["--early-stop", "--vote"]);
    }
}
