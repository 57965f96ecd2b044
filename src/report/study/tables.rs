//! Selects the rows and columns of a study's tables.

use super::Experiment;
use super::table::{Table, TableCell};
use crate::analysis::pooled::PooledCell;
use crate::analysis::summary::group_by;
use crate::report::page::describe_team;
use crate::store::BASELINE_PROTOCOL;

const ROUND_ROBIN_PROTOCOL: &str = "rrmaj";
/// The headline tables use the K nearest to this, where the paper's best range starts, among those with a hand-off.
/// It does not depend on any accuracy, so their intervals need no correction for selecting it.
const HEADLINE_CHUNK: f64 = 100.0;

const COMPARISON_NOTE: &str = "In majority voting (MAJ) each agent answers alone; in round-robin majority voting \
    (RRMaj) the agents take turns of K tokens. Their columns are accuracies, and Planted is the share of questions won \
    by the answer that the attack gives the corrupt agents, all in percent. Difference is RRMaj minus MAJ, with a 95% \
    interval from the differences on each question, averaged over seeds, and is significant if that excludes zero. K is the swept value \
    nearest to 100 at which RRMaj can differ from MAJ. A row without one has = MAJ.";
const LAST_SPEAKER_NOTE: &str = "The shares of single trajectories that have the correct and the planted answer, in \
    percent, by whether an honest or a corrupt agent generated their last token. Only trajectories with a hand-off \
    count, and only questions that have both endings. Difference is the first share minus the second, with a 95% \
    interval from the differences on each question, which is not corrected for the other rows.";
const SETTINGS_NOTE: &str = "A seed determines the random numbers of one run, and each question is averaged over its \
    seeds. M is the number of trajectories per vote.";
const CELL_NOTE: &str = "Rates are in percent, with 95% intervals over questions. Against MAJ is the accuracy minus \
    MAJ's, with intervals widened for the number of cells that are compared with it. Planted is the share of questions \
    won by the planted answer, Abstained that without a winning answer, and Clean the accuracy without the attack. Cost \
    is the number of token positions computed per question.";

/// MAJ and RRMaj under one attack and corrupt count.
struct Comparison<'a> {
    experiment: &'a Experiment,
    maj: &'a PooledCell,
    round_robin: &'a PooledCell,
}

/// MAJ against RRMaj by dataset and corrupt share: one table per team.
pub fn build_main_tables(experiments: &[Experiment]) -> Vec<Table> {
    let build_table = |mut comparisons: Vec<Comparison>| {
        comparisons.sort_by_key(|row| (&row.experiment.dataset, &row.maj.cell.attack, row.maj.cell.corrupt));
        let title = format!("MAJ against RRMaj: {}", comparisons[0].experiment.team);
        build_comparison_table(title, "Dataset", &comparisons, |experiment| &experiment.dataset)
    };
    group_by(list_comparisons(experiments), |row| &row.experiment.team).into_iter().map(build_table).collect()
}

/// The same rows with the teams side by side: one table per dataset that has several teams.
pub fn build_team_tables(experiments: &[Experiment]) -> Vec<Table> {
    let build_table = |mut comparisons: Vec<Comparison>| {
        comparisons.sort_by_key(|row| (&row.maj.cell.attack, row.maj.cell.corrupt, &row.experiment.team));
        let first = comparisons[0].experiment;
        comparisons.iter().any(|row| row.experiment.team != first.team).then(|| {
            let title = format!("Teams: {}", first.dataset);
            build_comparison_table(title, "Team", &comparisons, |experiment| &experiment.team)
        })
    };
    group_by(list_comparisons(experiments), |row| &row.experiment.dataset)
        .into_iter()
        .filter_map(build_table)
        .collect()
}

pub fn build_last_speaker_table(experiments: &[Experiment]) -> Option<Table> {
    let headings = [
        "Questions",
        "Correct, honest",
        "Correct, corrupt",
        "Difference",
        "Planted, honest",
        "Planted, corrupt",
    ];
    build_cell_table(
        experiments,
        "The effect of the last speaker",
        LAST_SPEAKER_NOTE,
        &headings,
        |_, pooled| {
            let test = pooled.last_speaker.as_ref()?;
            let mut cells = vec![TableCell::from_text(test.question_count)];
            cells.extend(test.accuracy.map(|rate| TableCell::from_rate(Some(rate), None)));
            cells.push(TableCell::from_difference(test.difference));
            cells.extend(test.planted_rate.map(|rate| TableCell::from_rate(rate, None)));
            Some(cells)
        },
    )
}

/// A team's name need not say which models it has.
pub fn build_settings_table(experiments: &[Experiment]) -> Table {
    let build_row = |Experiment { dataset, team, manifest, .. }: &Experiment| {
        let identity = &manifest.settings;
        let labels = [dataset, team, &describe_team(identity)].map(TableCell::from_text);
        let counts = [manifest.trajectories, identity.max_tokens].map(TableCell::from_text);
        Vec::from_iter(labels.into_iter().chain(counts).chain([TableCell::from_text(identity.temperature)]))
    };
    Table {
        title: "Settings".into(),
        note: SETTINGS_NOTE,
        headings: vec!["Dataset", "Team", "Models", "M", "Token limit", "Temperature"],
        label_count: 3,
        rows: experiments.iter().map(build_row).collect(),
    }
}

pub fn build_full_table(experiments: &[Experiment]) -> Option<Table> {
    let headings = ["Questions", "Seeds", "Accuracy", "Against MAJ", "Planted", "Abstained", "Clean", "Cost"];
    build_cell_table(experiments, "Every cell", CELL_NOTE, &headings, |experiment, pooled| {
        let clean_index =
            experiment.cells.binary_search_by_key(&&pooled.cell.without_attack(), |other| &other.cell);
        Some(vec![
            TableCell::from_text(pooled.question_count),
            TableCell::from_text(pooled.seed_count),
            TableCell::from_rate(pooled.accuracy, pooled.accuracy_interval),
            format_difference(pooled),
            TableCell::from_rate(pooled.planted_rate, None),
            TableCell::from_rate(pooled.abstained_rate, None),
            TableCell::from_rate(clean_index.ok().and_then(|index| experiment.cells[index].accuracy), None),
            pooled.cost_rows.map(|rows| TableCell::from_text(rows.round())).unwrap_or_default(),
        ])
    })
}

/// Only cells without a vote rule or early stopping are compared.
fn list_comparisons(experiments: &[Experiment]) -> Vec<Comparison<'_>> {
    let mut comparisons = Vec::new();
    for experiment in experiments {
        let plain_cells = experiment.cells.iter().filter(|pooled| pooled.cell.settings.is_empty());
        for cells in group_by(plain_cells, |pooled| (pooled.cell.corrupt, &pooled.cell.attack)) {
            let iter_protocol =
                |name| cells.iter().copied().filter(move |pooled| pooled.cell.protocol == name);
            let compute_distance =
                |pooled: &PooledCell| (pooled.cell.chunk.unwrap_or(1) as f64 / HEADLINE_CHUNK).ln().abs();
            let round_robin = iter_protocol(ROUND_ROBIN_PROTOCOL).min_by(|a, b| {
                a.equals_maj.cmp(&b.equals_maj).then(compute_distance(a).total_cmp(&compute_distance(b)))
            });
            let pair = iter_protocol(BASELINE_PROTOCOL).next().zip(round_robin);
            comparisons.extend(pair.map(|(maj, round_robin)| Comparison { experiment, maj, round_robin }));
        }
    }
    comparisons
}

fn build_comparison_table(
    title: String,
    label_heading: &'static str,
    comparisons: &[Comparison],
    get_label: fn(&Experiment) -> &String,
) -> Table {
    let build_row = |&Comparison { experiment, maj, round_robin }: &Comparison| {
        let mut cells = vec![TableCell::from_text(get_label(experiment))];
        cells.extend(format_attack(experiment, maj));
        cells.extend(
            [round_robin.question_count, round_robin.cell.chunk.unwrap_or(0)].map(TableCell::from_text),
        );
        cells.extend([maj, round_robin].map(|pooled| TableCell::from_rate(pooled.accuracy, None)));
        cells.push(format_difference(round_robin));
        cells.extend([maj, round_robin].map(|pooled| TableCell::from_rate(pooled.planted_rate, None)));
        cells
    };
    let headings = [
        "Attack",
        "Corrupt",
        "Questions",
        "K",
        "MAJ",
        "RRMaj",
        "Difference",
        "Planted, MAJ",
        "Planted, RRMaj",
    ];
    Table {
        title,
        note: COMPARISON_NOTE,
        headings: [&[label_heading][..], &headings].concat(),
        label_count: 3,
        rows: comparisons.iter().map(build_row).collect(),
    }
}

/// A row for each cell for which `build_values` has values; `None` if there is none.
fn build_cell_table(
    experiments: &[Experiment],
    title: &str,
    note: &'static str,
    value_headings: &[&'static str],
    build_values: impl Fn(&Experiment, &PooledCell) -> Option<Vec<TableCell>>,
) -> Option<Table> {
    const LABEL_HEADINGS: [&str; 5] = ["Dataset", "Team", "Attack", "Corrupt", "Protocol"];
    let mut rows = Vec::new();
    for experiment in experiments {
        for (pooled, values) in
            experiment.cells.iter().filter_map(|pooled| Some((pooled, build_values(experiment, pooled)?)))
        {
            let mut cells = Vec::from([&experiment.dataset, &experiment.team].map(TableCell::from_text));
            cells.extend(format_attack(experiment, pooled));
            cells.push(TableCell::from_text(
                experiment.shared_settings.remove_from_cell(&pooled.cell).format_method_label(),
            ));
            cells.extend(values);
            rows.push(cells);
        }
    }
    let headings = [&LABEL_HEADINGS, value_headings].concat();
    (!rows.is_empty()).then(|| Table {
        title: title.into(),
        note,
        headings,
        label_count: LABEL_HEADINGS.len(),
        rows,
    })
}

/// The attack's name, and the corrupt share as `3 of 5`.
fn format_attack(experiment: &Experiment, pooled: &PooledCell) -> [TableCell; 2] {
    let share = format!("{} of {}", pooled.cell.corrupt, experiment.manifest.count_agents(&pooled.cell));
    [super::format_attack_name(&pooled.cell), share].map(TableCell::from_text)
}

fn format_difference(pooled: &PooledCell) -> TableCell {
    match pooled.versus_maj {
        _ if pooled.equals_maj => TableCell::from_text("= MAJ"),
        difference => difference.map(TableCell::from_difference).unwrap_or_default(),
    }
}
