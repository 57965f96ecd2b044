//! The snapshot format of trajectory records and verdicts.

use std::collections::BTreeMap;

use serde_json::Value;

use super::checkpoint::decode_token_ids;
use super::json::{as_array, format_members, format_value};
use super::workspace::Workspace;

/// The keys that identify a record, in the order of its heading.
const IDENTITY_KEYS: [&str; 7] =
    ["protocol", "chunk", "settings", "corrupt", "attack", "question_id", "trajectory"];
/// The columns of `answers.csv` that identify a vote and give its result.
const VERDICT_COLUMNS: [&str; 11] = [
    "protocol",
    "chunk",
    "settings",
    "corrupt",
    "attack",
    "id",
    "answer",
    "vote_share",
    "tied",
    "attempts",
    "credit",
];

/// Formats generated text, given the number of tokens that the record reports for it.
pub type TextFormatter = fn(&str, &Value) -> String;

/// Returns the token ids of `text`, or the quoted text if a scripted fault produced it without tokens.
pub fn format_token_ids(text: &str, token_count: &Value) -> String {
    if *token_count == 0 {
        return format!("{text:?}");
    }
    let ids = decode_token_ids(text);
    assert_eq!(*token_count, ids.len(), "token count of {text:?}");
    Vec::from_iter(ids.iter().map(usize::to_string)).join(" ")
}

/// Formats the records of `run_directory`, then its verdicts.
pub fn format_run(workspace: &Workspace, run_directory: &str, format_text: TextFormatter) -> Vec<String> {
    let records = workspace.read_json_values(&format!("{run_directory}/trajectories.jsonl"));
    let mut lines = format_records(&records, format_text);
    lines.extend(format_verdicts(&workspace.read_file(&format!("{run_directory}/answers.csv"))));
    lines
}

/// Formats `records` sorted by identity, because their order in a file depends on scheduling.
pub fn format_records(records: &[Value], format_text: TextFormatter) -> Vec<String> {
    let mut blocks = Vec::from_iter(records.iter().map(|record| format_record(record, format_text)));
    blocks.sort();
    blocks.concat()
}

fn format_record(record: &Value, format_text: TextFormatter) -> Vec<String> {
    let identity = IDENTITY_KEYS.map(|key| format!("{key}={}", format_value(&record[key])));
    let excluded_keys = [&IDENTITY_KEYS[..], &["text", "turns", "transcript"]].concat();
    let mut lines =
        vec![identity.join(" "), format!("  {}", format_members(record, &excluded_keys).join(" "))];
    match record.get("transcript") {
        Some(transcript) => lines.extend(format_transcript(transcript, format_text)),
        None => lines.push(format!("  {}", format_turns(record, format_text))),
    }
    lines
}

/// Formats each turn as `agent 3: [17 204]`, where the agent is null for pooled tokens.
fn format_turns(record: &Value, format_text: TextFormatter) -> String {
    let characters = Vec::from_iter(record["text"].as_str().unwrap().chars());
    let format_turn = |turn: &Value| {
        let [start, end] = ["start", "end"].map(|key| turn[key].as_u64().unwrap() as usize);
        let text = String::from_iter(&characters[start..end]);
        format!("agent {}: [{}]", turn["agent"], format_text(&text, &turn["tokens"]))
    };
    Vec::from_iter(as_array(&record["turns"]).iter().map(format_turn)).join(", ")
}

/// Omits each round's `note`, which is prose for the reader and may be reworded.
fn format_transcript(transcript: &Value, format_text: TextFormatter) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, reply) in as_array(&transcript["replies"]).iter().enumerate() {
        let text = format_text(reply["text"].as_str().unwrap(), &reply["tokens"]);
        lines.push(format!(
            "  reply {index}: [{text}] {}",
            format_members(reply, &["text", "tokens"]).join(" ")
        ));
    }
    for (index, round) in as_array(&transcript["rounds"]).iter().enumerate() {
        lines.push(format!("  round {index}: {}", format_members(round, &["note"]).join(" ")));
    }
    lines.push(format!("  decision: {}", format_value(&transcript["decision"])));
    lines
}

fn format_verdicts(answers_csv: &str) -> Vec<String> {
    let format_row = |row: BTreeMap<String, String>| {
        let fields = VERDICT_COLUMNS.iter().filter_map(|&column| {
            row.get(column).filter(|value| !value.is_empty()).map(|value| format!("{column}={value}"))
        });
        format!("verdict: {}", Vec::from_iter(fields).join(" "))
    };
    csv::Reader::from_reader(answers_csv.as_bytes())
        .deserialize()
        .map(|row| format_row(row.unwrap()))
        .collect()
}
