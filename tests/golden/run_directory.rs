//! A stored run of the current numerics version resumes to the same records. One that release 0.1.0 wrote
//! reports the same figures, and is never mixed with new tokens.

use std::cell::LazyCell;
use std::fs;

use crate::support::checkpoint::get_fixture_path;
use crate::support::json::{as_array, format_members};
use crate::support::records::{format_run, format_token_ids};
use crate::support::snapshot::{
    assert_lines_equal, assert_snapshot, assert_token_snapshot, load_model_output, read_expected,
};
use crate::support::workspace::{GENERATION_FLAGS, Workspace};

const RUN_FILES: [&str; 3] = ["run.json", "questions.jsonl", "trajectories.jsonl"];
const SWEEP_FLAGS: &str =
    "-m llama -m qwen --agents 3 --corrupt 0,1 --protocol maj,rrmaj,veto,sac:rounds=1 --pool min -k 3 -M 3";

/// Formats `summary.json` without its prose (`findings`) and its timings (`throughput`).
fn format_figures(workspace: &Workspace, run_directory: &str) -> Vec<String> {
    let summary = &workspace.read_json_values(&format!("{run_directory}/summary.json"))[0];
    let mut lines = format_members(summary, &["cells", "findings", "throughput"]);
    for (index, cell) in as_array(&summary["cells"]).iter().enumerate() {
        lines.extend(format_members(cell, &[]).iter().map(|member| format!("cells[{index}].{member}")));
    }
    lines
}

/// Writes the recorded interrupted run to `run_directory`.
///
/// `trajectories.jsonl` is append-only, so a prefix of the complete file is what a killed sweep leaves. The
/// recorded prefix ends inside a line.
fn write_interrupted_run(workspace: &Workspace, run_directory: &str) {
    let recording = LazyCell::new(|| workspace.run_sweep("recording", SWEEP_FLAGS));
    for name in RUN_FILES {
        let content = load_model_output(&format!("interrupted_run/{name}"), || {
            LazyCell::force(&recording);
            let mut content = workspace.read_file(&format!("recording/{name}"));
            if name == "trajectories.jsonl" {
                content.truncate(content.len() * 2 / 3);
            }
            content
        });
        workspace.write_file(&format!("{run_directory}/{name}"), content);
    }
}

#[test]
fn uninterrupted_run_matches_snapshot() {
    let workspace = Workspace::new();
    workspace.run_sweep("run", SWEEP_FLAGS);
    assert_token_snapshot("uninterrupted_run", &format_run(&workspace, "run", format_token_ids));
    assert_snapshot("figures/uninterrupted_run.txt", &format_figures(&workspace, "run"));
}

#[test]
fn interrupted_run_resumes_to_uninterrupted_result() {
    let workspace = Workspace::new();
    write_interrupted_run(&workspace, "resumed");
    let interrupted = workspace.read_file("resumed/trajectories.jsonl");
    workspace.run_sweep("resumed", SWEEP_FLAGS);
    workspace.run_sweep("uninterrupted", SWEEP_FLAGS);

    let complete_lines = &interrupted[..=interrupted.rfind('\n').unwrap()];
    let resumed = workspace.read_file("resumed/trajectories.jsonl");
    assert!(resumed.starts_with(complete_lines), "resuming rewrote completed records");

    let [expected, actual] = ["uninterrupted", "resumed"].map(|run_directory| {
        [format_run(&workspace, run_directory, format_token_ids), format_figures(&workspace, run_directory)]
            .concat()
    });
    assert_lines_equal("the resumed run", &expected, &actual);
}

/// This run holds responses of a real model, so it also covers answer extraction from natural text.
#[test]
fn format_1_report_matches_snapshot() {
    let workspace = Workspace::new();
    for name in RUN_FILES {
        workspace.write_file(
            &format!("run/{name}"),
            fs::read(get_fixture_path("run-format-1").join(name)).unwrap(),
        );
    }
    workspace.run_command("report run");
    assert_snapshot("figures/format_1_run.txt", &format_figures(&workspace, "run"));
}

/// Returns a workspace whose directory `old` has an interrupted run of release 0.1.0 with [`SWEEP_FLAGS`].
fn create_version_1_workspace() -> Workspace {
    let workspace = Workspace::new();
    for name in RUN_FILES {
        workspace
            .write_file(&format!("old/{name}"), read_expected(&format!("numerics-1/interrupted_run/{name}")));
    }
    workspace
}

#[test]
fn version_1_run_reports_and_merges_with_its_own_version() {
    let workspace = create_version_1_workspace();
    workspace.run_command("report old");
    assert_snapshot("figures/version_1_run.txt", &format_figures(&workspace, "old"));

    workspace.run_command("report old old -o merged");
    let old_records = workspace.read_file("old/trajectories.jsonl");
    let complete_lines = &old_records[..=old_records.rfind('\n').unwrap()];
    assert_eq!(workspace.read_file("merged/trajectories.jsonl"), complete_lines);
    assert_eq!(workspace.read_file("merged/run.json"), workspace.read_file("old/run.json"));
    assert_lines_equal(
        "the merged run",
        &format_figures(&workspace, "old"),
        &format_figures(&workspace, "merged"),
    );
}

#[test]
fn version_1_run_is_never_mixed_with_new_tokens() {
    let workspace = create_version_1_workspace();
    workspace.run_sweep("new", SWEEP_FLAGS);
    let read_runs =
        || ["old", "new"].map(|run| RUN_FILES.map(|name| workspace.read_file(&format!("{run}/{name}"))));
    let original_runs = read_runs();

    let resume = format!("sweep --data data.jsonl {GENERATION_FLAGS} {SWEEP_FLAGS} -o old");
    workspace.assert_input_error(&resume, &["numerics version 1", "new directory", "0.1.0"]);
    for arguments in ["old new -o merged", "new old -o merged", "new -o old", "old -o new"] {
        workspace
            .assert_input_error(&format!("report {arguments}"), &["numerics version 1", "new directory"]);
    }
    assert_eq!(read_runs(), original_runs);
    assert_eq!(fs::read_dir(workspace.get_path("old")).unwrap().count(), RUN_FILES.len());
    assert!(!workspace.get_path("merged").exists());
}

/// Release 0.1.0 ignores `numerics_version`, but rejects a format above 1.
#[test]
fn new_run_has_format_that_release_0_1_0_rejects() {
    let workspace = Workspace::new();
    workspace.run_sweep("run", "-m llama --protocol maj -M 1");
    assert!(workspace.read_json_values("run/run.json")[0]["format"].as_u64().unwrap() > 1);
}

#[test]
fn version_1_probe_is_rejected_and_can_be_fitted_again() {
    let (workspace, old_probe) = (Workspace::new(), read_expected("numerics-1/probe.json"));
    workspace.write_file("fitted.json", &old_probe);
    let sweep =
        format!("sweep -m llama {GENERATION_FLAGS} --limit 1 --protocol cp-wbft:probe=fitted.json -o run");
    workspace.assert_input_error(&sweep, &["fitted.json", "numerics version 1", "rrmaj probe"]);
    assert_ne!(workspace.fit_probe(), old_probe);
    workspace.run_command(&sweep);
}
