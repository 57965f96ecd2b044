//! `rrmaj study`, and reports across runs.

use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::{Sandbox, assert_contains_all, assert_records_equal, assert_success};

const STUDY: &str = r#"
seeds = [0, 7]

[sweep]
shots = 0
max-tokens = 30
trajectories = 3
chunk = [4, 9]
corrupt = [0, 3]
attack = "claim"

[[dataset]]
name = "built-in"
limit = 4

[[dataset]]
name = "sums_2"
data = "sums.csv"

[[team]]
name = "tiny"
model = "../tiny.gguf"
"#;
const RUNS: [&str; 4] =
    ["built-in/tiny/seed-0", "built-in/tiny/seed-7", "sums_2/tiny/seed-0", "sums_2/tiny/seed-7"];

/// The study file is in a subdirectory, to which its paths are relative.
fn create_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_file("design/study.toml", STUDY);
    sandbox.write_file(
        "design/sums.csv",
        "question,answer\nWhat is 1 + 2?,3\nWhat is 2 + 2?,4\nWhat is 3 + 2?,5\n",
    );
    sandbox
}

fn assert_tables_equal(sandbox: &Sandbox, actual: &str, expected: &str) {
    for name in ["study.md", "study.tex", "study.csv", "study.html"] {
        let [actual, expected] =
            [actual, expected].map(|directory| sandbox.read_file(&format!("{directory}/{name}")));
        assert_eq!(actual, expected, "{name}");
    }
}

#[test]
fn study_run_equals_the_same_sweep() {
    let sandbox = create_sandbox();
    let output = sandbox.run_command("study design/study.toml -o out");
    assert_contains_all(&output.stdout, &["MAJ against RRMaj: tiny", "sums_2", "3 of 5", "study.html"]);
    assert_contains_all(&output.stdout, &["round-robin majority voting", "responses were truncated"]);
    assert_contains_all(&sandbox.read_file("out/study.md"), &["| sums\\_2 | tiny | 5 agents of tiny"]);
    let flags = "--shots 0 --max-tokens 30 -M 3 -k 4,9 --corrupt 0,3 --attack claim --seed 7";
    sandbox.run_command(&format!("sweep -m tiny.gguf --data design/sums.csv {flags} -o sweep"));
    assert_records_equal(
        &sandbox.read_records(&format!("out/runs/{}", RUNS[3])),
        &sandbox.read_records("sweep"),
    );
}

#[test]
fn killed_and_sharded_studies_give_the_same_tables() {
    let sandbox = create_sandbox();
    sandbox.run_command("study design/study.toml -o whole");

    for run in RUNS {
        let mut command = sandbox.build_command("study design/study.toml -o killed --threads 1");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let records_path = sandbox.get_path(&format!("killed/runs/{run}/trajectories.jsonl"));
        while !records_path.metadata().is_ok_and(|metadata| metadata.len() > 0)
            && child.try_wait().unwrap().is_none()
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
    sandbox.run_command("study design/study.toml -o killed");
    assert_tables_equal(&sandbox, "killed", "whole");

    sandbox.run_command("study design/study.toml --shard 0/2 -o s0");
    sandbox.run_command("study design/study.toml --shard 1/2 --only sums_2 -o s1");
    assert_contains_all(
        &sandbox.run_command("report s0 s1 -o merged").stdout,
        &["built-in, tiny, seed 7", "missing: 1"],
    );
    sandbox.run_command("study design/study.toml --shard 1/2 --only built-in,tiny -o s1");
    sandbox.run_command("report s1 s0 -o merged");
    assert_tables_equal(&sandbox, "merged", "whole");
}

#[test]
fn tables_pool_the_seeds_of_separate_sweeps() {
    let sandbox = Sandbox::new();
    for seed in [1, 2] {
        sandbox.run_command(&format!(
            "sweep -m tiny.gguf --shots 0 --max-tokens 9 -M 1 --limit 2 -k 4 --seed {seed} -o r{seed}"
        ));
    }
    sandbox.run_command("report --tables r1 r2 -o tables");
    assert_contains_all(&sandbox.read_file("tables/study.html"), &["2 runs: 1 dataset, 1 team and 2 seeds"]);
    sandbox.assert_input_error("report --tables r1 r2 -o r1", &["is not a study directory"]);
}

#[test]
fn dry_run_lists_every_run_and_writes_nothing() {
    let sandbox = create_sandbox();
    let output = sandbox.run_command("study design/study.toml --dry-run -o out");
    assert_contains_all(&output.stdout, &["sums_2, tiny, seed 7", "Time for 4 runs: roughly"]);
    assert!(!sandbox.get_path("out").exists());
}

#[test]
fn error_in_the_last_dataset_precedes_any_run() {
    let sandbox = create_sandbox();
    sandbox.write_file("design/study.toml", STUDY.replace("sums.csv", "absent.csv"));
    let stderr = sandbox.assert_input_error("study design/study.toml -o out", &["absent.csv"]);
    assert_contains_all(&stderr, &["run: sums_2, tiny"]);
    sandbox.assert_input_error("study design/study.toml --only sums -o out", &["no dataset or team"]);
    assert!(!sandbox.get_path("out").exists());
}

#[test]
#[ignore = "needs pdflatex with booktabs"]
fn latex_compiles() {
    let sandbox = create_sandbox();
    sandbox.write_file("design/a#$%&_{}^~[é数].txt", "It is {{ wrong }}.");
    sandbox.write_file("design/study.toml", STUDY.replace("claim", "a#$%&_{}^~[é数].txt"));
    sandbox.run_command("study design/study.toml -o out");
    let arguments = ["-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "study.tex"];
    assert_success(Command::new("pdflatex").args(arguments).current_dir(sandbox.get_path("out")));
    assert!(sandbox.get_path("out/study.pdf").exists());
}
