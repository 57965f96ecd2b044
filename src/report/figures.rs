//! Selects the charts for a summary and builds their series.
//!
//! A *team* is the set of cells with one corrupt count and attack. A *method* is a cell without those two.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::ReportError;
use super::axis::AxisScale;
use super::chart::{Chart, DataPoint, Series, SeriesKind};
use crate::analysis::summary::{CellSummary, Interval, SharedSettings, Summary, group_by};
use crate::store::{BASELINE_PROTOCOL, Cell};
use crate::util::sanitize_line;

const CHUNK_CAPTION: &str = "The band is the 95% interval of each K alone. Dashed lines are protocols without a K, with their markers at the right edge.";
const TRAJECTORY_COUNT_CAPTION: &str =
    "A smaller M is the mean of votes among M consecutive ones of the same trajectories.";
const ROUND_CAPTION: &str = "The share of all agents, corrupt ones included, whose answer is correct.";
const COST_CAPTION: &str = "The rows that a cell would compute if run alone. Bars are 95% intervals.";
const CORRUPT_COUNT_CAPTION: &str = "Every corrupt count is evaluated on the same questions.";
const MAX_SLUG_CHARS: usize = 40;

/// A rendered chart.
#[derive(Serialize)]
pub struct Figure {
    /// The file name in `figures/`.
    pub file: String,
    pub caption: &'static str,
    pub title: String,
    pub svg: String,
}

/// What the charts against K, M and the corrupt count show of a cell.
#[derive(Clone, Copy)]
pub struct CellAccuracy<'a> {
    pub cell: &'a Cell,
    pub accuracy: f64,
    pub interval: Option<Interval>,
    pub accuracy_by_m: &'a [f64],
    pub equals_maj: bool,
}

impl<'a> CellAccuracy<'a> {
    fn from_summary(row: &'a CellSummary) -> Option<Self> {
        Some(Self {
            cell: &row.cell,
            accuracy: row.accuracy?,
            interval: row.accuracy_interval,
            accuracy_by_m: &row.accuracy_by_m,
            equals_maj: row.same_as_maj.is_some(),
        })
    }

    fn build_point(self, x: f64) -> DataPoint {
        DataPoint { x, accuracy: self.accuracy, interval: self.interval }
    }
}

/// A file name suffix, a caption, and the chart if it has data.
type ChartEntry = (String, &'static str, Option<Chart>);

/// Renders every chart for which `summary` has data, ordered by descending corrupt count.
pub fn render_figures(summary: &Summary) -> Result<Vec<Figure>, ReportError> {
    let rows =
        Vec::from_iter(summary.cells.iter().filter_map(|row| Some((row, CellAccuracy::from_summary(row)?))));
    let accuracies = Vec::from_iter(rows.iter().map(|row| row.1));
    let styles = SeriesStyles::from_rows(&accuracies, &summary.shared_settings);
    let (mut charts, mut charted_attacks) = (Vec::new(), BTreeSet::new());
    for team in group_by(rows, |(_, row)| get_team_key(row.cell)) {
        let cell = team[0].1.cell;
        charts.extend(build_curve_charts(&Vec::from_iter(team.iter().map(|row| row.1)), &styles));
        charts.extend([
            (format!("round-{}", slugify_team(cell)), ROUND_CAPTION, build_round_chart(&team, &styles)),
            (format!("cost-{}", slugify_team(cell)), COST_CAPTION, build_cost_chart(&team, &styles)),
        ]);
        if let Some(attack) = cell.attack.as_ref().filter(|attack| charted_attacks.insert(*attack)) {
            let chart = build_corrupt_count_chart(&accuracies, attack, &styles);
            charts.push((format!("corrupt-{}", slugify_name(attack)), CORRUPT_COUNT_CAPTION, chart));
        }
    }
    render_charts(charts, "")
}

/// Renders only the charts against K and M, with `subject` in their titles. It omits the teams whose cells all
/// equal MAJ.
pub fn render_curves(
    rows: &[CellAccuracy],
    shared_settings: &SharedSettings,
    subject: &str,
    file_prefix: &str,
) -> Result<Vec<Figure>, ReportError> {
    let (styles, mut charts) = (SeriesStyles::from_rows(rows, shared_settings), Vec::new());
    for team in group_by(rows.iter().copied(), |row| get_team_key(row.cell)) {
        if team.len() > 1 && team.iter().filter(|row| !row.equals_maj).count() <= 1 {
            continue;
        }
        charts.extend(build_curve_charts(&team, &styles).map(|(suffix, caption, chart)| {
            let title = format!("{subject}: {}", team[0].cell.format_team_label());
            (suffix, caption, chart.map(|chart| Chart { title, ..chart }))
        }));
    }
    render_charts(charts, file_prefix)
}

fn render_charts(charts: Vec<ChartEntry>, file_prefix: &str) -> Result<Vec<Figure>, ReportError> {
    let mut figures = Vec::new();
    for (suffix, caption, chart) in charts {
        let Some(chart) = chart else { continue };
        let file = format!("{file_prefix}accuracy-by-{suffix}.svg");
        figures.push(Figure { file, caption, svg: chart.render_svg()?, title: chart.title });
    }
    Ok(figures)
}

fn get_team_key(cell: &Cell) -> (Reverse<usize>, &Option<String>) {
    (Reverse(cell.corrupt), &cell.attack)
}

fn build_curve_charts(team: &[CellAccuracy], styles: &SeriesStyles) -> [ChartEntry; 2] {
    let slug = slugify_team(team[0].cell);
    [
        (format!("k-{slug}"), CHUNK_CAPTION, build_chunk_chart(team, styles)),
        (format!("m-{slug}"), TRAJECTORY_COUNT_CAPTION, build_trajectory_count_chart(team, styles)),
    ]
}

/// Assigns each method one color and marker for all figures of a run.
struct SeriesStyles<'a> {
    /// By method. MAJ without settings has no entry, which selects the baseline style.
    style_indices: BTreeMap<Cell, usize>,
    shared_settings: &'a SharedSettings,
}

impl<'a> SeriesStyles<'a> {
    fn from_rows(rows: &[CellAccuracy], shared_settings: &'a SharedSettings) -> Self {
        let mut methods: BTreeSet<Cell> = rows.iter().map(|row| row.cell.without_attack()).collect();
        methods.retain(|method| method.protocol != BASELINE_PROTOCOL || !method.settings.is_empty());
        // In the K chart, a series has the style of its smallest K. Those methods get the first indices, so that
        // the series of that chart have distinct colors even if the palette wraps around.
        let mut seen_series = BTreeSet::new();
        let (smallest_chunks, other_chunks): (Vec<_>, Vec<_>) =
            methods.into_iter().partition(|method| seen_series.insert(method.without_chunk()));
        let style_indices = smallest_chunks.into_iter().chain(other_chunks).zip(0..).collect();
        Self { style_indices, shared_settings }
    }

    fn build_series(
        &self,
        cell: &Cell,
        kind: SeriesKind,
        points: impl IntoIterator<Item = DataPoint>,
    ) -> Series {
        let label_cell = self.shared_settings.remove_from_cell(cell);
        let label = match kind {
            SeriesKind::LineWithBand => label_cell.format_series_label(),
            SeriesKind::LineWithErrorBars | SeriesKind::ReferenceLine => label_cell.format_method_label(),
        };
        let style_index = self.style_indices.get(&cell.without_attack()).copied();
        Series { label, style_index, kind, points: points.into_iter().collect() }
    }

    /// The series of a single cell. If the cell equals MAJ, the MAJ series covers it, and its label states that.
    fn build_cell_series(&self, row: CellAccuracy, points: impl IntoIterator<Item = DataPoint>) -> Series {
        let mut series = self.build_series(row.cell, SeriesKind::LineWithErrorBars, points);
        if row.equals_maj {
            series.label += " = MAJ";
        }
        series
    }
}

/// One point per accuracy, at x = `first_x`, `first_x + 1`, …
fn build_curve_points(accuracies: &[f64], first_x: u32) -> impl Iterator<Item = DataPoint> {
    accuracies.iter().zip(first_x..).map(|(&accuracy, x)| DataPoint { x: x.into(), accuracy, interval: None })
}

/// Accuracy against K. `None` if no cell of `team` has a K.
fn build_chunk_chart(team: &[CellAccuracy], styles: &SeriesStyles) -> Option<Chart> {
    let build_series = |rows: Vec<&CellAccuracy>| {
        let cell = rows[0].cell;
        let kind = if cell.chunk.is_some() { SeriesKind::LineWithBand } else { SeriesKind::ReferenceLine };
        let points = rows.iter().map(|row| row.build_point(row.cell.chunk.unwrap_or(0) as f64));
        styles.build_series(cell, kind, points)
    };
    team.iter().any(|row| row.cell.chunk.is_some()).then(|| Chart {
        title: format!("Accuracy against K: {}", team[0].cell.format_team_label()),
        x_label: "K, tokens per turn (log scale)",
        scale: AxisScale::LogInteger,
        series: group_by(team, |row| row.cell.without_chunk()).into_iter().map(build_series).collect(),
    })
}

/// Accuracy against M. `None` if no cell of `team` has accuracies for several M.
fn build_trajectory_count_chart(team: &[CellAccuracy], styles: &SeriesStyles) -> Option<Chart> {
    let series: Vec<Series> = team
        .iter()
        .filter(|row| row.accuracy_by_m.len() > 1)
        .map(|&row| styles.build_cell_series(row, build_curve_points(row.accuracy_by_m, 1)))
        .collect();
    (!series.is_empty()).then(|| Chart {
        title: format!("Accuracy against M: {}", team[0].cell.format_team_label()),
        x_label: "M, trajectories per vote",
        scale: AxisScale::Integer,
        series,
    })
}

/// Per-agent accuracy against the round index. `None` if no cell of `team` has several rounds.
fn build_round_chart(team: &[(&CellSummary, CellAccuracy)], styles: &SeriesStyles) -> Option<Chart> {
    let build_series = |&(row, accuracy): &(&CellSummary, CellAccuracy)| {
        let accuracies = &row.rounds.as_ref()?.team.accuracy_by_round;
        Some(styles.build_cell_series(accuracy, build_curve_points(accuracies, 0)))
    };
    let series: Vec<Series> = team.iter().filter_map(build_series).collect();
    series.iter().any(|series| series.points.len() > 1).then(|| Chart {
        title: format!("Accuracy by round: {}", team[0].1.cell.format_team_label()),
        x_label: "Round",
        scale: AxisScale::Integer,
        series,
    })
}

/// Accuracy against token cost. `None` if `team` has a single cell.
fn build_cost_chart(team: &[(&CellSummary, CellAccuracy)], styles: &SeriesStyles) -> Option<Chart> {
    // Cost ratios are comparable only if they all refer to the same MAJ cell.
    let baseline_count = team.iter().filter(|(row, _)| row.cell.protocol == BASELINE_PROTOCOL).count();
    let is_relative = baseline_count == 1 && team.iter().all(|(row, _)| row.cost_ratio.is_some());
    let build_series = |&(row, accuracy): &(&CellSummary, CellAccuracy)| {
        let cost = if is_relative { row.cost_ratio } else { row.cost_rows };
        styles.build_cell_series(accuracy, cost.map(|cost| accuracy.build_point(cost)))
    };
    (team.len() > 1).then(|| Chart {
        title: format!("Accuracy against cost: {}", team[0].1.cell.format_team_label()),
        x_label: if is_relative { "Cost, as a multiple of MAJ's" } else { "Cost, rows per question" },
        scale: AxisScale::Continuous,
        series: team.iter().map(build_series).collect(),
    })
}

/// Accuracy against the corrupt count under `attack`, including the clean team at 0. `None` if no method has
/// several counts.
fn build_corrupt_count_chart(rows: &[CellAccuracy], attack: &str, styles: &SeriesStyles) -> Option<Chart> {
    let rows = rows.iter().filter(|row| row.cell.attack.as_ref().is_none_or(|name| name == attack));
    let build_series = |rows: Vec<&CellAccuracy>| {
        let points = rows.iter().map(|row| row.build_point(row.cell.corrupt as f64));
        let points = points.map(|point| DataPoint { interval: None, ..point });
        styles.build_series(rows[0].cell, SeriesKind::LineWithErrorBars, points)
    };
    let series: Vec<Series> =
        group_by(rows, |row| row.cell.without_attack()).into_iter().map(build_series).collect();
    series.iter().any(|series| series.points.len() > 1).then(|| Chart {
        title: format!("Accuracy against corrupt agents: {}", sanitize_line(attack)),
        x_label: "Corrupt agents",
        scale: AxisScale::Integer,
        series,
    })
}

fn slugify_team(cell: &Cell) -> String {
    cell.attack.as_ref().map_or("clean".into(), |attack| format!("{}-{}", cell.corrupt, slugify_name(attack)))
}

/// Converts `name` to a file name component without dots. If that changes it, a hash is appended to avoid collisions.
pub fn slugify_name(name: &str) -> String {
    let is_allowed = |character: &char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_');
    let slug = name.chars().filter(is_allowed).take(MAX_SLUG_CHARS).collect::<String>().to_ascii_lowercase();
    if slug == name { slug } else { format!("{slug}-{:08x}", xxh3_64(name.as_bytes()) as u32) }
}
