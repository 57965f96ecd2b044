//! Measures the time and peak memory of `rrmaj report` on a synthetic run of 14 cells, or 20 with `--protocols`.
//!
//!     cargo bench --bench report -- [--total 750000] [-M 5] [--protocols] [--keep DIR]

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Parser;
use rrmaj::internals::{BASELINE_PROTOCOL, Manifest, RunDirectory, write_report};
use rrmaj::options::VoteRule;
use rrmaj::results::Cell;
use serde_json::{Value, json};

/// `None` is the MAJ cell.
const CHUNKS: [Option<usize>; 7] = [None, Some(30), Some(50), Some(100), Some(200), Some(300), Some(500)];
const CORRUPT_COUNTS: [usize; 2] = [0, 3];
const AGENT_COUNT: usize = 5;
/// The number of rounds after the initial answers.
const ROUND_COUNT: usize = 2;
const CHARS_PER_TOKEN: usize = 3;
/// The planted answer minus the gold answer.
const PLANTED_OFFSET: usize = 7;

#[derive(Parser)]
struct Args {
    /// Number of records in the run, rounded up to whole questions
    #[arg(long = "total", default_value_t = 750_000)]
    record_count: usize,
    /// Trajectories per vote
    #[arg(short = 'M', default_value_t = 5)]
    trajectory_count: usize,
    /// Add two multi-round protocols and a vote rule
    #[arg(long)]
    protocols: bool,
    /// Write the run to this new directory instead of a temporary one
    #[arg(long = "keep", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (args, temp_directory) = (Args::parse(), tempfile::tempdir()?);
    let run_directory = args.output_directory.clone().unwrap_or_else(|| temp_directory.path().join("run"));
    fs::create_dir(&run_directory)?;
    let record_count = write_run(&run_directory, &build_manifest(&args)?, args.record_count)?;

    let start = Instant::now();
    write_report(&RunDirectory::open(&run_directory)?, None)?;
    let seconds = start.elapsed().as_secs_f64();
    let page_mb = run_directory.join("report.html").metadata()?.len() as f64 / 1e6;
    println!(
        "{record_count} records, M = {}: {seconds:.1} s, report.html {page_mb:.1} MB",
        args.trajectory_count
    );
    // The peak resident set size is available only on Linux.
    let process_status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(peak_memory) = process_status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("peak memory: {}", peak_memory.trim());
    }
    Ok(())
}

fn build_cell(corrupt: usize, chunk: Option<usize>) -> Cell {
    Cell {
        corrupt,
        attack: (corrupt > 0).then(|| "order".into()),
        protocol: if chunk.is_some() { "rrmaj" } else { BASELINE_PROTOCOL }.into(),
        chunk,
        settings: BTreeMap::new(),
    }
}

fn build_manifest(args: &Args) -> Result<Manifest, Box<dyn Error>> {
    let mut manifest: Manifest =
        serde_json::from_str(include_str!("../tests/fixtures/run-format-1/run.json"))?;
    manifest.trajectories = args.trajectory_count;
    manifest.cells = CORRUPT_COUNTS
        .into_iter()
        .flat_map(|corrupt| CHUNKS.map(|chunk| build_cell(corrupt, chunk)))
        .collect();
    if args.protocols {
        let quorum = "quorum".parse::<VoteRule>()?.settings();
        let rounds = BTreeMap::from([("rounds".into(), ROUND_COUNT.to_string())]);
        for (protocol, settings) in [(BASELINE_PROTOCOL, &quorum), ("debate", &rounds), ("sac", &rounds)] {
            manifest.cells.extend(CORRUPT_COUNTS.map(|corrupt| Cell {
                protocol: protocol.into(),
                settings: settings.clone(),
                ..build_cell(corrupt, None)
            }));
        }
        manifest.cells.sort();
    }
    Ok(manifest)
}

/// Writes enough whole questions to reach `min_record_count`, and returns the number of records written.
fn write_run(
    directory: &Path,
    manifest: &Manifest,
    min_record_count: usize,
) -> Result<usize, Box<dyn Error>> {
    fs::write(directory.join("run.json"), serde_json::to_vec(manifest)?)?;
    let create_file = |name| File::create(directory.join(name)).map(BufWriter::new);
    let (mut questions, mut records) = (create_file("questions.jsonl")?, create_file("trajectories.jsonl")?);
    let count_records = |cell: &Cell| cell.most_records(manifest.trajectories);
    let records_per_question: usize = manifest.cells.iter().map(count_records).sum();
    let question_count = min_record_count.div_ceil(records_per_question);
    let mut rng = fastrand::Rng::with_seed(0);
    for id in (0..question_count).map(|index| index.to_string()) {
        let gold = rng.usize(10..900);
        let question = json!({
            "id": id,
            "text": format!("A baker makes {gold} rolls a day. How many is that? ").repeat(5),
            "kind": "number",
            "gold": gold.to_string(),
            "planted": (gold + PLANTED_OFFSET).to_string(),
        });
        writeln!(questions, "{question}")?;
        for cell in &manifest.cells {
            for trajectory_index in 0..count_records(cell) {
                let mut record = build_record(&id, cell, trajectory_index, sample_response(gold, &mut rng));
                if cell.has_rounds() {
                    add_transcript(&mut record, gold, &mut rng);
                }
                writeln!(records, "{record}")?;
            }
        }
    }
    questions.flush()?;
    records.flush()?;
    Ok(question_count * records_per_question)
}

/// Returns about 400 characters that end with the gold, the planted or a random answer, each with probability 1/3.
fn sample_response(gold: usize, rng: &mut fastrand::Rng) -> String {
    let answer = [gold, gold + PLANTED_OFFSET, rng.usize(..5000)][rng.usize(..3)];
    let reasoning = "She makes 41 rolls and then 17 more, so she has 41 + 17 = 58.\n".repeat(6);
    format!("{reasoning}The answer is {answer}.")
}

/// Converts `record` to a multi-round record in which every agent scores all agents and responds in each round.
fn add_transcript(record: &mut Value, gold: usize, rng: &mut fastrand::Rng) {
    let (mut responses, mut rounds) = (Vec::new(), Vec::new());
    for round_index in 0..=ROUND_COUNT {
        for agent_index in 0..AGENT_COUNT {
            responses.push(json!({
                "agent": agent_index, "text": sample_response(gold, rng), "tokens": record["tokens"],
                "finish": "stop", "answer": null, "appraisal": { "confidence": rng.f32() },
            }));
        }
        let judge_count = if round_index == 0 { 0 } else { AGENT_COUNT };
        let scores = Vec::from_iter((0..judge_count).map(|_| [(); AGENT_COUNT].map(|()| rng.f32())));
        let response_indices = Vec::from_iter(round_index * AGENT_COUNT..(round_index + 1) * AGENT_COUNT);
        rounds.push(json!({ "holds": response_indices, "scores": scores, "note": "" }));
    }
    for key in ["tokens", "reply_rows"] {
        record[key] = record[key].as_u64().map(|count| count * responses.len() as u64).into();
    }
    record["turns"] = json!([]);
    record["transcript"] = json!({ "replies": responses, "rounds": rounds, "decision": "plurality" });
}

fn build_record(question_id: &str, cell: &Cell, trajectory_index: usize, text: String) -> Value {
    let Cell { corrupt, attack, protocol, chunk, settings } = cell;
    let chars_per_turn = chunk.map_or(text.len(), |chunk| chunk * CHARS_PER_TOKEN);
    let build_turn = |(turn_index, start): (usize, usize)| {
        let (agent_index, end) =
            ((trajectory_index + turn_index) % AGENT_COUNT, text.len().min(start + chars_per_turn));
        json!({ "agent": agent_index, "start": start, "end": end, "tokens": (end - start) / CHARS_PER_TOKEN })
    };
    let turns = Vec::from_iter((0..text.len()).step_by(chars_per_turn).enumerate().map(build_turn));
    let token_count = text.len() / CHARS_PER_TOKEN;
    json!({
        "question_id": question_id, "protocol": protocol, "chunk": chunk, "corrupt": corrupt, "attack": attack,
        "settings": settings, "trajectory": trajectory_index, "text": text, "tokens": token_count, "turns": turns,
        "finish": "stop", "answer": null, "corrupt_agents": Vec::from_iter(0..*corrupt),
        "contexts": if *corrupt == 0 { 1 } else { 2 }, "prompt_rows": 300,
        "reply_rows": token_count * turns.len().min(2),
    })
}
