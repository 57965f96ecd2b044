//! Renders one accuracy chart as SVG. Lengths are in pixels.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::element::ComposedElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::ReportError;
use super::axis::{Axis, AxisScale};
use super::theme::{BACKGROUND_COLOR, GRID_COLOR, SERIES_COLORS, TEXT_COLOR};
use crate::analysis::stats::Interval;

/// A circle, a square, a triangle, a diamond, an inverted triangle and a cross. Each is used filled and then hollow, so
/// that twelve series differ without color.
const MARKER_VERTICES: [&[(i32, i32)]; 6] = [
    &[(-2, -5), (2, -5), (5, -2), (5, 2), (2, 5), (-2, 5), (-5, 2), (-5, -2)],
    &[(-4, -4), (4, -4), (4, 4), (-4, 4)],
    &[(0, -7), (6, 4), (-6, 4)],
    &[(0, -7), (6, 0), (0, 7), (-6, 0)],
    &[(0, 7), (6, -4), (-6, -4)],
    &[
        (-2, -7),
        (2, -7),
        (2, -2),
        (7, -2),
        (7, 2),
        (2, 2),
        (2, 7),
        (-2, 7),
        (-2, 2),
        (-7, 2),
        (-7, -2),
        (-2, -2),
    ],
];
const MAX_MARKERS_PER_SERIES: usize = 12;

const CHART_WIDTH: u32 = 560;
const PLOT_HEIGHT: u32 = 360;
const LEGEND_LEFT_MARGIN: u32 = 60;
const LEGEND_WIDTH: u32 = CHART_WIDTH - LEGEND_LEFT_MARGIN - 10;
const LEGEND_ROW_HEIGHT: u32 = 20;
/// The width of a legend entry without its label: the line sample and the padding.
const LEGEND_KEY_WIDTH: u32 = 44;
const MAX_LEGEND_COLUMNS: u32 = 4;
/// Used to estimate label widths, because plotters has no font metrics without a font library.
const MEAN_CHAR_WIDTH: u32 = 7;
const MAX_LABEL_CHARS: usize = 64;
const MAX_LARGE_TITLE_CHARS: usize = 54;

#[derive(Clone, Copy)]
pub struct DataPoint {
    pub x: f64,
    /// In `0.0..=1.0`.
    pub accuracy: f64,
    /// The confidence interval of `accuracy`.
    pub interval: Option<Interval>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SeriesKind {
    /// A line, with the confidence intervals as a shaded band.
    LineWithBand,
    /// A line, with the confidence intervals as error bars.
    LineWithErrorBars,
    /// A dashed horizontal line at the accuracy of the only point, whose `x` is ignored.
    ReferenceLine,
}

pub struct Series {
    pub label: String,
    /// Selects the color and the marker. `None` is the style of the MAJ baseline.
    pub style_index: Option<usize>,
    pub kind: SeriesKind,
    pub points: Vec<DataPoint>,
}

pub struct Chart {
    pub title: String,
    pub x_label: &'static str,
    pub scale: AxisScale,
    /// In legend order. Earlier series are drawn on top.
    pub series: Vec<Series>,
}

type SvgArea<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Marker<'a, Coord> = ComposedElement<Coord, SVGBackend<'a>, Polygon<(i32, i32)>, PathElement<(i32, i32)>>;

impl Chart {
    pub fn render_svg(&self) -> Result<String, ReportError> {
        let max_label_chars =
            self.series.iter().map(|series| series.label.chars().count()).max().unwrap_or(0);
        let entry_width = max_label_chars as u32 * MEAN_CHAR_WIDTH + LEGEND_KEY_WIDTH;
        let column_count = (LEGEND_WIDTH / entry_width).clamp(1, MAX_LEGEND_COLUMNS);
        let legend_height = (self.series.len() as u32).div_ceil(column_count) * LEGEND_ROW_HEIGHT + 10;
        let mut svg = String::new();
        {
            let size = (CHART_WIDTH, PLOT_HEIGHT + legend_height);
            let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            root.fill(&BACKGROUND_COLOR.to_rgb())?;
            let (plot_area, legend_area) = root.split_vertically(PLOT_HEIGHT);
            self.draw_plot(&plot_area)?;
            self.draw_legend(&legend_area, column_count)?;
            root.present()?;
        }
        Ok(svg)
    }

    fn build_x_axis(&self) -> Axis {
        let series = self.series.iter().filter(|series| series.kind != SeriesKind::ReferenceLine);
        Axis::new(self.scale, series.flat_map(|series| &series.points).map(|point| point.x).collect())
    }

    /// The next multiple of 0.1 above all accuracies and intervals, capped at 1.
    fn compute_y_limit(&self) -> f64 {
        let points = self.series.iter().flat_map(|series| &series.points);
        let upper_bounds =
            points.map(|point| point.interval.map_or(point.accuracy, |interval| interval.high));
        ((upper_bounds.fold(0.0, f64::max) * 10.0).floor() / 10.0 + 0.1).min(1.0)
    }

    fn draw_plot(&self, area: &SvgArea) -> Result<(), ReportError> {
        let x_axis = self.build_x_axis();
        let Range { start: x_min, end: x_max } = x_axis.range();
        let title = truncate_label(&self.title);
        let title_size = if title.chars().count() > MAX_LARGE_TITLE_CHARS { 15 } else { 18 };
        let mut plot = ChartBuilder::on(area)
            .caption(&title, build_text_style(title_size))
            .margin(12)
            .margin_right(22)
            .x_label_area_size(44)
            .y_label_area_size(56)
            .build_cartesian_2d(x_axis, 0.0..self.compute_y_limit())?;
        plot.configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID_COLOR.to_rgb())
            .axis_style(TEXT_COLOR.to_rgb())
            .label_style(build_text_style(15))
            .axis_desc_style(build_text_style(16))
            .x_desc(self.x_label)
            .y_desc("Accuracy (%)")
            .y_labels(7)
            .x_label_formatter(&|x| format!("{}", (x * 1e6).round() / 1e6))
            .y_label_formatter(&|y| format!("{:.0}", 100.0 * y))
            .draw()?;

        // Reverse order puts the baseline, which is the first series, on top of any series that equals it.
        for series in self.series.iter().rev() {
            let color = series.get_color();
            let coordinates = series.points.iter().map(|point| (point.x, point.accuracy));
            if series.kind == SeriesKind::ReferenceLine {
                let endpoints =
                    Vec::from_iter(coordinates.clone().flat_map(|(_, y)| [(x_min, y), (x_max, y)]));
                plot.draw_series(DashedLineSeries::new(endpoints, 8, 5, color.stroke_width(2)))?;
                plot.draw_series(coordinates.map(|(_, y)| series.build_marker((x_max, y))))?;
                continue;
            }
            let intervals = series.points.iter().filter_map(|point| Some((point.x, point.interval?)));
            if series.kind == SeriesKind::LineWithBand && series.points.len() > 1 {
                let upper_edge = intervals.clone().map(|(x, interval)| (x, interval.high));
                let lower_edge = intervals.rev().map(|(x, interval)| (x, interval.low));
                plot.draw_series([Polygon::new(
                    Vec::from_iter(upper_edge.chain(lower_edge)),
                    color.mix(0.18),
                )])?;
            } else {
                let error_bars = intervals
                    .map(|(x, Interval { low, high })| PathElement::new([(x, low), (x, high)], color));
                plot.draw_series(error_bars)?;
            }
            plot.draw_series(LineSeries::new(coordinates.clone(), color.stroke_width(2)))?;
            // Stepping backwards guarantees a marker on the last point.
            let marker_stride = series.points.len().div_ceil(MAX_MARKERS_PER_SERIES).max(1);
            plot.draw_series(
                coordinates.rev().step_by(marker_stride).map(|center| series.build_marker(center)),
            )?;
        }
        Ok(())
    }

    fn draw_legend(&self, area: &SvgArea, column_count: u32) -> Result<(), ReportError> {
        let column_width = LEGEND_WIDTH / column_count;
        let text_style = build_text_style(15).pos(Pos::new(HPos::Left, VPos::Center));
        for (series, index) in self.series.iter().zip(0..) {
            let x = (LEGEND_LEFT_MARGIN + index % column_count * column_width) as i32;
            let y = (8 + index / column_count * LEGEND_ROW_HEIGHT) as i32;
            let line_style = series.get_color().stroke_width(2);
            let segments: &[_] =
                if series.kind == SeriesKind::ReferenceLine { &[(0, 6), (20, 26)] } else { &[(0, 26)] };
            for (start, end) in segments {
                area.draw(&PathElement::new([(x + start, y), (x + end, y)], line_style))?;
            }
            area.draw(&series.build_marker((x + 13, y)))?;
            area.draw_text(&truncate_label(&series.label), &text_style, (x + 32, y))?;
        }
        Ok(())
    }
}

impl Series {
    fn get_color(&self) -> RGBColor {
        self.style_index.map_or(TEXT_COLOR, |index| SERIES_COLORS[index % SERIES_COLORS.len()]).to_rgb()
    }

    fn build_marker<'a, Coord>(&self, center: Coord) -> Marker<'a, Coord> {
        let marker_index = self.style_index.map_or(0, |index| index + 1);
        let vertices = MARKER_VERTICES[marker_index % MARKER_VERTICES.len()];
        let (color, background) = (self.get_color(), BACKGROUND_COLOR.to_rgb());
        let is_hollow = marker_index / MARKER_VERTICES.len() % 2 == 1;
        let (fill, stroke) =
            if is_hollow { (background, color.stroke_width(2)) } else { (color, background.into()) };
        let outline = PathElement::new([vertices, &vertices[..2]].concat(), stroke);
        EmptyElement::at(center) + Polygon::new(vertices, fill) + outline
    }
}

fn build_text_style(font_size: u32) -> TextStyle<'static> {
    ("sans-serif", font_size).into_font().color(&TEXT_COLOR.to_rgb())
}

/// Replaces everything after [`MAX_LABEL_CHARS`] characters with an ellipsis.
fn truncate_label(label: &str) -> String {
    match label.char_indices().nth(MAX_LABEL_CHARS) {
        Some((byte_offset, _)) => format!("{}…", &label[..byte_offset]),
        None => label.into(),
    }
}
