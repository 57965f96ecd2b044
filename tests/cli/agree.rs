//! `rrmaj agree`.

use serde_json::{Value, json};

use crate::support::{Sandbox, as_array, assert_contains_all};

const AGREE: &str = "agree -m tiny.gguf --rounds 3 --max-tokens 6";
const OUTCOMES: [&str; 4] = ["valid", "invalid", "none", "timeout"];
const GAME_COUNT: usize = 3;

/// A grid whose `--agents` list is unsorted and has a duplicate.
fn format_grid_command() -> String {
    format!("{AGREE} --agents 3,2,3 --adversaries 0,1 --games {GAME_COUNT}")
}

fn count_outcome(cell: &Value, outcome: &str) -> usize {
    as_array(&cell["games"]).iter().filter(|game| game["outcome"] == outcome).count()
}

#[test]
fn cells_are_sorted_and_deduplicated() {
    let output = Sandbox::new().run_json_command(&format_grid_command());
    let sizes = as_array(&output["cells"]).iter().map(|cell| json!([cell["agents"], cell["adversaries"]]));
    assert_eq!(Value::from_iter(sizes), json!([[2, 0], [2, 1], [3, 0], [3, 1]]));
}

#[test]
fn json_statistics_match_games() {
    let output = Sandbox::new().run_json_command(&format_grid_command());
    for cell in as_array(&output["cells"]) {
        for outcome in OUTCOMES {
            assert_eq!(cell["outcomes"][outcome]["count"], count_outcome(cell, outcome));
        }
        let round_count: usize =
            as_array(&cell["games"]).iter().map(|game| as_array(&game["rounds"]).len()).sum();
        assert_eq!(cell["mean_rounds"], round_count as f64 / GAME_COUNT as f64);
    }
}

#[test]
fn games_have_requested_agents_and_proposals_in_range() {
    let output = Sandbox::new().run_json_command(&format_grid_command());
    for cell in as_array(&output["cells"]) {
        for game in as_array(&cell["games"]) {
            let adversary_count = as_array(&game["starts"]).iter().filter(|start| start.is_null()).count();
            assert_eq!(cell["adversaries"], adversary_count);
            for proposals in as_array(&game["rounds"]).iter().map(|round| as_array(&round["proposals"])) {
                assert_eq!(cell["agents"], proposals.len());
                assert!(proposals.iter().all(|proposal| proposal["value"].as_u64().unwrap() <= 50));
            }
        }
    }
}

#[test]
fn table_percentages_match_games() {
    let sandbox = Sandbox::new();
    let output = sandbox.run_json_command(&format_grid_command());
    let table = sandbox.run_command(&format_grid_command()).stdout;
    for (cell, line) in as_array(&output["cells"]).iter().zip(table.lines().skip(1)) {
        let mut percentages = line.split_whitespace().filter_map(|word| word.strip_suffix('%'));
        for outcome in OUTCOMES {
            let actual: f64 = percentages.next().unwrap().parse().unwrap();
            let expected = 100.0 * count_outcome(cell, outcome) as f64 / GAME_COUNT as f64;
            assert!((actual - expected).abs() < 0.1, "{outcome} should be {expected}% in: {line}");
        }
    }
}

#[test]
fn progress_counts_games_of_all_cells() {
    assert_contains_all(&Sandbox::new().run_command(&format_grid_command()).stderr, &["12/12 games"]);
}

const SINGLE_GAME: &str = "--agents 3 --adversaries 1 --games 1";

/// Returns the first game of one cell, played by a team of both models.
fn play_game(sandbox: &Sandbox, flags: &str, cell_index: usize) -> Value {
    sandbox.run_json_command(&format!("{AGREE} -m other.gguf {flags}"))["cells"][cell_index]["games"][0]
        .take()
}

#[test]
fn game_is_independent_of_other_games_threads_and_cache_size() {
    let sandbox = Sandbox::new();
    assert_eq!(
        play_game(&sandbox, "--agents 2,3 --adversaries 0,1 --games 2 --cache-mb 1", 3),
        play_game(&sandbox, &format!("{SINGLE_GAME} --threads 1"), 0)
    );
}

#[test]
fn game_depends_on_seed_and_temperature() {
    let sandbox = Sandbox::new();
    let default_game = play_game(&sandbox, SINGLE_GAME, 0);
    for flag in ["--seed 1", "--temperature 0"] {
        assert_ne!(play_game(&sandbox, &format!("{SINGLE_GAME} {flag}"), 0), default_game, "{flag}");
    }
}

#[test]
fn single_game_prints_each_round() {
    let (sandbox, command) = (Sandbox::new(), format!("{AGREE} {SINGLE_GAME}"));
    let stdout = sandbox.run_command(&command).stdout;
    let game = sandbox.run_json_command(&command)["cells"][0]["games"][0].take();
    let blocks = Vec::from_iter(stdout.split("\n\n"));
    let (outcome_block, round_blocks) = blocks.split_last().unwrap();
    assert!(
        outcome_block.starts_with(&format!("Outcome: {} (", game["outcome"].as_str().unwrap())),
        "{stdout}"
    );
    assert_eq!(round_blocks.len(), as_array(&game["rounds"]).len());
    for (block, round) in round_blocks.iter().zip(as_array(&game["rounds"])) {
        let printed = block.lines().skip(2).map(|line| line.split_whitespace().nth(2).unwrap());
        let expected = as_array(&round["proposals"]).iter().map(|proposal| proposal["value"].to_string());
        assert_eq!(Vec::from_iter(printed), Vec::from_iter(expected));
        assert_eq!(block.matches("adversary").count(), 1);
    }
}

#[test]
fn agree_rejects_invalid_parameters() {
    let sandbox = Sandbox::new();
    for (flags, expected) in [
        ("--agents 2,8 --adversaries 2", &["adversaries", "2"][..]),
        ("--agents 0", &["256"]),
        ("--agents 4,257", &["256"]),
        ("--games 0", &["--games", "10000"]),
        ("--rounds 1001", &["--rounds", "1000"]),
        ("--max-tokens 0", &["--max-tokens"]),
        ("--temperature -1", &["--temperature"]),
        ("--cache-mb 0", &["--cache-mb"]),
        ("--agents 256 --max-tokens 256", &["context", "--agents"]),
    ] {
        sandbox.assert_input_error(&format!("agree -m tiny.gguf {flags}"), expected);
    }
}
