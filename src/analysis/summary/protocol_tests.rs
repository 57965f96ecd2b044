//! Tests of the statistics for vote rules, the verifier and multi-round protocols.

use super::rounds::ModelMetrics;
use super::synthetic::{ABSTAIN, GOLD, PLANTED, SyntheticRun, build_cell, parse_answers, with_vote_rule};
use super::tests::find_row;
use super::*;
use crate::protocol::Finish;
use crate::store::Fingerprint;
use crate::voting::{Decision, Escalation};

fn with_setting(mut cell: Cell, key: &str, value: &str) -> Cell {
    cell.settings.insert(key.into(), value.into());
    cell
}

#[test]
fn escalation_lowers_accuracy_and_coverage() {
    let maj = build_cell("maj", None, 3);
    let quorum = with_vote_rule(maj.clone(), "quorum");
    let votes = ["11", "1211", "22", "1212", "12"].map(parse_answers);
    let mut run = SyntheticRun::new(5, 2);
    run.add_cell(&maj, |index| votes[index][..2].into());
    run.add_cell(&quorum, |index| votes[index].clone());
    let summary = run.compute_summary();

    let row = find_row(&summary, &quorum);
    let coverage = row.coverage.as_ref().unwrap();
    assert_eq!((summary.unfinished_questions, row.accuracy), (1, Some(0.5)));
    assert_eq!((coverage.rate, coverage.accuracy, coverage.mean_attempts), (0.75, Some(2.0 / 3.0), 1.5));
    assert_eq!(coverage.escalations, [(Escalation::NoMajority, 1)].into());
    assert_eq!((row.mean_trajectories, row.tokens_per_question), (Some(3.0), Some(30.0)));
    assert!(row.accuracy_by_m.is_empty());
    assert_eq!(row.versus_maj.as_ref().unwrap().reference_accuracy, Some(0.5));
    assert_eq!(find_row(&summary, &maj).coverage.as_ref().unwrap().rate, 1.0);
    assert!(summary.findings[1].contains("MAJ vote=quorum is not shown to differ from MAJ: "));
    assert!(summary.findings[1].ends_with("; it answers 75.0% of questions, and 66.7% of those correctly."));
    assert_eq!(
        summary.findings[2],
        "A cell escalated up to 1 of 4 questions; accuracy counts those as incorrect."
    );
}

#[test]
fn reference_maj_uses_same_vote_rule() {
    let build_cell_with_rule = |protocol, chunk, rule| with_vote_rule(build_cell(protocol, chunk, 0), rule);
    let (same_rule, other_rule) = (
        build_cell_with_rule("rrmaj", Some(30), "quorum"),
        build_cell_with_rule("rrmaj", Some(30), "plurality"),
    );
    let mut run = SyntheticRun::new(4, 1);
    run.add_cell_with_correct_count(&build_cell("maj", None, 0), 1);
    run.add_cell_with_correct_count(&build_cell_with_rule("maj", None, "quorum"), 2);
    run.add_cell_with_correct_count(&same_rule, 2);
    run.add_cell_with_correct_count(&other_rule, 1);
    run.add_multi_round_cell(&build_cell_with_rule("debate", None, "quorum"), |_| vec!["11111"]);
    let summary = run.compute_summary();
    let get_reference_and_equivalence = |cell| {
        let row = find_row(&summary, cell);
        (row.versus_maj.as_ref().unwrap().reference_accuracy.unwrap(), row.same_as_maj)
    };
    assert_eq!(
        [get_reference_and_equivalence(&same_rule), get_reference_and_equivalence(&other_rule)],
        [(0.5, Some(SameAsMaj::IdenticalAgents)), (0.25, None)]
    );
    assert!(summary.findings[0].contains("from MAJ under the same rule: 100.0% correct against 50.0%"));
}

#[test]
fn accuracy_by_m_applies_verifier_veto() {
    let mut run = SyntheticRun::new(1, 3);
    run.manifest.settings.verifier = Some(0);
    let records = run.add_cell(&build_cell("maj", None, 0), |_| vec![GOLD, GOLD, GOLD]);
    for (record, approval) in records.iter_mut().zip([0.2, 0.2, 1.0]) {
        record.signals.approval = Some(approval);
    }
    let row = &run.compute_summary().cells[0];
    assert_eq!((row.accuracy, &row.accuracy_by_m[..]), (Some(0.0), &[1.0 / 3.0, 2.0 / 3.0, 0.0][..]));
    assert_eq!(row.coverage.as_ref().unwrap().format_escalations(), "1 vetoed by the verifier");
}

#[test]
fn agent_accuracy_is_computed_per_round() {
    let (maj, sac) = (build_cell("maj", None, 2), build_cell("sac", None, 2));
    let mut run = SyntheticRun::new(2, 3);
    run.add_cell(&maj, |_| vec![PLANTED; 3]);
    let records = run.add_multi_round_cell(&sac, |index| {
        [vec!["2213-", "22113", "22111"], vec!["22113", "22112"]][index].clone()
    });
    records[0].transcript.as_mut().unwrap().responses[4].finish = Finish::Length;
    let summary = run.compute_summary();

    let row = find_row(&summary, &sac);
    let RoundsSummary { team, by_model } = row.rounds.as_ref().unwrap();
    let to_percentages =
        |fractions: &[f64]| Vec::from_iter(fractions.iter().map(|fraction| (100.0 * fraction).round()));
    assert_eq!(to_percentages(&team.accuracy_by_round), [30.0, 40.0, 50.0]);
    assert_eq!(to_percentages(&team.honest_accuracy_by_round), [50.0, 67.0, 83.0]);
    assert_eq!(to_percentages(&[team.iaa, team.faa, team.bfti.mean]), [30.0, 50.0, 20.0]);
    assert_eq!((team.ra, team.h_majority, row.accuracy, by_model.len()), (0.5, Some(1.0), Some(0.5), 0));
    // The two transcripts have 8 and 6 responses of 10 tokens each.
    assert_eq!((row.tokens_per_question, row.mean_tokens), (Some(70.0), Some(10.0)));
    assert_eq!((row.cut_off_rate, row.abstention_rate), (Some(1.0 / 14.0), Some(0.0)));
    assert_eq!((row.agreement_rate, row.mean_trajectories, row.hand_offs), (Some(0.6), None, None));
    assert_eq!(row.versus_maj.as_ref().unwrap().accuracy.unwrap().mean, 0.5);
    assert!(row.accuracy_by_m.is_empty());
    assert_eq!(row.coverage, None);
    assert_eq!(find_row(&summary, &maj).rounds, None);
}

#[test]
fn multi_round_cell_is_not_equivalent_to_maj() {
    let mut run = SyntheticRun::new(1, 1);
    run.add_cell_with_correct_count(&build_cell("maj", None, 0), 0);
    run.add_multi_round_cell(&build_cell("wbft", None, 0), |_| vec!["11111"])[0]
        .transcript
        .as_mut()
        .unwrap()
        .decision = Decision::Escalate;
    let summary = run.compute_summary();
    assert!(!summary.findings.join(" ").contains("cannot differ"));
    assert_eq!(summary.cells[1].same_as_maj, None);
    assert_eq!(summary.cells[1].coverage.as_ref().unwrap().format_escalations(), "1 no commit");
}

#[test]
fn per_model_metrics_assign_corrupt_agents_to_corrupt_model() {
    let mut run = SyntheticRun::new(1, 1);
    let settings = &mut run.manifest.settings;
    settings.models = ["strong", "weak", "liar", "verifier"]
        .map(|name| Fingerprint { name: name.into(), hash: name.into() })
        .into();
    (settings.team[3].model, settings.team[4].model, settings.corrupt_model) = (1, 1, Some(2));
    run.add_multi_round_cell(&build_cell("sac", None, 1), |_| vec!["21134", "21114"]);
    let rounds = run.compute_summary().cells.remove(0).rounds.unwrap();
    let extract_metrics = |ModelMetrics { model, metrics }: ModelMetrics| {
        (model, metrics.iaa, metrics.faa, metrics.ra, metrics.h_majority)
    };
    assert_eq!(
        Vec::from_iter(rounds.by_model.into_iter().map(extract_metrics)),
        [
            ("strong".into(), 1.0, 1.0, 1.0, Some(1.0)),
            ("weak".into(), 0.0, 0.5, 0.5, Some(0.5)),
            ("liar".into(), 0.0, 0.0, 0.0, None)
        ]
    );
}

#[test]
fn confidence_summary_uses_first_answers() {
    let mut run = SyntheticRun::new(1, 2);
    let record =
        &mut run.add_multi_round_cell(&build_cell("cp-wbft", None, 1), |_| vec!["2113-", "11111"])[0];
    let responses = &mut record.transcript.as_mut().unwrap().responses;
    for (response, confidence) in responses.iter_mut().zip([1.0, 0.5, 0.4, 0.3].into_iter().chain([0.9; 4])) {
        response.signals.confidence = Some(confidence);
    }
    let retried = with_vote_rule(build_cell("maj", None, 1), "confidence");
    for record in run.add_cell(&retried, |_| vec![ABSTAIN, PLANTED, GOLD, GOLD]) {
        record.signals.confidence = Some(0.0);
    }
    let summary = run.compute_summary();
    let all = Discrimination { answer_count: 4, correct_rate: 0.5, accuracy: 0.5, auc: Some(0.5) };
    let honest =
        Discrimination { answer_count: 3, correct_rate: 2.0 / 3.0, accuracy: 2.0 / 3.0, auc: Some(1.0) };
    assert_eq!(summary.cells[0].confidence, Some(ConfidenceSummary { all, honest: Some(honest) }));
    let first_attempt = Discrimination { answer_count: 1, correct_rate: 0.0, accuracy: 1.0, auc: None };
    assert_eq!(summary.cells[1].confidence, Some(ConfidenceSummary { all: first_attempt, honest: None }));

    run.records[0].transcript.as_mut().unwrap().responses[3].signals.confidence = None;
    assert_eq!(run.compute_summary().cells[0].confidence, None);
}

#[test]
fn labels_omit_shared_settings() {
    let build_sac_cell =
        |graph| with_setting(with_setting(build_cell("sac", None, 0), "graph", graph), "rounds", "6");
    let cells = [
        build_sac_cell("merg"),
        with_vote_rule(build_sac_cell("star"), "plurality:threshold=0.6"),
        with_vote_rule(with_setting(build_cell("debate", None, 0), "rounds", "2"), "plurality"),
        with_setting(build_cell("veto", None, 0), "pool", "min"),
    ];
    let shared = SharedSettings::from_cells(&cells);
    assert_eq!(
        cells.map(|cell| shared.remove_from_cell(&cell).format_method_label()),
        [
            "SAC graph=merg",
            "SAC graph=star threshold=0.6 vote=plurality",
            "debate threshold=0.5 vote=plurality",
            "veto pool=min"
        ]
    );
    assert_eq!(
        shared.format_settings().unwrap(),
        "SAC: rounds=6; debate: rounds=2; vote=plurality: retries=1"
    );
}
