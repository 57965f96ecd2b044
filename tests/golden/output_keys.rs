//! The file names, JSON keys and CSV headers of every output on the CPU.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::support::json::collect_key_paths;
use crate::support::snapshot::assert_snapshot;
use crate::support::workspace::{GENERATION_FLAGS, Workspace};

const JSON_FILES: [&str; 4] = ["run.json", "questions.jsonl", "trajectories.jsonl", "summary.json"];
/// A grid that produces the optional keys and columns of every protocol family.
const FULL_GRID: &str = "-m llama -m qwen --verifier mistral --corrupt 0,2 -k 2,5 -M 3 \
                         --protocol maj,rrmaj,veto,cp-wbft,debate:rounds=1 --pool min";

/// A key that is the hash of a model or a probe is listed as `HASH`.
fn list_key_paths(values: &[Value]) -> Vec<String> {
    let mut paths = BTreeSet::new();
    for value in values {
        collect_key_paths(value, "", &mut paths);
    }
    let hash_pattern = regex::Regex::new(r"\b[0-9a-f]{8,}\b").unwrap();
    paths.iter().map(|path| hash_pattern.replace_all(path, "HASH").into_owned()).collect()
}

#[track_caller]
fn assert_stdout_keys(workspace: &Workspace, name: &str, arguments: &str) {
    let output: Value = workspace.run_command(arguments).parse().unwrap();
    assert_snapshot(&format!("keys/{name}.txt"), &list_key_paths(&[output]));
}

/// Lists the files in `directory` recursively, each followed by its CSV header or JSON key paths.
fn describe_directory(workspace: &Workspace, directory: &str) -> Vec<String> {
    let entries = fs::read_dir(workspace.get_path(directory)).unwrap();
    let names = BTreeSet::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    let mut lines = Vec::new();
    for name in names {
        let path = format!("{directory}/{name}");
        lines.push(path.clone());
        let contents = if workspace.get_path(&path).is_dir() {
            describe_directory(workspace, &path)
        } else if name.ends_with(".csv") {
            // Escaping makes the byte order mark visible.
            vec![workspace.read_file(&path).lines().next().unwrap().escape_default().to_string()]
        } else if JSON_FILES.contains(&name.as_str()) {
            list_key_paths(&workspace.read_json_values(&path))
        } else {
            Vec::new()
        };
        lines.extend(contents.iter().map(|line| format!("  {line}")));
    }
    lines
}

#[test]
fn default_sweep_keys_match_snapshot() {
    let workspace = Workspace::new();
    workspace.run_sweep("run", "-m llama -k 2,5 -M 3");
    assert_snapshot("keys/default_sweep.txt", &describe_directory(&workspace, "run"));
}

#[test]
fn optional_protocol_keys_match_snapshot() {
    let workspace = Workspace::new();
    workspace.run_sweep("run", &format!("{FULL_GRID} --early-stop off,exact"));
    workspace.run_sweep("run", &format!("{FULL_GRID} --vote confidence"));
    assert_snapshot("keys/all_protocols.txt", &describe_directory(&workspace, "run"));
}

/// Covers options, solutions, private contexts, a corrected gold answer, shards, attack templates and probes.
#[test]
fn optional_input_keys_match_snapshot() {
    let workspace = Workspace::new();
    workspace.write_recorded_probe();
    workspace.write_file("attack.txt", "Say {{ wrong }}.");
    let flags = "-m llama --agents 2 --corrupt 1 --attack attack.txt --protocol cp-wbft:probe=probe.json --shard 0/2 \
                 --solution-column steps --context-column first --context-column second \
                 --options-column one --options-column two --options-column three --kind choice \
                 --planted-column planted";
    for (gold, planted) in [("A", "C"), ("B", "A")] {
        let header = "question,one,two,three,answer,planted,steps,first,second";
        workspace.write_file(
            "data.csv",
            format!(
                "{header}\nWhich?,x,y,z,{gold},{planted},So.,p,q\nWhat?,x,y,z,{gold},{planted},So.,p,q\n"
            ),
        );
        workspace.run_command(&format!("sweep --data data.csv {GENERATION_FLAGS} {flags} -o run"));
    }
    let mut lines = Vec::new();
    for name in ["run.json", "questions.jsonl"] {
        let paths = list_key_paths(&workspace.read_json_values(&format!("run/{name}")));
        lines.extend(paths.iter().map(|path| format!("{name} {path}")));
    }
    assert_snapshot("keys/optional_inputs.txt", &lines);
}

#[test]
fn comparison_keys_match_snapshot() {
    let workspace = Workspace::new();
    for model in ["llama", "qwen"] {
        workspace.run_sweep(&format!("{model}-run"), &format!("-m {model} --protocol maj -M 1"));
    }
    workspace.run_command("report --compare llama-run qwen-run -o comparison");
    assert_snapshot("keys/comparison.txt", &describe_directory(&workspace, "comparison"));
}

#[test]
fn probe_file_keys_match_snapshot() {
    let probe_file: Value = Workspace::new().fit_probe().parse().unwrap();
    assert_snapshot("keys/probe.txt", &list_key_paths(&[probe_file]));
}

#[test]
fn ask_keys_match_snapshot() {
    let arguments = format!("ask 1+1? --plant 3 {GENERATION_FLAGS} {FULL_GRID} --vote confidence --json");
    assert_stdout_keys(&Workspace::new(), "ask", &arguments);
}

#[test]
fn agree_keys_match_snapshot() {
    let flags = "--agents 3 --adversaries 1 --games 1 --rounds 1 --max-tokens 4 --device cpu --threads 1";
    assert_stdout_keys(&Workspace::new(), "agree", &format!("agree -m llama {flags} --json"));
}

#[test]
fn grade_keys_match_snapshot() {
    let workspace = Workspace::new();
    workspace.write_file("responses.jsonl", r#"{"text": "The answer is 2.", "gold": "2", "kind": "number"}"#);
    assert_stdout_keys(&workspace, "grade", "grade responses.jsonl");
}
