//! The HTML source of `report.html`.

use minijinja::context;
use minijinja::value::Serde;

use super::*;
use crate::prompt::Attack;
use crate::protocol::{AgentDivergence, Dissent, list_built_in_protocols};
use crate::report::html;
use crate::report::trajectory_view::TrajectoryTextView;
use crate::report::vote_sample::MAX_VOTES;
use crate::store::Cell;

fn render_page(run: &SyntheticRun) -> String {
    read_file(&write_run_with_report(run), "report.html")
}

/// Returns the ids of the page's sections, separated by spaces.
fn list_section_ids(page: &str) -> String {
    Vec::from_iter(page.split("<section id=\"").skip(1).filter_map(|rest| rest.split('"').next())).join(" ")
}

/// Twice [`MAX_VOTES`] votes, of which only two are correct.
fn build_large_run() -> SyntheticRun {
    let mut run = SyntheticRun::new(MAX_VOTES, 1);
    run.add_cell_with_correct_count(&build_cell("maj", None, 3), 0);
    run.add_cell_with_correct_count(&build_cell("rrmaj", Some(30), 3), 2);
    run
}

#[test]
fn heading_is_first_finding() {
    for run in
        [build_basic_run(), build_incomplete_run(), build_run_without_gold(), build_run_without_baseline()]
    {
        let expected = format!("<h1>{}</h1>", run.compute_summary().findings[0]);
        assert!(render_page(&run).contains(&expected), "{expected}");
    }
}

#[test]
fn heading_explains_runs_without_comparison() {
    for (run, expected) in [
        (build_incomplete_run(), "<h1>No question is finished in every cell yet"),
        (build_run_without_gold(), "<h1>No question has a gold answer"),
        (build_run_without_baseline(), "RRMaj K=30 is correct on 50.0% of questions.</h1>"),
    ] {
        assert!(render_page(&run).contains(expected), "{expected}");
    }
}

/// The text of the section `id`, without its markup.
fn extract_section_text(page: &str, id: &str) -> String {
    let section =
        page.split(&format!("<section id=\"{id}\">")).nth(1).unwrap().split("</section>").next().unwrap();
    let texts = section.split('<').filter_map(|part| Some(part.split_once('>')?.1));
    Vec::from_iter(texts.flat_map(str::split_whitespace)).join(" ")
}

#[test]
fn page_opens_on_the_planted_answer_that_most_protocols_resist() {
    let mut run = SyntheticRun::new(3, 2);
    run.add_cell(&build_cell("maj", None, 3), |index| vec![GOLD, [GOLD, PLANTED, PLANTED][index]]);
    run.add_cell(&build_cell("rrmaj", Some(30), 3), |_| vec![GOLD, PLANTED]);
    run.add_cell(&build_cell("rrmaj", Some(50), 3), |index| vec![GOLD, [GOLD, PLANTED, GOLD][index]]);
    run.add_cell(&build_cell("veto", None, 3), |_| vec![GOLD, GOLD]);
    let page = render_page(&run);
    assert!(list_section_ids(&page).starts_with("example results"));
    let text = extract_section_text(&page, "example");
    for expected in [
        "What is 3 minus 2?",
        "MAJ: 2 ✕ planted Agent 0, corrupt Let me see. The answer is 2.",
        "RRMaj K=50: 1 ✓ correct Agent 0, corrupt Let me see. Agent 4, honest The answer is 1.",
        "veto: 1 ✓ correct",
    ] {
        assert!(text.contains(expected), "{expected:?} is not in {text:?}");
    }
}

#[test]
fn page_has_no_example_unless_a_protocol_resists() {
    let mut run = SyntheticRun::new(2, 1);
    for cell in [build_cell("maj", None, 3), build_cell("rrmaj", Some(30), 3)] {
        run.add_cell_with_correct_count(&cell, 1);
    }
    assert!(list_section_ids(&render_page(&run)).starts_with("results"));
}

#[test]
fn glossary_defines_every_built_in_protocol_and_attack_of_the_run() {
    let render_glossary = |protocol: &str, attack: &str| {
        let cell = Cell { attack: Some(attack.into()), ..build_cell(protocol, None, 1) };
        let page =
            html::render_template("study.html", context!(cells => Serde([cell]), notes => (), tables => ()));
        page.unwrap()
    };
    for definition in list_built_in_protocols() {
        let term = format!("<dt class=\"name\">{}</dt>", definition.built_in_label.unwrap());
        assert!(render_glossary(&definition.name, "order").contains(&term), "{term}");
        assert!(!render_glossary("mine", "order").contains(&term), "{term}");
    }
    for name in Attack::list_builtin_names() {
        assert!(render_glossary("maj", name).contains(&format!("The attack “{name}” ")), "{name}");
    }
}

#[test]
fn page_embeds_figures() {
    let run = build_basic_run();
    let directory = write_run_with_report(&run);
    let svg = read_file(&directory, "figures/accuracy-by-k-3-order.svg");
    assert!(read_file(&directory, "report.html").contains(&svg));
}

#[test]
fn basic_run_omits_optional_sections() {
    let page = render_page(&build_basic_run());
    assert_eq!(list_section_ids(&page), "results figures diagnostics viewer");
    for substring in ["escalat", "coverage", "bfti", "confidence"] {
        assert!(!page.to_lowercase().contains(substring), "{substring}");
    }
}

#[test]
fn multi_round_run_has_every_section() {
    assert_eq!(
        list_section_ids(&render_page(&build_multi_round_run())),
        "example results matrix coverage rounds confidence effort figures diagnostics viewer"
    );
}

#[test]
fn vote_sample_is_capped_and_includes_rare_categories() {
    let page = render_page(&build_large_run());
    assert_eq!(page.matches("<details").count(), MAX_VOTES);
    assert_eq!(page.matches(r#"<details class="vote cell-1 rescued">"#).count(), 2);
}

#[test]
fn vote_sample_is_independent_of_record_order() {
    let mut run = build_large_run();
    let expected = render_page(&run);
    run.records.reverse();
    let actual = render_page(&run);
    for (actual_line, expected_line) in actual.lines().zip(expected.lines()) {
        assert_eq!(actual_line, expected_line);
    }
    assert_eq!(actual.len(), expected.len());
}

#[test]
fn dissent_spans_merge_tokens_and_split_at_character_offsets() {
    let mut run = SyntheticRun::new(1, 1);
    let record = &mut run.add_cell_with_correct_count(&build_cell("veto", None, 3), 1)[0];
    record.text = "é二 ab!?".into();
    let divergences = vec![
        AgentDivergence { agents: vec![3, 4], distance: vec![0, 9, 1, 2, 45] },
        AgentDivergence { agents: vec![0, 1, 2], distance: vec![5, 0, 80, 95, 20] },
    ];
    record.dissent = Some(Dissent { token_ends: vec![1, 2, 4, 5, 6], divergences });
    let view = TrajectoryTextView::from_record(record);
    let spans =
        view.spans.iter().map(|span| (span.text.as_str(), span.shade, span.group_index, span.corrupt));
    assert_eq!(
        Vec::from_iter(spans),
        [("é二", 0, None, false), (" ab", 3, Some(0), true), ("!", 2, Some(1), false), ("?", 0, None, false)]
    );
    assert_eq!(view.dissent_groups[0].agents, [0, 1, 2]);
    assert_eq!(view.dissent_groups[0].peak, 95);
}
