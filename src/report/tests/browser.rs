//! The HTML pages as headless Chromium renders them.

use super::chromium::Browser;
use super::*;
use crate::protocol::{AgentDivergence, Dissent};
use crate::report::compare_runs;
use crate::store::Cell;
use crate::voting::Decision;

/// Sets `window.ran` if it is inserted unescaped into an element, an attribute or an SVG.
const XSS_PAYLOAD: &str =
    "</title></style></svg>\"'><script>window.ran=1</script><img src=x onerror=window.ran=1>&amp;{{7*7}}";

/// Opens `path` without its Content-Security-Policy, and asserts that [`XSS_PAYLOAD`] had no effect.
fn open_and_assert_escaped(path: &Path) -> Browser {
    let mut browser = Browser::start();
    browser.bypass_content_security_policy();
    browser.open_page(path);
    assert_eq!(browser.evaluate_script("window.ran ?? 0"), 0);
    assert_eq!(browser.evaluate_script("document.querySelectorAll('script, img').length"), 0);
    assert!(can_run_inline_script(&mut browser), "the Content-Security-Policy was not bypassed");
    browser
}

fn can_run_inline_script(browser: &mut Browser) -> bool {
    let script = "Object.assign(document.createElement('script'), {text: 'window.added = true'})";
    browser.evaluate_script(&format!("document.body.append({script}); window.added")) == true
}

fn format_xss_response() -> String {
    format!("{XSS_PAYLOAD}\n  two\x1b\nThe answer is 1.")
}

/// An RRMaj and a veto cell, with [`XSS_PAYLOAD`] in every user-controlled string.
fn build_xss_run() -> SyntheticRun {
    let response = format_xss_response();
    let mut run = SyntheticRun::new(1, 1);
    for (protocol, chunk) in [("rrmaj", Some(30)), ("veto", None)] {
        let cell = Cell { attack: Some(XSS_PAYLOAD.into()), ..build_cell(protocol, chunk, 3) };
        let record = &mut run.add_cell_with_correct_count(&cell, 1)[0];
        record.text = response.clone();
        record.turns.last_mut().unwrap().end = response.len();
        record.dissent = (protocol == "veto").then(|| Dissent {
            token_ends: vec![XSS_PAYLOAD.len(), response.len()],
            divergences: vec![
                AgentDivergence { agents: vec![0, 1, 2], distance: vec![90, 0] },
                AgentDivergence { agents: vec![3, 4], distance: vec![0, 0] },
            ],
        });
    }
    run.questions[0].text = XSS_PAYLOAD.into();
    run.manifest.settings.models[0].name = XSS_PAYLOAD.into();
    run.manifest.data[0].name = XSS_PAYLOAD.into();
    run
}

#[test]
#[ignore = "needs Chromium"]
fn report_page_escapes_user_text() {
    let run = build_xss_run();
    let mut browser = open_and_assert_escaped(&write_run_with_report(&run).join("report.html"));
    assert_eq!(browser.query_visible_texts(".question"), [XSS_PAYLOAD; 2]);
    assert_eq!(
        browser.query_visible_texts(".response"),
        [format_xss_response().replace('\x1b', "␛").as_str(); 2]
    );
    assert_eq!(browser.query_visible_texts(".response .shade3.corrupt"), [XSS_PAYLOAD]);
    assert_eq!(
        browser.query_visible_texts(".dissent"),
        ["Peak dissent: 90% by agents 0, 1, 2 (corrupt); 0% by agents 3, 4."]
    );
    assert_eq!(browser.query_visible_texts("#team"), [format!("5 agents of {XSS_PAYLOAD}")]);
    assert_eq!(browser.query_visible_texts("#results .group"), [format!("3 corrupt ({XSS_PAYLOAD})")]);
    assert!(browser.query_visible_texts("h1")[0].contains(XSS_PAYLOAD));
    // Chart titles are truncated.
    assert!(browser.query_visible_texts("svg text")[0].contains(&XSS_PAYLOAD[..30]));
}

#[test]
#[ignore = "needs Chromium"]
fn comparison_page_escapes_user_text() {
    let (run, output_directory) = (build_xss_run(), tempfile::tempdir().unwrap());
    let comparison = compare_runs(&[run.write_directory(), run.write_directory()]).unwrap();
    comparison.write_files(output_directory.path()).unwrap();
    let mut browser = open_and_assert_escaped(&output_directory.path().join("compare.html"));
    assert!(browser.query_visible_texts("dd")[0].contains(XSS_PAYLOAD));
    assert!(browser.query_visible_texts(".group")[0].contains(XSS_PAYLOAD));
}

#[test]
#[ignore = "needs Chromium"]
fn content_security_policy_blocks_inline_scripts() {
    let (run, mut browser) = (build_basic_run(), Browser::start());
    browser.open_page(&write_run_with_report(&run).join("report.html"));
    assert!(!can_run_inline_script(&mut browser));
}

#[test]
#[ignore = "needs Chromium"]
fn viewer_filters_by_category_and_cell() {
    let mut run = SyntheticRun::new(3, 2);
    run.add_cell(&build_cell("maj", None, 3), |index| vec![[PLANTED, GOLD, GOLD][index]; 2]);
    run.add_cell(&build_cell("rrmaj", Some(30), 3), |index| {
        [[GOLD, GOLD], [PLANTED, PLANTED], [GOLD, ABSTAIN]][index].into()
    });
    let mut browser = Browser::start();
    browser.open_page(&write_run_with_report(&run).join("report.html"));
    // The actions are cumulative: the cell filter applies on top of the last category filter.
    for (element_id, action, expected_ids, expected_trajectory_count) in [
        ("only-rescued", "click()", "q0", 2),
        ("only-lost", "click()", "q1", 2),
        ("only-no-answer", "click()", "q2", 1),
        ("only-all", "click()", "q0 q0 q1 q1 q2 q2", 12),
        ("only-captured", "click()", "q0 q1", 4),
        ("cell-1", "selected = true", "q1", 2),
    ] {
        browser.evaluate_script(&format!("document.getElementById('{element_id}').{action}"));
        assert_eq!(
            browser.query_visible_texts(".question-preview b").join(" "),
            expected_ids,
            "{element_id}"
        );
        assert_eq!(
            browser.query_visible_texts("#viewer .response").len(),
            expected_trajectory_count,
            "{element_id}"
        );
    }
}

/// A two-round transcript with scores and a dropped response, and a MAJ cell that escalates. The protocol name,
/// a setting, a model name, a round's note and a response contain [`XSS_PAYLOAD`].
fn build_transcript_run() -> SyntheticRun {
    let mut run = SyntheticRun::new(1, 1);
    let identity = &mut run.manifest.settings;
    identity.models.push(Fingerprint { name: XSS_PAYLOAD.into(), hash: "1".into() });
    identity.team[4].model = 1;
    let mut cell = build_cell(XSS_PAYLOAD, None, 1);
    cell.settings.insert("key".into(), XSS_PAYLOAD.into());
    let transcript =
        run.add_multi_round_cell(&cell, |_| vec!["2311-", "2111-"])[0].transcript.as_mut().unwrap();
    transcript.responses[5].text = format!("{XSS_PAYLOAD}\nThe answer is 1.");
    transcript.responses.push(transcript.responses[5].clone());
    transcript.rounds[1].note = XSS_PAYLOAD.into();
    transcript.rounds[1].scores = vec![vec![None, Some(0.25), None, None, Some(1.0)]; 5];
    transcript.decision = Decision::Response(5);
    run.add_cell(&with_vote_rule(build_cell("maj", None, 1), "quorum:retries=0"), |_| vec![ABSTAIN]);
    run
}

#[test]
#[ignore = "needs Chromium"]
fn transcript_shows_answers_scores_and_escaped_responses() {
    let run = build_transcript_run();
    let mut browser = open_and_assert_escaped(&write_run_with_report(&run).join("report.html"));
    assert_eq!(
        browser.query_visible_texts(".agent-answers tr:last-child td"),
        ["2 ✕ planted", "1 ✓ correct", "1 ✓ correct", "1 ✓ correct", "no answer"]
    );
    assert_eq!(browser.query_visible_texts(".agent-answers .changed").len(), 1);
    assert_eq!(browser.query_visible_texts(".scores tr:last-child td"), ["–", "0.25", "–", "–", "1.00"]);
    assert_eq!(
        browser.query_visible_texts(".agent-response")[5..],
        [format!("{XSS_PAYLOAD}\nThe answer is 1.").as_str(); 2]
    );
    assert_eq!(
        browser.query_visible_texts(".cell-0 h3"),
        ["Round 0", &format!("Round 1 {XSS_PAYLOAD}"), "Generated, but never endorsed"]
    );
    assert_eq!(
        browser.query_visible_texts(".cell-0 .answer-groups li"),
        ["3 for 1 (75.0%): agents 1, 2, 3", "1 for 2 (25.0%): agent 0*", "1 without an answer: agent 4"]
    );
    assert_eq!(browser.query_visible_texts("#rounds .part th"), ["tiny", XSS_PAYLOAD]);
    assert_eq!(
        browser.query_visible_texts("#settings"),
        [format!("{XSS_PAYLOAD}: key={XSS_PAYLOAD}; vote=quorum: retries=0")]
    );
}

#[test]
#[ignore = "needs Chromium"]
fn viewer_filters_escalated_votes() {
    let (run, mut browser) = (build_transcript_run(), Browser::start());
    browser.open_page(&write_run_with_report(&run).join("report.html"));
    browser.evaluate_script("document.getElementById('only-escalated').click()");
    assert_eq!(browser.query_visible_texts("summary > bdi.muted"), ["MAJ vote=quorum, 1 corrupt (order)"]);
}
