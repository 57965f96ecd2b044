//! `rrmaj sweep`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use indicatif::HumanDuration;
use tempfile::TempDir;

use super::eval_args::EvalArgs;
use super::progress::{RunProgress, TransferProgress};
use super::table;
use super::terminal::print_warnings;
use crate::api::Lab;
use crate::config::{Machine, Questions, ResolvedGrid, Settings};
use crate::dataset::DataOptions;
use crate::error::Error;
use crate::eval::{Sweep, SweepEstimate};
use crate::model::presets::DEFAULT_MODEL;
use crate::model::resolver;
use crate::store::{self, Fingerprint, RunDirectory, Shard};
use crate::util::{format_count, sanitize_text};

#[derive(Args)]
pub struct SweepArgs {
    /// The run directory
    #[arg(short, long, value_name = "DIR", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Print the grid, the exact prompts, and memory and time estimates; write no file
    #[arg(long)]
    dry_run: bool,
    /// Run only every N-th question, starting at index I (from 0); `rrmaj report` merges the shards
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    run: RunArgs,
}

/// The flags that a study file can set too.
#[derive(Args)]
pub struct RunArgs {
    /// A JSONL, JSON, CSV, TSV, XLSX or Parquet file, or a Hub dataset such as openai/gsm8k [default: 20 built-in questions]
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    data: Option<String>,
    #[command(flatten, next_help_heading = "Data")]
    data_options: DataOptions,
    #[command(flatten)]
    pub eval: EvalArgs,
}

impl RunArgs {
    /// Loads the questions and resolves the grid. Without an explicit size, the team of `settings` gets an agent
    /// per context.
    pub fn load_workload(
        &self,
        settings: &mut Settings,
        machine: Machine,
        shard: Option<Shard>,
    ) -> Result<(Questions, ResolvedGrid), Error> {
        let mut questions = match &self.data {
            Some(source) => load_questions(source, &self.data_options, machine)?,
            None => Questions::built_in(&self.data_options)?,
        };
        questions.shard = shard;
        self.eval.set_default_team_size(settings, questions.count_default_agents())?;
        let grid = self.eval.grid.build_grid()?.resolve_for_sweep(&settings.team, &questions)?;
        print_warnings(&grid.warnings);
        Ok((questions, grid))
    }
}

impl SweepArgs {
    pub fn run(self) -> Result<(), Error> {
        let (machine, mut settings) =
            (self.run.eval.machine.build_machine()?, self.run.eval.build_settings()?);
        if let Some(directory) = self.output.as_ref().filter(|_| !self.dry_run) {
            store::check_output_directory(directory)?;
        }
        if let Some(existing_run) =
            self.output.as_ref().and_then(|directory| RunDirectory::open(directory).ok())
        {
            self.check_resume_flags(&existing_run, &settings, machine)?;
        }
        let (questions, grid) = self.run.load_workload(&mut settings, machine, self.shard)?;

        let mut lab = Lab::new_with_progress(settings, machine, TransferProgress::new())?;
        let (directory, _temporary_directory) = resolve_output_directory(self.output.as_deref())?;
        let sweep = lab.prepare_sweep(questions, &grid, &directory)?;
        if self.dry_run {
            print_warnings(&sweep.collect_warnings());
            let estimate = sweep.estimate_cost(Sweep::measure_row_duration([&sweep])?)?;
            return Ok(write_estimate(&mut io::stdout().lock(), &estimate)?);
        }
        let summary = sweep.run(&RunProgress::new())?;
        Ok(table::write_summary(&mut io::stdout().lock(), &summary, &directory)?)
    }

    /// Rejects a resume that omits the `--data` or `-m` of `existing_run`. Without `--data`, the built-in
    /// questions would be added to the run. Without `-m`, the sweep would download a model that the run
    /// rejects.
    fn check_resume_flags(
        &self,
        existing_run: &RunDirectory,
        settings: &Settings,
        machine: Machine,
    ) -> Result<(), Error> {
        let check_flag = |uses_default: bool, default: &str, flag: &str, recorded: &[Fingerprint]| {
            Error::ensure(!uses_default || recorded.iter().any(|source| source.name == default), || {
                let flags =
                    Vec::from_iter(recorded.iter().map(|source| format!("{flag} {}", source.name))).join(" ");
                format!(
                    "{} was run with {flags}; give that again, or give -o a new directory",
                    existing_run.dir.display()
                )
            })
        };
        check_flag(self.run.data.is_none(), Questions::BUILT_IN_NAME, "--data", &existing_run.manifest.data)?;
        let would_download = settings.models.is_empty()
            && settings.team.members.iter().all(|member| member.model.is_none())
            && !resolver::is_cached(DEFAULT_MODEL, &machine.create_hub());
        check_flag(would_download, DEFAULT_MODEL, "-m", &existing_run.manifest.settings.models)
    }
}

/// Loads the dataset that `--data` names, and prints its diagnostics.
pub fn load_questions(source: &str, options: &DataOptions, machine: Machine) -> Result<Questions, Error> {
    let questions = Questions::load_with_progress(source, options, machine, &TransferProgress::new())?;
    print_warnings(questions.notes());
    Ok(questions)
}

/// A dry run needs no `output`. Without one, it plans against an empty directory that exists until the `TempDir` drops.
pub fn resolve_output_directory(output: Option<&Path>) -> io::Result<(PathBuf, Option<TempDir>)> {
    match output {
        Some(directory) => Ok((directory.into(), None)),
        None => tempfile::tempdir().map(|directory| (directory.path().into(), Some(directory))),
    }
}

/// Formats a [`SweepEstimate::estimated_duration`].
pub fn format_duration(duration: Option<Duration>) -> String {
    duration
        .map_or("depends on the servers".into(), |duration| format!("roughly {}", HumanDuration(duration)))
}

fn write_estimate(out: &mut impl Write, estimate: &SweepEstimate) -> io::Result<()> {
    for (heading, prompt) in &estimate.prompts {
        writeln!(
            out,
            "{}\n{}\n",
            console::style(sanitize_text(&format!("Prompt: {heading}"))).bold(),
            sanitize_text(prompt)
        )?;
    }
    let SweepEstimate {
        cells,
        question_count,
        trajectory_count,
        remaining_trajectories,
        weights_mb,
        cache_mb,
        min_cache_mb,
        estimated_rows,
        estimated_duration,
        ..
    } = estimate;
    writeln!(
        out,
        "Grid: {} × {} × M = {trajectory_count}; {remaining_trajectories} trajectories to generate",
        format_count(*question_count, "question"),
        format_count(cells.len(), "cell")
    )?;
    cells.iter().try_for_each(|cell| writeln!(out, "  {cell}"))?;
    writeln!(
        out,
        "Memory: {weights_mb} MB of weights, and a cache of up to {cache_mb} MB (it needs {min_cache_mb} MB)"
    )?;
    let duration = format_duration(*estimated_duration);
    writeln!(out, "Time: {duration}, for about {estimated_rows} rows if responses have a typical length")
}
