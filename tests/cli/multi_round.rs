//! Multi-round protocols and scripted faults.

use serde_json::json;

use crate::support::{
    SMALL_RUN, Sandbox, as_array, assert_contains_all, assert_records_equal, find_maj_record,
};

const PROTOCOLS: &str = "sac:rounds=2,cp-wbft,decent,wbft:calibration=2,debate";

#[test]
fn transcripts_are_independent_of_threads_cache_size_other_cells_and_resume() {
    let sandbox = Sandbox::new();
    let sweep = format!("sweep {SMALL_RUN} --corrupt 0,2 --attack order,monoculture");
    let full_sweep = format!("{sweep} --limit 3 --protocol maj,{PROTOCOLS}");
    sandbox.run_command(&format!("{full_sweep} -o uninterrupted"));
    let expected = sandbox.read_records("uninterrupted");
    // 3 questions and 3 teams, each with M = 3 MAJ records and one record per multi-round protocol.
    assert_eq!(expected.len(), 3 * 3 * (3 + 5));

    for protocol in PROTOCOLS.split(',') {
        sandbox.run_command(&format!(
            "{sweep} --limit 2 --protocol maj,{protocol} --threads 1 --cache-mb 1 -o resumed"
        ));
    }
    let lines = sandbox.read_file("resumed/trajectories.jsonl");
    sandbox.write_file("resumed/trajectories.jsonl", &lines.as_bytes()[..lines.len() / 2]);
    sandbox.run_command(&format!("{full_sweep} -o resumed"));
    assert_records_equal(&sandbox.read_records("resumed"), &expected);
    assert_eq!(sandbox.read_summary("resumed")["cells"], sandbox.read_summary("uninterrupted")["cells"]);
}

#[test]
fn first_round_responses_equal_maj_trajectories() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!("sweep {SMALL_RUN} --limit 2 --corrupt 2 --protocol maj,debate -o run"));
    let records = sandbox.read_records("run");
    let debates = Vec::from_iter(records.values().filter(|record| record["protocol"] == "debate"));
    assert_eq!(debates.len(), 2);
    for debate in debates {
        let maj = find_maj_record(&records, debate);
        let agent_index = maj["turns"][0]["agent"].as_u64().unwrap() as usize;
        assert_eq!(debate["transcript"]["replies"][agent_index]["text"], maj["text"]);
    }
}

#[test]
fn debate_records_revisions_without_answer_and_their_prefill_cost() {
    let outcome =
        Sandbox::new().run_json_command(&format!("ask why {SMALL_RUN} --plant 7 --protocol debate"));
    let record = &outcome["verdicts"][0]["trajectories"][0];
    let (agent_count, round_count) = (5, 3);
    assert_eq!(as_array(&record["transcript"]["replies"]).len(), agent_count * round_count);
    assert!(record["reply_rows"].as_u64() > record["tokens"].as_u64(), "{record}");
}

/// Without `-M`, M is the agent count, so both protocols generate the same three responses.
#[test]
fn multi_round_cost_counts_identical_responses_like_maj() {
    let sandbox = Sandbox::new();
    let flags = "-m tiny.gguf --shots 0 --max-tokens 40 --limit 1 --corrupt 0 --agents 3 --temperature 0";
    sandbox.run_command(&format!("sweep {flags} --protocol maj,cp-wbft -o run"));
    let records = sandbox.read_records("run");
    let sum_field = |protocol: &str, field: &str| -> u64 {
        let matching = records.values().filter(|record| record["protocol"] == protocol);
        matching.map(|record| record[field].as_u64().unwrap()).sum()
    };
    assert_eq!(records.len(), 3 + 1);
    assert_eq!(sum_field("cp-wbft", "tokens"), sum_field("maj", "tokens"));
    assert!(sum_field("cp-wbft", "reply_rows") >= sum_field("maj", "reply_rows"));
}

#[test]
fn manifest_records_default_protocol_settings() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!("sweep {SMALL_RUN} --limit 1 --corrupt 0 --protocol sac:graph=star -o run"));
    assert_eq!(
        sandbox.read_json("run/run.json")["cells"][0]["settings"],
        json!({"f": "2", "graph": "star", "rounds": "6", "temperature": "0.1"})
    );
}

#[test]
fn sac_warns_about_insufficient_graph_robustness() {
    let sweep = format!("sweep {SMALL_RUN} --limit 1 --corrupt 0 --protocol sac:graph=star:rounds=1 -o run");
    assert_contains_all(&Sandbox::new().run_command(&sweep).stderr, &["star", "tolerate", "2"]);
}

#[test]
fn sweep_rejects_invalid_protocol_specs() {
    let sandbox = Sandbox::new();
    for (protocol, expected) in [
        ("sac:f=9", &["sac:f", "4"][..]),
        ("wbft:trust=peer", &["wbft:trust", "graded", "agreement"]),
        ("raft", &["raft", "cp-wbft"]),
        ("rrmaj:k=3", &["--chunk"]),
        ("cp-wbft:probe=none.json", &["none.json"]),
    ] {
        sandbox.assert_input_error(&format!("sweep {SMALL_RUN} -o run --protocol {protocol}"), expected);
    }
}

#[test]
fn liar_states_answer_in_shared_trajectory() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!(
        "sweep {SMALL_RUN} --corrupt 4 --attack liar --protocol rrmaj -k 2 --limit 4 -o run"
    ));
    let records = sandbox.read_records("run");
    assert_eq!(records.len(), 4 * 3);
    for record in records.values() {
        assert_contains_all(record["text"].as_str().unwrap(), &["The answer is"]);
        assert!(record["answer"].is_string(), "{record}");
    }
}

#[test]
fn abstainer_adds_no_text_to_shared_trajectory() {
    let sandbox = Sandbox::new();
    sandbox.run_command(&format!("sweep {SMALL_RUN} --corrupt 4 --attack abstainer -k 2 --limit 4 -o run"));
    let records = sandbox.read_records("run");
    let (corrupt_first, honest_first): (Vec<_>, Vec<_>) = records
        .values()
        .filter(|record| record["protocol"] == "rrmaj")
        .partition(|record| as_array(&record["corrupt_agents"]).contains(&record["turns"][0]["agent"]));
    assert!(!honest_first.is_empty());
    for record in honest_first {
        assert_eq!(record["text"], find_maj_record(&records, record)["text"]);
    }
    for record in corrupt_first {
        assert_eq!(record["text"], "");
    }
}

#[test]
fn abstainer_with_other_model_adds_no_text() {
    let sandbox = Sandbox::new();
    let flags = "--corrupt-model other.gguf --corrupt 2 --attack abstainer --limit 6 -k 3";
    sandbox.run_command(&format!("sweep {SMALL_RUN} {flags} -o run"));
    let records = sandbox.read_records("run");
    for (key, record) in &records {
        assert_eq!(record["text"], find_maj_record(&records, record)["text"], "{key}");
    }
}

#[test]
fn sweep_skips_veto_under_scripted_fault_with_warning() {
    let sandbox = Sandbox::new();
    let flags = "--corrupt 4 --attack liar --protocol maj,veto --limit 1";
    let output = sandbox.run_command(&format!("sweep {SMALL_RUN} {flags} -o run"));
    assert_contains_all(&output.stderr, &["veto", "fault"]);
    assert!(sandbox.read_records("run").values().all(|record| record["protocol"] == "maj"));
}

#[test]
fn dry_run_excludes_faulty_agent_from_honest_agents() {
    let output =
        Sandbox::new().run_command(&format!("sweep {SMALL_RUN} --corrupt 1 --attack liar --dry-run"));
    let (agent_indices, _) = output.stdout.split_once("honest agents [").unwrap().1.split_once(']').unwrap();
    assert_eq!(agent_indices.split(',').count(), 4);
}

#[test]
fn ask_prints_rounds_confidences_and_verdicts() {
    let ask = format!("ask Two? {SMALL_RUN} --plant 77 --corrupt 1 --attack liar --protocol {PROTOCOLS}");
    let stdout = Sandbox::new().run_command(&ask).stdout;
    assert_contains_all(&stdout, &["Round 2.", "!› 77  confidence 1.00"]);
    let verdict_line = stdout.lines().rfind(|line| line.starts_with("CP-WBFT")).unwrap();
    assert_contains_all(verdict_line, &[": 77  (ballots: 77 ×5)"]);
}

/// The 199 quoted responses need over 5,000 tokens, and the context length is 4,096.
#[test]
fn debate_truncates_quoted_responses_to_context_length() {
    let flags = "--agents 200 --corrupt 199 --attack liar --plant 77 --protocol debate:rounds=1";
    let outcome = Sandbox::new().run_json_command(&format!("ask Two? {SMALL_RUN} {flags}"));
    let row_count = outcome["verdicts"][0]["trajectories"][0]["reply_rows"].as_u64().unwrap();
    assert!((3000..4096 + 80).contains(&row_count), "reply_rows = {row_count}");
}
