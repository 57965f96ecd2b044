//! The SVG files in `figures/`.

use super::*;
use crate::report::theme::SERIES_COLORS;
use crate::store::Cell;

fn list_figure_files(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory.join("figures")).into_iter().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn basic_run_has_figures_per_team_and_attack() {
    let run = build_basic_run();
    let suffixes =
        ["corrupt-order", "cost-3-order", "cost-clean", "k-3-order", "k-clean", "m-3-order", "m-clean"];
    assert_eq!(
        list_figure_files(&write_run_with_report(&run)),
        suffixes.map(|suffix| format!("accuracy-by-{suffix}.svg"))
    );
}

#[test]
fn single_cell_has_only_chunk_figure() {
    let run = build_run_without_baseline();
    assert_eq!(list_figure_files(&write_run_with_report(&run)), ["accuracy-by-k-3-order.svg"]);
}

#[test]
fn run_without_gold_has_no_figures() {
    let run = build_run_without_gold();
    assert!(list_figure_files(&write_run_with_report(&run)).is_empty());
}

#[test]
fn chunk_chart_series_have_distinct_colors_when_palette_wraps() {
    let mut run = SyntheticRun::new(2, 1);
    let rrmaj_cells = (1..=SERIES_COLORS.len()).map(|chunk| build_cell("rrmaj", Some(chunk), 3));
    for cell in rrmaj_cells.chain([build_cell("veto", None, 3)]) {
        run.add_cell(&cell, |_| vec![GOLD]);
    }
    let svg = read_file(&write_run_with_report(&run), "figures/accuracy-by-k-3-order.svg");
    assert_eq!(
        SERIES_COLORS.iter().filter(|color| svg.contains(&format!("#{:06X}", color.light))).count(),
        2
    );
}

#[test]
fn attack_names_produce_distinct_file_names_and_escaped_svg() {
    let mut run = SyntheticRun::new(1, 1);
    for attack in ["../a<b>\x01", "../a<b>", "AB", "ab"] {
        let cell = Cell { attack: Some(attack.into()), ..build_cell("rrmaj", Some(30), 3) };
        run.add_cell_with_correct_count(&cell, 1);
    }
    let directory = write_run_with_report(&run);
    let names = list_figure_files(&directory);
    assert_eq!(names.len(), 4);
    for name in names {
        assert!(name.starts_with("accuracy-by-k-3-ab"), "{name}");
        let svg = read_file(&directory.join("figures"), &name);
        assert!(!svg.contains("<b>"), "{name}");
        assert!(!svg.contains('\x01'), "{name}");
    }
}

#[test]
fn cost_chart_labels_omit_shared_settings() {
    let run = build_multi_round_run();
    let svg = read_file(&write_run_with_report(&run), "figures/accuracy-by-cost-1-order.svg");
    for label in ["\nMAJ\n", "\nSAC\n", "RRMaj K=30 vote=confidence\n"] {
        assert!(svg.contains(label), "{label:?}");
    }
}

#[test]
fn multi_round_protocol_is_charted_by_round_not_by_trajectory_count() {
    let run = build_multi_round_run();
    let directory = write_run_with_report(&run);
    assert!(read_file(&directory, "figures/accuracy-by-round-1-order.svg").contains("SAC"));
    assert!(!read_file(&directory, "figures/accuracy-by-m-1-order.svg").contains("SAC"));
}
