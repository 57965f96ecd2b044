//! One report across runs of several datasets, teams and seeds.

mod table;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use minijinja::context;
use minijinja::value::Serde;

use super::csv_writer::{CsvRow, write_table};
use super::figures::{CellAccuracy, Figure, render_curves, slugify_name};
use super::page::describe_team;
use super::{ReportError, html, write_text_file};
use crate::analysis::pooled::{PooledCell, pool_seeds};
use crate::analysis::summary::{ScoredRun, SharedSettings, Summary, group_by};
use crate::store::{Cell, Manifest, RunDirectory, StoreError, StudyDirectory, StudyRun, write_atomically};
use crate::util::{format_count, sanitize_line};
pub use table::Table;

/// What a key column of the CSV file has instead of an empty field, for which pandas would drop the row.
const ABSENT_KEY: &str = "none";

/// The parts of a report that a terminal shows. Its texts have no control characters.
pub struct StudyReport {
    /// MAJ against RRMaj, or every cell if the runs do not have both.
    pub headline_tables: Vec<Table>,
    /// Caveats, such as unfinished runs.
    pub notes: Vec<String>,
}

/// The runs of one dataset and team that differ only in their seeds, pooled.
struct Experiment {
    dataset: String,
    team: String,
    /// Of the first seed.
    manifest: Manifest,
    cells: Vec<PooledCell>,
    shared_settings: SharedSettings,
}

impl StudyRun {
    /// Names a run that is not part of a study by its data files and its models.
    pub fn from_run(run: RunDirectory) -> Self {
        let data_names = BTreeSet::from_iter(run.manifest.data.iter().map(|file| file.name.as_str()));
        Self {
            dataset: Vec::from_iter(data_names).join(" + "),
            team: describe_team(&run.manifest.settings),
            run,
        }
    }
}

/// Writes `study.html`, `study.md`, `study.tex`, `study.csv` and `figures/*.svg` for `runs` into `output`.
pub fn write_study_report(runs: &[StudyRun], output: &StudyDirectory) -> Result<StudyReport, ReportError> {
    if runs.is_empty() {
        return Err(StoreError::NoRun { dir: output.dir.clone() }.into());
    }
    let (mut experiments, mut csv_rows, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    for (team, replicates) in group_replicates(runs)? {
        // Only one experiment's records are in memory at a time.
        let mut scored_runs = Vec::new();
        for StudyRun { run, .. } in &replicates {
            let scored_run = ScoredRun::from_directory(run)?;
            let summary = Summary::from_run(&scored_run, None);
            scored_runs.push((scored_run, summary));
        }
        let cells = pool_seeds(&scored_runs);
        let experiment = Experiment {
            dataset: sanitize_line(&replicates[0].dataset),
            team,
            manifest: replicates[0].run.manifest.clone(),
            shared_settings: SharedSettings::from_cells(cells.iter().map(|pooled| &pooled.cell)),
            cells,
        };
        for (ScoredRun { run, .. }, summary) in &scored_runs {
            csv_rows.extend(experiment.build_csv_rows(run.manifest.settings.seed, summary));
            notes.extend(experiment.list_notes(&run.manifest, summary));
        }
        experiments.push(experiment);
    }

    let mut tables = tables::build_main_tables(&experiments);
    let main_table_count = tables.len();
    tables.extend(tables::build_team_tables(&experiments));
    tables.extend(tables::build_last_speaker_table(&experiments));
    tables.push(tables::build_settings_table(&experiments));
    tables.extend(tables::build_full_table(&experiments));
    let mut figures = Vec::new();
    for experiment in &experiments {
        figures.extend(experiment.render_figures()?);
    }

    let directory = &output.dir;
    output.write_marker()?;
    write_atomically(directory.join("study.csv"), |writer| write_table(writer, csv_rows))?;
    write_text_file(
        directory,
        "study.md",
        &Vec::from_iter(tables.iter().map(Table::format_markdown)).join("\n"),
    )?;
    write_text_file(directory, "study.tex", &table::format_latex_document(&tables))?;
    for figure in &figures {
        write_text_file(&directory.join("figures"), &figure.file, &figure.svg)?;
    }
    let context = context! {
        headline => format_headline(&experiments, runs),
        cells => Serde(Vec::from_iter(runs.iter().flat_map(|run| &run.run.manifest.cells))),
        notes => Serde(&notes),
        tables => Serde(&tables),
        figures => Serde(&figures),
    };
    write_text_file(directory, "study.html", &html::render_template("study.html", context)?)?;

    let headline_tables = match main_table_count {
        0 => Vec::from_iter(tables.pop()),
        _ => tables.drain(..main_table_count).collect(),
    };
    Ok(StudyReport { headline_tables, notes })
}

/// Groups the runs that may be pooled, and returns each group with its team label. If runs with one dataset and team
/// differ in more than their seeds, each label also names a run directory.
fn group_replicates(runs: &[StudyRun]) -> Result<Vec<(String, Vec<&StudyRun>)>, ReportError> {
    let mut labelled_groups = Vec::new();
    for namesakes in group_by(runs, |run| (&run.dataset, &run.team)) {
        let mut groups: Vec<Vec<&StudyRun>> = Vec::new();
        for run in namesakes {
            let manifest = &run.run.manifest;
            let Some(group) = groups.iter_mut().find(|group| group[0].run.manifest.is_replicate_of(manifest))
            else {
                groups.push(vec![run]);
                continue;
            };
            if let Some(other) =
                group.iter().find(|other| other.run.manifest.settings.seed == manifest.settings.seed)
            {
                return Err(ReportError::DuplicateRun { runs: [other, &run].map(|run| run.run.dir.clone()) });
            }
            group.push(run);
        }
        let is_ambiguous = groups.len() > 1;
        labelled_groups.extend(groups.into_iter().enumerate().map(|(index, group)| {
            let StudyRun { team, run, .. } = group[0];
            let name = run.dir.file_name().unwrap_or_default().display();
            let label =
                if is_ambiguous { format!("{team} (variant {}, {name})", index + 1) } else { team.clone() };
            (sanitize_line(&label), group)
        }));
    }
    Ok(labelled_groups)
}

fn format_headline(experiments: &[Experiment], runs: &[StudyRun]) -> String {
    let count_names =
        |get_name: fn(&Experiment) -> &String| BTreeSet::from_iter(experiments.iter().map(get_name)).len();
    let seeds = BTreeSet::from_iter(runs.iter().map(|run| run.run.manifest.settings.seed));
    format!(
        "{}: {}, {} and {}",
        format_count(runs.len(), "run"),
        format_count(count_names(|experiment| &experiment.dataset), "dataset"),
        format_count(count_names(|experiment| &experiment.team), "team"),
        format_count(seeds.len(), "seed")
    )
}

fn format_attack_name(cell: &Cell) -> String {
    sanitize_line(cell.attack.as_deref().unwrap_or(ABSENT_KEY))
}

impl Experiment {
    fn list_notes(&self, manifest: &Manifest, summary: &Summary) -> impl Iterator<Item = String> {
        let unfinished = (summary.unfinished_questions > 0).then(|| {
            format!("Unfinished and left out: {}.", format_count(summary.unfinished_questions, "question"))
        });
        let missing_shards = manifest.shards.as_ref().map(|shards| shards.format_missing_shards());
        let prefix = format!("{}, {}, seed {}", self.dataset, self.team, manifest.settings.seed);
        let notes = [unfinished, missing_shards, summary.format_truncation_caveat()];
        notes.into_iter().flatten().map(move |note| format!("{prefix}: {note}"))
    }

    /// One row per cell and M. Only accuracy is computed for an M below the run's own.
    fn build_csv_rows(&self, seed: u64, summary: &Summary) -> Vec<CsvRow> {
        let identity = &self.manifest.settings;
        let model_indices =
            BTreeSet::from_iter(identity.team.iter().map(|agent| agent.model).chain(identity.corrupt_model));
        let models = Vec::from_iter(
            model_indices.iter().filter_map(|&index| Some(identity.models.get(index)?.name.as_str())),
        );
        let mut rows = Vec::new();
        for row in summary.cells.iter().filter(|row| row.questions > 0) {
            let (cell, settings) = (&row.cell, row.cell.format_settings());
            let smaller_counts = (1..summary.trajectories).zip(&row.accuracy_by_m);
            let smaller_votes = smaller_counts.map(|(count, &accuracy)| (count, Some(accuracy), None));
            for (trajectory_count, accuracy, full_vote) in
                smaller_votes.chain([(summary.trajectories, row.accuracy, Some(row))])
            {
                rows.push(
                    CsvRow::default()
                        .add_value("dataset", &self.dataset)
                        .add_value("team", &self.team)
                        .add_value("model", models.join(" + "))
                        .add_value("seed", seed)
                        .add_value("attack", format_attack_name(cell))
                        .add_value("corrupt", cell.corrupt)
                        .add_value("agents", self.manifest.count_agents(cell))
                        .add_value("protocol", &cell.protocol)
                        .add_value("K", cell.chunk.unwrap_or(0))
                        .add_value("settings", if settings.is_empty() { ABSENT_KEY } else { &settings })
                        .add_value("M", trajectory_count)
                        .add_value("questions", row.questions)
                        .add_optional("accuracy", accuracy)
                        .add_optional("planted_rate", full_vote.and_then(|row| row.planted_rate))
                        .add_optional("abstained_rate", full_vote.and_then(|row| row.abstained_rate))
                        .add_optional("cost_rows", full_vote.and_then(|row| row.cost_rows)),
                );
            }
        }
        rows
    }

    /// Accuracy against K and against M, under each attack.
    fn render_figures(&self) -> Result<Vec<Figure>, ReportError> {
        let rows = self.cells.iter().filter_map(|pooled| {
            Some(CellAccuracy {
                cell: &pooled.cell,
                accuracy: pooled.accuracy?,
                interval: pooled.accuracy_interval,
                accuracy_by_m: &pooled.accuracy_by_m,
                equals_maj: pooled.equals_maj,
            })
        });
        let file_prefix = format!("{}.{}.", slugify_name(&self.dataset), slugify_name(&self.team));
        render_curves(
            &Vec::from_iter(rows),
            &self.shared_settings,
            &format!("{}, {}", self.dataset, self.team),
            &file_prefix,
        )
    }
}
