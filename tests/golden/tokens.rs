//! The token ids, scores and verdicts of every protocol at a fixed seed.

use serde_json::Value;

use crate::support::checkpoint::{Vocabulary, get_fixture_path, write_checkpoint};
use crate::support::json::{as_array, format_members, format_value};
use crate::support::records::{format_records, format_run, format_token_ids};
use crate::support::snapshot::assert_token_snapshot;
use crate::support::workspace::{GENERATION_FLAGS, Workspace};

/// Five agents on two models with one vocabulary, two of them corrupt: up to four distinct contexts.
const TEAM: &str = "-m llama -m qwen --corrupt 2";
const MIXED_VOCABULARY_TEAM: &str = "-m llama -m mistral --corrupt 2";

#[track_caller]
fn assert_sweep_tokens(name: &str, flags: &str) {
    assert_sweep_tokens_in(&Workspace::new(), name, flags);
}

#[track_caller]
fn assert_sweep_tokens_in(workspace: &Workspace, name: &str, flags: &str) {
    workspace.run_sweep("run", flags);
    assert_token_snapshot(name, &format_run(workspace, "run", format_token_ids));
}

/// Runs one sweep per entry of `variants`, and compares the concatenated records.
#[track_caller]
fn assert_variant_tokens(workspace: &Workspace, name: &str, common_flags: &str, variants: &[&str]) {
    let mut lines = Vec::new();
    for (index, flags) in variants.iter().enumerate() {
        workspace
            .run_command(&format!("sweep --device cpu --threads 1 {common_flags} {flags} -o run{index}"));
        let records = workspace.read_json_values(&format!("run{index}/trajectories.jsonl"));
        lines.push(format!("# {flags}"));
        lines.extend(format_records(&records, format_token_ids));
    }
    assert_token_snapshot(name, &lines);
}

#[test]
fn maj_matches_snapshot() {
    assert_sweep_tokens("maj", "-m llama -m qwen --corrupt 0,2 --protocol maj -M 5");
}

#[test]
fn rrmaj_with_shuffled_order_matches_snapshot() {
    assert_sweep_tokens("rrmaj_shuffled", &format!("{TEAM} --protocol rrmaj -k 2,5 -M 3 --order shuffled"));
}

#[test]
fn rrmaj_with_fixed_order_matches_snapshot() {
    assert_sweep_tokens("rrmaj_fixed", &format!("{TEAM} --protocol rrmaj -k 2,5 -M 3 --order fixed"));
}

#[test]
fn veto_with_each_pooling_matches_snapshot() {
    assert_sweep_tokens("veto", &format!("{TEAM} --protocol veto --pool min,mean,q2 -M 2"));
}

#[test]
fn sac_matches_snapshot() {
    assert_sweep_tokens("sac", &format!("{TEAM} --protocol sac:rounds=2,sac:rounds=1:f=1:graph=random"));
}

#[test]
fn cp_wbft_matches_snapshot() {
    assert_sweep_tokens("cp_wbft", &format!("{TEAM} --protocol cp-wbft,cp-wbft:rounds=2:graph=chain"));
}

#[test]
fn cp_wbft_with_probe_matches_snapshot() {
    let workspace = Workspace::new();
    workspace.write_recorded_probe();
    let flags = "-m llama --corrupt 2 --protocol cp-wbft:probe=probe.json";
    assert_sweep_tokens_in(&workspace, "cp_wbft_probe", flags);
}

#[test]
fn decent_matches_snapshot() {
    assert_sweep_tokens("decent", &format!("{TEAM} --protocol decent"));
}

#[test]
fn wbft_matches_snapshot() {
    assert_sweep_tokens("wbft", &format!("{TEAM} --protocol wbft:calibration=2:trust=agreement"));
}

#[test]
fn debate_matches_snapshot() {
    assert_sweep_tokens("debate", &format!("{TEAM} --protocol debate,debate:rounds=1:graph=star"));
}

#[test]
fn mixed_vocabulary_team_matches_snapshot() {
    let flags =
        format!("{MIXED_VOCABULARY_TEAM} --protocol rrmaj,veto,debate:rounds=1 --pool min -k 1,3 -M 2");
    let common_flags = "--data data.jsonl --shots 0 --max-tokens 80 --seed 7";
    assert_variant_tokens(&Workspace::new(), "mixed_vocabulary", common_flags, &[&flags]);
}

#[test]
fn early_stopping_matches_snapshot() {
    let flags = format!("{TEAM} --protocol maj,rrmaj -k 3 -M 9 --early-stop exact,0.7");
    assert_sweep_tokens("early_stop", &flags);
}

#[test]
fn vote_rules_with_retries_match_snapshot() {
    let votes = "plurality,quorum,confidence:threshold=0.6:retries=2";
    assert_sweep_tokens(
        "vote_rules",
        &format!("{TEAM} --protocol maj,debate:rounds=1 -M 3 --vote {votes} --limit 1"),
    );
}

#[test]
fn verifier_and_corrupt_model_match_snapshot() {
    let flags = "-m llama --corrupt-model qwen --verifier mistral --corrupt 2 --protocol rrmaj -k 3 -M 3";
    assert_sweep_tokens("verifier", flags);
}

#[test]
fn prompt_injections_match_snapshot() {
    let attacks = "hint,order,poison,reword,scatter,suppress,stall";
    assert_sweep_tokens(
        "attacks",
        &format!("-m llama --corrupt 3 --attack {attacks} --protocol rrmaj -k 2 -M 1"),
    );
}

#[test]
fn scripted_faults_match_snapshot() {
    let faults = "liar,sycophant,monoculture,abstainer";
    let protocols = "rrmaj,sac:rounds=1,cp-wbft";
    assert_sweep_tokens(
        "faults",
        &format!("{TEAM} --attack {faults} --protocol {protocols} -k 3 -M 2 --limit 1"),
    );
}

#[test]
fn sampling_parameters_match_snapshot() {
    let common_flags = format!(
        "--data data.jsonl --limit 1 --shots 0 --max-tokens 16 {TEAM} --protocol rrmaj,veto --pool min -k 3 -M 1"
    );
    let variants = ["--seed 0", "--temperature 0", "--temperature 1.5", "--top-p 0.5"];
    assert_variant_tokens(&Workspace::new(), "sampling", &common_flags, &variants);
}

#[test]
fn few_shot_prompts_of_each_answer_kind_match_snapshot() {
    let workspace = Workspace::new();
    workspace.write_file(
        "choice.jsonl",
        r#"{"question": "Which is even?", "choices": ["one", "two"], "answer": "B"}"#,
    );
    workspace.write_file("template.txt", "Q: {{ question }}");
    let variants = [
        "--limit 1",
        "--limit 1 --prompt long",
        "--limit 1 --prompt template.txt",
        "--data choice.jsonl",
        "--data data.jsonl --limit 1 --kind math",
        "--data data.jsonl --limit 1 --kind text",
    ];
    let common_flags = "-m llama --corrupt 3 --protocol rrmaj -k 4 -M 1 --max-tokens 16";
    assert_variant_tokens(&workspace, "prompts", common_flags, &variants);
}

#[test]
fn each_model_family_matches_snapshot() {
    let workspace = Workspace::new();
    let families = [
        "gemma3",
        "gemma3-vision",
        "llama2",
        "llama3",
        "mistral",
        "phi3",
        "phi4-mini",
        "qwen2",
        "qwen3",
        "smollm3",
    ];
    let variants = families.map(|family| {
        write_checkpoint(family, Vocabulary::A, &workspace.get_path(&format!("{family}-checkpoint")));
        format!("-m {family}-checkpoint")
    });
    // The Phi fixtures have a context length of 48 tokens, which the default prompt exceeds.
    workspace.write_file("template.txt", "{{ question }}");
    let common_flags =
        "--data data.jsonl --prompt template.txt --max-tokens 14 --corrupt 0 --protocol maj -M 1";
    assert_variant_tokens(&workspace, "families", common_flags, &variants.each_ref().map(String::as_str));
}

/// The unmodified GGUF fixtures generate arbitrary bytes, so this covers characters that span tokens and turns.
#[test]
fn byte_level_gguf_text_matches_snapshot() {
    let workspace = Workspace::new();
    for family in ["llama3", "qwen3"] {
        let model = std::fs::read(get_fixture_path(&format!("families/{family}/model.gguf"))).unwrap();
        workspace.write_file(&format!("{family}.gguf"), model);
    }
    workspace.run_sweep(
        "run",
        "-m llama3.gguf -m qwen3.gguf --corrupt 2 --protocol maj,rrmaj,veto --pool min -k 3 -M 2",
    );
    let format_text =
        |text: &str, token_count: &Value| format!("{token_count} \"{}\"", text.escape_default());
    assert_token_snapshot("byte_level_gguf", &format_run(&workspace, "run", format_text));
}

#[test]
fn ask_matches_snapshot() {
    let flags =
        format!("{TEAM} {GENERATION_FLAGS} --protocol rrmaj,maj,veto,debate:rounds=1 --pool min -k 3 -M 2");
    let outcome: Value =
        Workspace::new().run_command(&format!("ask 1+1? --plant 3 {flags} --json")).parse().unwrap();
    let mut lines = Vec::new();
    for verdict in as_array(&outcome["verdicts"]) {
        lines.extend(format_records(as_array(&verdict["trajectories"]), format_token_ids));
        lines.push(format!("verdict: {}", format_members(verdict, &["trajectories"]).join(" ")));
    }
    assert_token_snapshot("ask", &lines);
}

/// The output has no token counts, so this compares the text of each reason, which contains the word ids.
#[test]
fn agreement_game_matches_snapshot() {
    let flags =
        "--agents 3 --adversaries 0,1 --games 2 --rounds 2 --max-tokens 6 --seed 7 --device cpu --threads 1";
    let output: Value =
        Workspace::new().run_command(&format!("agree -m llama -m qwen {flags} --json")).parse().unwrap();
    let mut lines = Vec::new();
    for cell in as_array(&output["cells"]) {
        lines.push(format_members(cell, &["games"]).join(" "));
        for game in as_array(&cell["games"]) {
            lines.push(format!("  {}", format_members(game, &["rounds"]).join(" ")));
            lines
                .extend(as_array(&game["rounds"]).iter().map(|round| format!("    {}", format_value(round))));
        }
    }
    assert_token_snapshot("agree", &lines);
}
