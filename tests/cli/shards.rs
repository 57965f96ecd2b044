//! `--shard`, and merging shards with `rrmaj report`.

use crate::support::{SMALL_RUN, Sandbox, assert_contains_all, assert_records_equal};

/// Runs one sweep unsharded into `unsharded`, and as three shards into `s0`, `s1` and `s2`.
fn run_sharded_sweep() -> Sandbox {
    let sandbox = Sandbox::new();
    let sweep =
        format!("sweep {SMALL_RUN} --limit 8 -k 5 --corrupt 3 --protocol rrmaj,maj,wbft:calibration=1");
    sandbox.run_command(&format!("{sweep} -o unsharded"));
    for index in 0..3 {
        sandbox.run_command(&format!("{sweep} --shard {index}/3 -o s{index}"));
    }
    sandbox
}

fn format_small_sweep(flags: &str) -> String {
    format!("sweep {SMALL_RUN} --limit 4 --corrupt 0 --protocol maj {flags}")
}

#[test]
fn merged_shards_equal_unsharded_run() {
    let sandbox = run_sharded_sweep();
    assert_eq!(sandbox.read_summary("s2")["questions"], 2);
    sandbox.run_command("report s2 s0 s2 -o merged-in-place");
    sandbox.run_command("report merged-in-place s1 -o merged-twice");
    sandbox.run_command("report s2 s1 s0 s1 -o merged-in-place");
    sandbox.run_command("report unsharded");

    let mut expected_summary = sandbox.read_summary("unsharded");
    expected_summary["throughput"].take();
    for merged in ["merged-in-place", "merged-twice"] {
        assert_records_equal(&sandbox.read_records(merged), &sandbox.read_records("unsharded"));
        for name in ["run.json", "questions.jsonl", "summary.csv", "answers.csv"] {
            let [actual, expected] =
                [merged, "unsharded"].map(|run| sandbox.read_file(&format!("{run}/{name}")));
            assert_eq!(actual, expected, "{merged}/{name}");
        }
        assert_eq!(sandbox.read_summary(merged), expected_summary);
    }
}

#[test]
fn report_lists_missing_shards() {
    let sandbox = run_sharded_sweep();
    assert_contains_all(&sandbox.run_command("report s2 s0 -o partial").stdout, &["3 shards", "missing: 1."]);
    assert!(!sandbox.run_command("report s0 unsharded -o complete").stdout.contains("missing"));
}

#[test]
fn merge_rejects_shards_of_different_runs() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format_small_sweep("--shard 0/2 -o first"));
    for (index, (flags, expected)) in [
        ("--shard 1/4", &["shard", "2", "4"][..]),
        ("--shard 1/2 --offset 1", &["--offset"]),
        ("--shard 1/2 --seed 7", &["--seed"]),
    ]
    .into_iter()
    .enumerate()
    {
        sandbox.run_command(&format_small_sweep(&format!("{flags} -o other{index}")));
        sandbox.assert_input_error(&format!("report first other{index} -o merged"), expected);
    }
}

#[test]
fn resume_rejects_different_shard_count() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format_small_sweep("--shard 0/2 -o run"));
    sandbox.assert_input_error(&format_small_sweep("--shard 0/4 -o run"), &["shard", "2", "4"]);
}

#[test]
fn sweep_rejects_out_of_range_shard() {
    let sandbox = Sandbox::new();
    sandbox.assert_input_error(&format_small_sweep("--shard 2/2 -o run"), &["--shard", "2/2"]);
    sandbox.assert_input_error(&format_small_sweep("--shard 0/5 -o run"), &["5", "4 questions"]);
}
