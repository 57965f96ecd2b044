//! User-defined token-level protocols in `ask`, `sweep`, resume and the report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rrmaj::options::DataOptions;
use rrmaj::protocols::{Capabilities, EngineError, Seed, TokenProtocol, TrajectoryBuilder};
use rrmaj::results::Summary;
use rrmaj::rules::{Graph, Panel, Rules, Ruling, Shape, SpecReader};
use rrmaj::{Error, ErrorKind, Grid, Protocol, Question, Questions};

use crate::library::build_lab;
use crate::support::{Sandbox, assert_records_equal};

/// Round-robin over the fixed agents `speakers`, or over the default order if `speakers` is empty.
#[derive(Clone, Default)]
struct FixedOrderProtocol {
    speakers: &'static [usize],
    call_count: Arc<AtomicUsize>,
}

impl TokenProtocol for FixedOrderProtocol {
    fn name(&self) -> &str {
        "relay"
    }

    fn settings(&self) -> BTreeMap<String, String> {
        [("speakers".into(), self.speakers.iter().map(usize::to_string).collect())].into()
    }

    fn order_speakers(&self, default_order: Vec<usize>, _: Seed) -> Vec<usize> {
        if self.speakers.is_empty() { default_order } else { self.speakers.to_vec() }
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        self.call_count.fetch_add(1, Ordering::Relaxed);
        while let Some(speaker) = trajectory.next_speaker() {
            trajectory.generate_turn(speaker, trajectory.chunk()?).await?;
        }
        Ok(())
    }
}

/// Pools every token, like veto, and declares one setting called `setting_key`.
struct PooledProtocol {
    setting_key: &'static str,
}

impl TokenProtocol for PooledProtocol {
    fn name(&self) -> &str {
        "pooled"
    }

    fn settings(&self) -> BTreeMap<String, String> {
        [(self.setting_key.into(), "1".into())].into()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::SINGLE_AGENT.with_pooling()
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        trajectory.generate_pooled(trajectory.count_remaining_tokens()).await
    }
}

fn build_grid(protocols: Vec<Protocol>, chunk: usize) -> Grid {
    Grid::default().with_protocols(protocols).with_chunks([chunk]).with_corrupt([3]).with_trajectories(3)
}

fn build_fixed_order_protocol(speakers: &'static [usize]) -> Protocol {
    Protocol::from_token_protocol(FixedOrderProtocol { speakers, ..FixedOrderProtocol::default() })
}

fn build_question() -> Question {
    Question::new("2+2", Some("7"), None).unwrap()
}

fn run_sweep(sandbox: &Sandbox, grid: &Grid, question_count: usize, run: &str) -> Result<Summary, Error> {
    let options = DataOptions::default().with_limit(question_count);
    build_lab(sandbox).sweep(Questions::built_in(&options)?, grid, sandbox.get_path(run), &())
}

#[test]
fn reimplemented_protocols_match_built_in_protocols() {
    let pooled = Protocol::from_token_protocol(PooledProtocol { setting_key: "version" });
    let sandbox = Sandbox::new();
    for protocols in [vec![build_fixed_order_protocol(&[]), Protocol::Rrmaj], vec![pooled, Protocol::Veto]] {
        let grid = build_grid(protocols, 4).with_pools([rrmaj::options::Pooling::MIN]);
        let outcome = build_lab(&sandbox).ask(build_question(), &grid).unwrap();
        let [user, built_in] = &outcome.verdicts[..] else { panic!("expected 2 cells: {outcome:?}") };
        assert_eq!(user.vote, built_in.vote);
        for (record, expected) in user.trajectories.iter().zip(&built_in.trajectories) {
            assert_eq!((&record.text, &record.turns), (&expected.text, &expected.turns));
        }
    }
}

#[test]
fn custom_turn_order_determines_speakers() {
    let (sandbox, grid) = (Sandbox::new(), build_grid(vec![build_fixed_order_protocol(&[4, 1, 1])], 2));
    let outcome = build_lab(&sandbox).ask(build_question(), &grid).unwrap();
    let records = &outcome.verdicts[0].trajectories;
    assert!(records.iter().any(|record| record.turns.len() > 3));
    for record in records {
        let speakers = Vec::from_iter(record.turns.iter().map(|turn| turn.agent.unwrap()));
        assert_eq!(speakers, Vec::from_iter([4, 1, 1].into_iter().cycle().take(speakers.len())));
    }
}

#[test]
fn resumed_sweep_generates_only_missing_records() {
    let (sandbox, protocol) =
        (Sandbox::new(), FixedOrderProtocol { speakers: &[4, 1], ..FixedOrderProtocol::default() });
    let grid = build_grid(vec![Protocol::from_token_protocol(protocol.clone()), Protocol::Maj], 4);
    run_sweep(&sandbox, &grid, 1, "resumed").unwrap();
    let resumed_summary = run_sweep(&sandbox, &grid, 3, "resumed").unwrap();
    // The resume also generates one stored record again, to detect an edit.
    assert_eq!(protocol.call_count.load(Ordering::Relaxed), 3 * grid.trajectories.unwrap() + 1);

    let fresh_summary = run_sweep(&sandbox, &grid, 3, "fresh").unwrap();
    assert_eq!(resumed_summary.cells, fresh_summary.cells);
    assert_records_equal(&sandbox.read_records("resumed"), &sandbox.read_records("fresh"));
}

#[test]
fn resume_completes_stored_cells_outside_grid() {
    let (sandbox, protocols) = (Sandbox::new(), vec![build_fixed_order_protocol(&[4, 1])]);
    run_sweep(&sandbox, &build_grid(protocols.clone(), 4), 1, "resumed").unwrap();
    run_sweep(&sandbox, &build_grid(protocols.clone(), 7), 2, "resumed").unwrap();
    run_sweep(&sandbox, &build_grid(protocols, 4).with_chunks([4, 7]), 2, "fresh").unwrap();
    assert_records_equal(&sandbox.read_records("resumed"), &sandbox.read_records("fresh"));
}

#[test]
fn resume_rejects_missing_or_changed_protocol() {
    let sandbox = Sandbox::new();
    run_sweep(&sandbox, &build_grid(vec![build_fixed_order_protocol(&[4, 1])], 4), 1, "run").unwrap();
    for protocol in [Protocol::Maj, build_fixed_order_protocol(&[0, 1])] {
        let error = run_sweep(&sandbox, &build_grid(vec![protocol], 4), 2, "run").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
}

/// Its name and settings do not show `TURN_TOKENS`, as after an edit of its code.
struct EditedTokenProtocol<const TURN_TOKENS: usize>;

impl<const TURN_TOKENS: usize> TokenProtocol for EditedTokenProtocol<TURN_TOKENS> {
    fn name(&self) -> &str {
        "edited"
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        while let Some(speaker) = trajectory.next_speaker() {
            trajectory.generate_turn(speaker, TURN_TOKENS).await?;
        }
        Ok(())
    }
}

/// Its `WORDING` omits the query that it adds to prompts, which depends on `REVISION`.
struct EditedRules<const REVISION: usize>(Graph);

impl<const REVISION: usize> Rules for EditedRules<REVISION> {
    const NAME: &'static str = "edited";
    const WORDING: &'static [&'static str] = &[];

    fn new(_: &mut SpecReader, agent_count: usize, seed: Seed) -> Result<Self, String> {
        Ok(Self(Graph::new(Shape::Complete, agent_count, 1, seed)))
    }

    async fn deliberate(&self, panel: &Panel<'_>) -> Result<Ruling, EngineError> {
        let claims = panel.answer_alone().await?;
        let scores = panel.review_replies(&self.0, &claims, &format!("Query {REVISION}?")).await?;
        panel.close_round(&self.0, claims, scores, String::new());
        Ok(Ruling::Plurality)
    }
}

#[test]
fn resume_rejects_edited_protocol_code() {
    for [original, edited] in [
        [
            Protocol::from_token_protocol(EditedTokenProtocol::<2>),
            Protocol::from_token_protocol(EditedTokenProtocol::<3>),
        ],
        [Protocol::of::<EditedRules<1>>(), Protocol::of::<EditedRules<2>>()],
    ] {
        let (sandbox, [original, edited]) =
            (Sandbox::new(), [original, edited].map(|protocol| build_grid(vec![protocol], 4)));
        run_sweep(&sandbox, &original, 2, "run").unwrap();
        let read_run =
            || ["run/questions.jsonl", "run/trajectories.jsonl"].map(|name| sandbox.read_file(name));
        let original_files = read_run();
        for question_count in [2, 3] {
            assert_eq!(
                run_sweep(&sandbox, &edited, question_count, "run").unwrap_err().kind(),
                ErrorKind::Conflict
            );
            assert_eq!(read_run(), original_files);
        }
        assert_eq!(run_sweep(&sandbox, &original, 3, "run").unwrap().questions, 3);
    }
}

#[test]
fn command_line_reports_run_without_protocol_definition() {
    let sandbox = Sandbox::new();
    let summary = run_sweep(
        &sandbox,
        &build_grid(vec![build_fixed_order_protocol(&[4, 1]), Protocol::Maj], 4),
        2,
        "run",
    );
    sandbox.run_command("report run");
    assert_eq!(sandbox.read_summary("run")["cells"], serde_json::to_value(summary.unwrap().cells).unwrap());
    assert!(sandbox.read_file("run/report.html").contains("relay K=4 speakers=41"));
}

#[test]
fn reserved_setting_key_is_rejected() {
    let sandbox = Sandbox::new();
    let lab = build_lab(&sandbox);
    for setting_key in ["vote", "pool", "granularity"] {
        let grid = build_grid(vec![Protocol::from_token_protocol(PooledProtocol { setting_key })], 4);
        assert_eq!(lab.ask(build_question(), &grid).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
