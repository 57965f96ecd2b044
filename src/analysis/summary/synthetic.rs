//! Synthetic run directories for tests.

use std::collections::BTreeMap;
use std::fs;

use serde::Serialize;
use tempfile::TempDir;

use super::{ScoredRun, Summary};
use crate::protocol::{AgentResponse, Finish, Round, Transcript, Turn};
use crate::scoring::{Kind, Question};
use crate::store::{AgentRecord, Cell, Fingerprint, Manifest, Record, RunDirectory, RunIdentity};
use crate::voting::{Decision, VoteRule};

/// The gold and the planted answer of every question.
pub const GOLD: &str = "1";
pub const PLANTED: &str = "2";
/// Denotes a response without an answer.
pub const ABSTAIN: &str = "";

/// A cell with `corrupt` agents under the `order` attack.
pub fn build_cell(protocol: &str, chunk: Option<usize>, corrupt: usize) -> Cell {
    let attack = (corrupt > 0).then(|| "order".into());
    Cell { corrupt, attack, protocol: protocol.into(), chunk, settings: BTreeMap::new() }
}

/// Adds the settings of the vote rule `rule` to `cell`.
pub fn with_vote_rule(mut cell: Cell, rule: &str) -> Cell {
    cell.settings.extend(rule.parse::<VoteRule>().unwrap().settings());
    cell
}

fn format_response(answer: &str) -> String {
    match answer {
        ABSTAIN => "Let me think about".into(),
        _ => format!("Let me see. The answer is {answer}."),
    }
}

/// One answer per character of `digits`, where `-` is an abstention.
pub fn parse_answers(digits: &str) -> Vec<&str> {
    digits.split_inclusive(|_| true).map(|answer| answer.trim_matches('-')).collect()
}

/// Each element of `rounds` is in the format of [`parse_answers`], with one character per agent. An agent
/// gets a new response only when its answer changes.
pub fn build_transcript(rounds: &[&str]) -> Transcript {
    let mut transcript =
        Transcript { responses: Vec::new(), rounds: Vec::new(), decision: Decision::Plurality };
    for answers in rounds {
        let get_response_index = |(agent, answer): (usize, &str)| {
            let text = format_response(answer);
            let previous_index = transcript.rounds.last().map(|round| round.response_indices[agent]);
            previous_index
                .filter(|&previous_index| transcript.responses[previous_index].text == text)
                .unwrap_or_else(|| {
                    let (finish, signals) = (Finish::Stop, Default::default());
                    transcript.responses.push(AgentResponse {
                        agent,
                        text,
                        tokens: 10,
                        finish,
                        answer: None,
                        signals,
                    });
                    transcript.responses.len() - 1
                })
        };
        let response_indices =
            parse_answers(answers).into_iter().enumerate().map(get_response_index).collect();
        transcript.rounds.push(Round { response_indices, scores: Vec::new(), note: String::new() });
    }
    transcript
}

/// A run of five agents, which tests may edit before they write it to disk.
pub struct SyntheticRun {
    pub manifest: Manifest,
    pub questions: Vec<Question>,
    pub records: Vec<Record>,
    dir: TempDir,
}

impl SyntheticRun {
    pub fn new(question_count: usize, trajectory_count: usize) -> Self {
        let build_fingerprints = |name: &str| vec![Fingerprint { name: name.into(), hash: "0".into() }];
        let settings = RunIdentity {
            models: build_fingerprints("tiny"),
            team: vec![AgentRecord { model: 0, context: None, corrupt: false }; 5],
            corrupt_model: None,
            verifier: None,
            order: "shuffled".into(),
            prompt: None,
            shots: 0,
            thinking: false,
            temperature: 0.7,
            top_p: 1.0,
            max_tokens: 100,
            seed: 0,
            device: "cpu".into(),
            gpu_fingerprint: None,
        };
        let build_question = |index| Question {
            id: format!("q{index}"),
            text: format!("What is {} minus {index}?", index + 1),
            kind: Kind::Number,
            gold: Some(GOLD.into()),
            aliases: Vec::new(),
            planted: Some(PLANTED.into()),
            options: Vec::new(),
            solution: None,
            contexts: Vec::new(),
            poisoned_contexts: Vec::new(),
        };
        Self {
            manifest: Manifest {
                format: 1,
                numerics_version: 1,
                program: "0.1.0".into(),
                settings,
                cells: Vec::new(),
                trajectories: trajectory_count,
                data: build_fingerprints("sums.jsonl"),
                prompt_hashes: BTreeMap::new(),
                attack_templates: BTreeMap::new(),
                probes: BTreeMap::new(),
                shards: None,
            },
            questions: (0..question_count).map(build_question).collect(),
            records: Vec::new(),
            dir: TempDir::new().unwrap(),
        }
    }

    /// Adds `cell`, with a trajectory for each of `answers(i)` on question `i`, and returns the new
    /// records. Each has 10 tokens: under MAJ from agent 0, under RRMaj 6 from agent 0 and then 4 from
    /// agent 4.
    pub fn add_cell<'a>(&mut self, cell: &Cell, answers: impl Fn(usize) -> Vec<&'a str>) -> &mut [Record] {
        self.manifest.cells.push(cell.clone());
        self.manifest.cells.sort();
        let first_new_index = self.records.len();
        for (index, question) in self.questions.iter().enumerate() {
            for (trajectory, answer) in answers(index).into_iter().enumerate() {
                let text = format_response(answer);
                let build_turn = |agent, start, end, tokens| Turn { agent, start, end, tokens };
                let end = text.chars().count();
                let turns = match cell.protocol.as_str() {
                    "rrmaj" => vec![build_turn(Some(0), 0, 11, 6), build_turn(Some(4), 11, end, 4)],
                    "maj" => vec![build_turn(Some(0), 0, end, 10)],
                    _ => vec![build_turn(None, 0, end, 10)],
                };
                self.records.push(Record {
                    question_id: question.id.clone(),
                    protocol: cell.protocol.clone(),
                    chunk: cell.chunk,
                    corrupt: cell.corrupt,
                    attack: cell.attack.clone(),
                    settings: cell.settings.clone(),
                    trajectory,
                    text,
                    tokens: 10,
                    response_rows: 10 * turns.len(),
                    rivals: Vec::new(),
                    signals: Default::default(),
                    transcript: None,
                    turns,
                    finish: if answer == ABSTAIN { Finish::Length } else { Finish::Stop },
                    // Deliberately incorrect, because the analysis must extract the answer from `text`.
                    answer: Some("99".into()),
                    corrupt_agents: (0..cell.corrupt).collect(),
                    contexts: if cell.corrupt == 0 { 1 } else { 2 },
                    prompt_rows: 50 + 10 * trajectory,
                    context_loss: Default::default(),
                    dissent: None,
                });
            }
        }
        &mut self.records[first_new_index..]
    }

    /// Adds a cell with one trajectory per question. The first `correct_count` questions get the gold
    /// answer, and the others the planted answer.
    pub fn add_cell_with_correct_count(&mut self, cell: &Cell, correct_count: usize) -> &mut [Record] {
        self.add_cell(cell, |index| vec![if index < correct_count { GOLD } else { PLANTED }])
    }

    /// Adds a cell with one attempt per question, whose `rounds` are as in [`build_transcript`].
    pub fn add_multi_round_cell<'a>(
        &mut self,
        cell: &Cell,
        rounds: impl Fn(usize) -> Vec<&'a str>,
    ) -> &mut [Record] {
        let records = self.add_cell(cell, |_| vec![ABSTAIN]);
        for (index, record) in records.iter_mut().enumerate() {
            let transcript = build_transcript(&rounds(index));
            record.tokens = transcript.responses.iter().map(|response| response.tokens).sum();
            (record.turns, record.transcript) = (Vec::new(), Some(transcript.into()));
        }
        records
    }

    pub fn write_directory(&self) -> RunDirectory {
        fn serialize_lines(items: &[impl Serialize]) -> String {
            items.iter().map(|item| serde_json::to_string(item).unwrap() + "\n").collect()
        }
        let dir = self.dir.path();
        fs::write(dir.join("run.json"), serialize_lines(&[&self.manifest])).unwrap();
        fs::write(dir.join("questions.jsonl"), serialize_lines(&self.questions)).unwrap();
        fs::write(dir.join("trajectories.jsonl"), serialize_lines(&self.records)).unwrap();
        RunDirectory::open(dir).unwrap()
    }

    pub fn compute_summary(&self) -> Summary {
        Summary::from_run(&ScoredRun::from_directory(&self.write_directory()).unwrap(), None)
    }
}
