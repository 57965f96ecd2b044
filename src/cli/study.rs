//! `rrmaj study`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::machine_args::MachineArgs;
use super::progress::{RunProgress, TransferProgress};
use super::study_file::{Combination, read_study_file};
use super::sweep::{format_duration, resolve_output_directory};
use super::table;
use super::terminal::{print_diagnostic, print_warnings, write_columns};
use crate::config::{Machine, Questions, ResolvedGrid, Settings};
use crate::error::Error;
use crate::eval::{EvalSetup, Sweep};
use crate::report;
use crate::store::{self, Shard, StudyDirectory};
use crate::util::{format_count, format_path, quote_external};

#[derive(Args)]
pub struct StudyArgs {
    /// A TOML file with [[dataset]] and [[team]] tables; its paths are relative to its own directory
    #[arg(value_name = "FILE")]
    study: PathBuf,
    /// The study directory, which gets one run directory per dataset, team and seed
    #[arg(short, long, value_name = "DIR", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// Print each run's size and estimated time; write no file
    #[arg(long)]
    dry_run: bool,
    /// Run only every N-th question of each run, starting at index I (from 0); `rrmaj report` merges the shards
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Run only the datasets and teams with these names
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<String>,
    #[command(flatten)]
    machine: MachineArgs,
}

/// One run, checked as far as that is possible without its models.
struct PlannedRun {
    label: String,
    directory: PathBuf,
    settings: Settings,
    questions: Questions,
    grid: ResolvedGrid,
}

impl StudyArgs {
    pub fn run(self) -> Result<(), Error> {
        let machine = self.machine.build_machine()?;
        let combinations = self.select_combinations(read_study_file(&self.study)?)?;
        let (directory, _temporary_directory) = resolve_output_directory(self.output.as_deref())?;
        let output = StudyDirectory::check_output(&std::path::absolute(directory)?)?;
        // Run directories then record each path as the file has it, on whichever machine a shard runs.
        if let Some(directory) = self.study.parent().filter(|directory| !directory.as_os_str().is_empty()) {
            std::env::set_current_dir(directory)?;
        }

        let mut groups: Vec<Vec<PlannedRun>> = Vec::new();
        for combination in &combinations {
            let label = format!("{}, {}", combination.dataset, combination.team);
            for run in add_run_label(&label, self.plan_runs(combination, machine, &output))? {
                match groups.iter_mut().find(|group| group[0].settings.has_same_models(&run.settings)) {
                    Some(group) => group.push(run),
                    None => groups.push(vec![run]),
                }
            }
        }
        let out = &mut io::stdout().lock();
        if self.dry_run {
            return write_estimates(out, groups, machine);
        }

        let result = groups.into_iter().try_for_each(|group| {
            prepare_sweeps(group, machine, |sweeps| {
                output.write_marker()?;
                let (mut router, sweep_count) = (None, sweeps.len());
                sweeps.into_iter().enumerate().try_for_each(|(index, (label, sweep))| {
                    print_diagnostic("run", &label);
                    sweep
                        .run_with_router(&mut router, index + 1 == sweep_count, &RunProgress::new())
                        .map(drop)
                })
            })
        });
        // A study that stops early also reports what it has.
        let runs = output.list_runs()?;
        if !runs.is_empty() {
            let report = report::write_study_report(&runs, &output);
            result?;
            return Ok(table::write_study_report(out, &report?, &output.dir)?);
        }
        result
    }

    /// Names of datasets restrict the datasets, and names of teams the teams.
    fn select_combinations(&self, mut combinations: Vec<Combination>) -> Result<Vec<Combination>, Error> {
        for name in &self.only {
            Error::ensure(
                combinations.iter().any(|entry| [&entry.dataset, &entry.team].contains(&name)),
                || format!("{} has no dataset or team {}", format_path(&self.study), quote_external(name)),
            )?;
        }
        let name_getters: [fn(&Combination) -> &String; 2] = [|entry| &entry.dataset, |entry| &entry.team];
        for get_name in name_getters {
            if combinations.iter().any(|entry| self.only.contains(get_name(entry))) {
                combinations.retain(|entry| self.only.contains(get_name(entry)));
            }
        }
        Ok(combinations)
    }

    fn plan_runs(
        &self,
        Combination { dataset, team, seeds, args }: &Combination,
        machine: Machine,
        output: &StudyDirectory,
    ) -> Result<Vec<PlannedRun>, Error> {
        let mut settings = args.eval.build_settings()?;
        let (questions, grid) = args.load_workload(&mut settings, machine, self.shard)?;
        settings.validate()?;
        let plan_run = |&seed| {
            let directory = output.get_run_path(dataset, team, seed);
            if !self.dry_run {
                store::check_output_directory(&directory)?;
            }
            Ok(PlannedRun {
                label: format!("{dataset}, {team}, seed {seed}"),
                directory,
                settings: Settings { seed, ..settings.clone() },
                questions: questions.clone(),
                grid: grid.clone(),
            })
        };
        seeds.iter().map(plan_run).collect()
    }
}

/// Resolves the models that all of `runs` have, validates each sweep, and passes them to `use_sweeps` with their labels.
fn prepare_sweeps(
    runs: Vec<PlannedRun>,
    machine: Machine,
    use_sweeps: impl FnOnce(Vec<(String, Sweep)>) -> Result<(), Error>,
) -> Result<(), Error> {
    let first_setup = EvalSetup::new(runs[0].settings.clone(), machine, TransferProgress::new());
    let first_setup = add_run_label(&runs[0].label, first_setup)?;
    let setups = runs.iter().map(|run| first_setup.share_models(run.settings.clone()));
    let setups = setups.collect::<Result<Vec<_>, _>>()?;
    let (mut labels, mut sweeps) = (Vec::new(), Vec::new());
    for (PlannedRun { label, directory, questions, grid, .. }, setup) in runs.into_iter().zip(&setups) {
        sweeps.push(add_run_label(&label, Sweep::new(setup, machine, &grid, questions, &directory))?);
        labels.push(label);
    }
    Sweep::share_memory_plan(&mut sweeps);
    use_sweeps(labels.into_iter().zip(sweeps).collect())
}

/// Says which run an error belongs to, before the error itself is printed.
fn add_run_label<T>(label: &str, result: Result<T, Error>) -> Result<T, Error> {
    result.inspect_err(|_| print_diagnostic("run", label))
}

fn write_estimates(
    out: &mut impl Write,
    groups: Vec<Vec<PlannedRun>>,
    machine: Machine,
) -> Result<(), Error> {
    let headings =
        ["run", "questions", "cells", "trajectories to generate", "weights, MB", "cache limit, MB", "time"];
    let (mut rows, mut total_duration) = (vec![Vec::from(headings.map(String::from))], Some(Duration::ZERO));
    let mut printed_warnings = BTreeSet::new();
    for group in groups {
        prepare_sweeps(group, machine, |sweeps| {
            let row_duration = Sweep::measure_row_duration(sweeps.iter().map(|(_, sweep)| sweep))?;
            for (label, sweep) in sweeps {
                let mut warnings = sweep.collect_warnings();
                warnings.retain(|warning| printed_warnings.insert(warning.clone()));
                print_warnings(&warnings);
                let estimate = sweep.estimate_cost(row_duration)?;
                let counts = [
                    estimate.question_count,
                    estimate.cells.len(),
                    estimate.remaining_trajectories,
                    estimate.weights_mb,
                    estimate.cache_mb,
                ];
                let counts = counts.map(|count| count.to_string());
                rows.push([&[label][..], &counts, &[format_duration(estimate.estimated_duration)]].concat());
                total_duration =
                    total_duration.zip(estimate.estimated_duration).map(|(total, duration)| total + duration);
            }
            Ok(())
        })?;
    }
    write_columns(out, &rows)?;
    Ok(writeln!(
        out,
        "Time for {}: {}",
        format_count(rows.len() - 1, "run"),
        format_duration(total_duration)
    )?)
}
