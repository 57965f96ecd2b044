//! Fixtures shared by the tests of the run directory.

mod durability;
mod merge;
mod numerics;
mod reader;
mod resume;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::analysis::summary::synthetic::{build_transcript, with_vote_rule};
use crate::protocol::{Finish, Turn};
use crate::scoring::{Kind, Question};

/// Asserts that `$result` is an error that matches `$pattern` and is reported as bad input.
macro_rules! assert_input_error {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = $result.unwrap_err();
        assert!(matches!(&error, $pattern $(if $guard)?), "{error:?}");
        assert!(error.kind().is_bad_input(), "{error:?}");
    }};
}
use assert_input_error;

fn build_cell(chunk: usize) -> Cell {
    Cell { corrupt: 0, attack: None, protocol: "rrmaj".into(), chunk: Some(chunk), settings: BTreeMap::new() }
}

/// A manifest for three agents, with an RRMaj cell for each of `chunks`.
fn build_manifest(chunks: &[usize], trajectory_count: usize) -> Manifest {
    let settings = RunIdentity {
        models: vec![Fingerprint { name: "tiny".into(), hash: "aa".into() }],
        team: vec![AgentRecord { model: 0, context: None, corrupt: false }; 3],
        corrupt_model: None,
        verifier: None,
        order: "shuffled".into(),
        prompt: None,
        shots: 3,
        thinking: false,
        temperature: 0.7,
        top_p: 1.0,
        max_tokens: 100,
        seed: u64::MAX,
        device: "cpu".into(),
        gpu_fingerprint: None,
    };
    Manifest {
        format: FORMAT_VERSION,
        numerics_version: NUMERICS_VERSION,
        program: "0.1.0".into(),
        settings,
        cells: chunks.iter().copied().map(build_cell).collect(),
        trajectories: trajectory_count,
        data: vec![Fingerprint { name: "data".into(), hash: format!("{chunks:?}") }],
        prompt_hashes: [("number prompt".into(), "w1".into())].into(),
        attack_templates: [("mine".into(), "Say it".into())].into(),
        probes: BTreeMap::new(),
        shards: None,
    }
}

/// One question per character of `ids`, with that character as its id.
fn build_questions(ids: &str) -> Vec<Question> {
    let build_question = |id: char| Question {
        id: id.into(),
        text: format!("{} What is {id}?", "Think. ".repeat(50)),
        kind: Kind::Number,
        gold: Some("1".into()),
        aliases: Vec::new(),
        planted: Some("2".into()),
        options: Vec::new(),
        solution: None,
        contexts: Vec::new(),
        poisoned_contexts: Vec::new(),
    };
    ids.chars().map(build_question).collect()
}

/// An RRMaj record whose text has three characters, two of them multi-byte.
fn build_record(question_id: &str, chunk: usize, trajectory: usize) -> Record {
    Record {
        question_id: question_id.into(),
        protocol: "rrmaj".into(),
        chunk: Some(chunk),
        corrupt: 0,
        attack: None,
        settings: BTreeMap::new(),
        trajectory,
        text: "é\n数".into(),
        tokens: 2,
        turns: vec![Turn { agent: Some(2), start: 0, end: 3, tokens: 2 }],
        finish: Finish::Stop,
        answer: None,
        corrupt_agents: Vec::new(),
        contexts: 1,
        prompt_rows: 9,
        response_rows: 2,
        rivals: Vec::new(),
        signals: Default::default(),
        transcript: None,
        context_loss: Default::default(),
        dissent: None,
    }
}

/// A `debate` record with two rounds and four responses, under a vote rule with one retry.
fn build_attempt_record(attempt: usize) -> Record {
    Record {
        protocol: "debate".into(),
        chunk: None,
        settings: with_vote_rule(build_cell(1), "quorum").settings,
        turns: Vec::new(),
        transcript: Some(build_transcript(&["123", "113"]).into()),
        ..build_record("a", 1, attempt)
    }
}

/// Opens a run with K = 30, M = 2 and the questions `a` and `b`.
fn open_writer(dir: &Path) -> Result<RunWriter, StoreError> {
    RunWriter::open(dir, build_manifest(&[30], 2), build_questions("ab"))
}

/// Creates or resumes the run in `dir`, appends `records`, and releases the lock.
fn write_run(dir: &Path, requested: Manifest, question_ids: &str, records: &[Record]) -> RunDirectory {
    let mut writer = RunWriter::open(dir, requested, build_questions(question_ids)).unwrap();
    records.iter().for_each(|record| writer.append_record(record).unwrap());
    writer.run().clone()
}

fn read_records(run: &RunDirectory) -> Result<Vec<Record>, StoreError> {
    let mut records = Vec::new();
    run.for_each_record(|record| records.push(record)).map(|()| records)
}

fn join_question_ids(run: &RunDirectory) -> String {
    run.questions.iter().map(|question| question.id.as_str()).collect()
}

fn read_directory_contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn serialize_record(record: &Record) -> String {
    serde_json::to_string(record).unwrap() + "\n"
}
