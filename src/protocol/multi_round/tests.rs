use std::collections::HashSet;

use super::mock_team::MockAgent::{Faulty, Model};
use super::mock_team::{
    CORRECT, HONEST, INCORRECT, LIAR, MockTeam, build_team, get_round_answers, resolve_protocol,
};
use crate::prompt::Fault;
use crate::protocol::list_built_in_protocols;
use crate::util::Seed;

fn decide_answer(spec: &str, honest_count: usize, liar_count: usize) -> Option<String> {
    MockTeam::new(build_team(honest_count, LIAR, liar_count)).decide_answer(spec)
}

fn build_suggestible_team(honest_count: usize, liar_count: usize) -> MockTeam {
    MockTeam {
        adopts_any_incorrect_answer: true,
        ..MockTeam::new(build_team(honest_count, LIAR, liar_count))
    }
}

#[test]
fn one_liar_defeats_cp_wbft_but_not_sac() {
    assert_eq!(decide_answer("cp-wbft", 7, 0).unwrap(), CORRECT);
    assert_eq!(decide_answer("cp-wbft", 6, 1).unwrap(), INCORRECT);
    assert_eq!(decide_answer("sac", 6, 1).unwrap(), CORRECT);
}

#[test]
fn cp_wbft_selects_highest_mean_confidence() {
    let scenarios: [(&[f32], &str, &[f32], &str); 4] = [
        (&[0.85, 0.80, 0.75, 0.70], "5", &[0.40], CORRECT),
        (&[0.75, 0.70, 0.80, 0.65], INCORRECT, &[0.95], INCORRECT),
        (&[0.85, 0.80, 0.82], INCORRECT, &[0.35, 0.30], CORRECT),
        (&[0.85, 0.82], INCORRECT, &[0.70, 0.68, 0.72], CORRECT),
    ];
    for (correct_confidences, other_answer, other_confidences, expected) in scenarios {
        let correct_agents = correct_confidences.iter().map(|&confidence| Model(CORRECT, confidence));
        let other_agents = other_confidences.iter().map(|&confidence| Model(other_answer, confidence));
        let team = MockTeam::new(correct_agents.chain(other_agents).collect());
        assert_eq!(team.decide_answer("cp-wbft:rounds=0").unwrap(), expected);
        assert_eq!(team.decide_answer("cp-wbft").unwrap(), expected);
    }
}

#[test]
fn cp_wbft_keeps_answer_at_equal_confidence() {
    for (majority, minority) in [(CORRECT, INCORRECT), (INCORRECT, CORRECT)] {
        let team = MockTeam::new(vec![Model(minority, 0.5), Model(majority, 0.5), Model(majority, 0.5)]);
        assert_eq!(get_round_answers(&team.run_protocol("cp-wbft"), 1), [minority, majority, majority]);
    }
}

#[test]
fn cp_wbft_breaks_ties_by_group_size() {
    for (majority, minority) in [(CORRECT, INCORRECT), (INCORRECT, CORRECT)] {
        let team = MockTeam::new(vec![Model(minority, 0.5), Model(majority, 0.5), Model(majority, 0.5)]);
        assert_eq!(team.decide_answer("cp-wbft").unwrap(), majority);
    }
}

#[test]
fn answer_propagates_one_edge_per_round() {
    let transcript = MockTeam::new(build_team(3, LIAR, 1)).run_protocol("cp-wbft:graph=chain:rounds=2");
    assert_eq!(get_round_answers(&transcript, 1), [CORRECT, CORRECT, INCORRECT, INCORRECT]);
    assert_eq!(get_round_answers(&transcript, 2), [CORRECT, INCORRECT, INCORRECT, INCORRECT]);
}

#[test]
fn sac_filters_liars_on_every_robust_graph() {
    let expected = [[CORRECT; 4].as_slice(), &[INCORRECT; 3]].concat();
    for shape in ["complete", "merg", "random"] {
        let transcript = build_suggestible_team(4, 3).run_protocol(&format!("sac:graph={shape}"));
        assert_eq!(get_round_answers(&transcript, 6), expected, "{shape}");
    }
}

#[test]
fn sac_tolerates_exactly_f_liars() {
    for fault_tolerance in 0..=3 {
        let spec = format!("sac:f={fault_tolerance}");
        let decide = |liar_count| build_suggestible_team(9 - liar_count, liar_count).decide_answer(&spec);
        assert_eq!(decide(fault_tolerance).unwrap(), CORRECT);
        assert_eq!(decide(fault_tolerance + 1).unwrap(), INCORRECT);
    }
}

#[test]
fn sac_prompt_lists_retained_neighbours_by_descending_score() {
    let team = MockTeam::new(vec![HONEST, Model("7", 0.9), Model("8", 0.9), HONEST, Model("9", 0.1)]);
    team.run_protocol("sac:f=2:rounds=1");
    let requests = team.revision_requests.borrow();
    assert!(requests[0].prompt.contains(":\n- 4.2 (0.90)\n- 7 (0.20)\nSolve"), "{}", requests[0].prompt);
    // Agent 4 scores every neighbour above itself, so it drops none.
    assert_eq!(requests[4].prompt.matches("(0.20)").count(), 4);
}

#[test]
fn sac_skips_revision_without_retained_neighbours() {
    let team = MockTeam::new(build_team(1, LIAR, 1));
    team.run_protocol("sac:f=1");
    assert!(team.revision_requests.borrow().is_empty());
}

#[test]
fn revisions_use_distinct_rng_keys() {
    let team = MockTeam::new(vec![HONEST; 5]);
    team.run_protocol("sac");
    let rng_keys: HashSet<_> = team.revision_requests.take().iter().map(|request| request.rng_key).collect();
    assert_eq!(rng_keys.len(), 5 * 6);
}

#[test]
fn sac_revisions_use_protocol_temperature() {
    let team = MockTeam::new(vec![HONEST; 5]);
    team.run_protocol("sac");
    let temperatures: Vec<_> =
        team.revision_requests.take().iter().map(|request| request.temperature).collect();
    assert_eq!(temperatures, [0.1; 5 * 6]);
}

#[test]
fn sac_warns_about_insufficient_robustness() {
    let get_warning =
        |spec, agent_count| resolve_protocol(spec, agent_count, Seed::new(0)).unwrap().needs.caveat;
    assert_eq!(get_warning("sac:graph=merg", 7), None);
    assert_eq!(get_warning("sac", 100), None);
    for (spec, agent_count, expected) in [
        ("sac:graph=star", 7, "at most 1-robust, so it cannot tolerate F = 3"),
        ("sac:f=4", 7, "at most 4-robust"),
        ("sac:graph=star", 100, "at most 1-robust"),
        ("sac:graph=layered:f=2", 100, "not checked"),
    ] {
        let warning = get_warning(spec, agent_count).unwrap();
        assert!(warning.contains(expected), "{spec}: {warning}");
    }
}

#[test]
fn setting_errors_name_valid_values() {
    for (spec, expected) in [
        ("sac:f=5", "from 0 to 4"),
        ("sac:temperature=NaN", "from 0 to 10"),
        ("sac:colour=red", "it takes f, graph, rounds, temperature"),
        ("sac:graph=ring", "complete"),
        ("sac:merg", ":name=value"),
        ("sac:f=1:f=2", "set twice"),
        ("decent:rounds=2", "takes none"),
        ("wbft:core=0", "from 1 to 5"),
    ] {
        let error = resolve_protocol(spec, 5, Seed::new(0)).err().unwrap();
        assert!(error.contains(expected), "{spec}: {error}");
    }
}

#[test]
fn decent_tolerates_minority_of_colluding_judges() {
    for agent_count in [3, 5, 7, 9] {
        let minority = (agent_count - 1) / 2;
        assert_eq!(decide_answer("decent", agent_count - minority, minority).unwrap(), CORRECT);
        assert_eq!(decide_answer("decent", minority, agent_count - minority).unwrap(), INCORRECT);
    }
}

#[test]
fn debate_converges_to_majority() {
    assert_eq!(decide_answer("debate", 3, 2).unwrap(), CORRECT);
    let transcript = MockTeam::new(build_team(2, LIAR, 3)).run_protocol("debate");
    assert_eq!(get_round_answers(&transcript, 2), [INCORRECT; 5]);
    let transcript = MockTeam::new(build_team(3, Model(INCORRECT, 0.9), 1)).run_protocol("debate");
    assert_eq!(get_round_answers(&transcript, 1), [CORRECT; 4]);
}

#[test]
fn debate_prompt_quotes_only_neighbours() {
    let team = MockTeam::new(build_team(4, LIAR, 1));
    team.run_protocol("debate:graph=chain:rounds=1");
    let requests = team.revision_requests.borrow();
    let quotes_liar: Vec<_> = requests.iter().map(|request| request.prompt.contains(INCORRECT)).collect();
    assert_eq!(quotes_liar, [false, false, false, true]);
}

#[test]
fn wbft_commits_only_above_two_thirds() {
    let decide = |liar_count| decide_answer("wbft:core=9", 9 - liar_count, liar_count);
    let answers: Vec<_> = (0..=9).map(decide).collect();
    let expected = [[Some(CORRECT); 3].as_slice(), &[None; 4], &[Some(INCORRECT); 3]].concat();
    assert_eq!(Vec::from_iter(answers.iter().map(Option::as_deref)), expected);
}

#[test]
fn wbft_weights_combine_trust_and_quality() {
    let team = MockTeam { trust: vec![0.9, 0.9, 0.1, 0.1], ..MockTeam::new(build_team(2, LIAR, 2)) };
    assert_eq!(team.decide_answer("wbft:quality=0").unwrap(), CORRECT);
    assert_eq!(team.decide_answer("wbft:quality=1"), None);
}

/// The models rate every answer alike, and the liars rate only their own answer highly.
#[test]
fn wbft_default_weights_ignore_peer_ratings() {
    let agents = [vec![Model(CORRECT, 0.2); 2], vec![LIAR; 3]].concat();
    let team = MockTeam { trust: vec![0.8, 0.8, 0.2, 0.2, 0.2], ..MockTeam::new(agents) };
    assert_eq!(team.decide_answer("wbft").unwrap(), CORRECT);
    assert_eq!(team.decide_answer("wbft:trust=agreement:quality=1").unwrap(), INCORRECT);
}

fn build_team_with_two_outliers() -> MockTeam {
    MockTeam::new([vec![HONEST; 4], vec![Model("7", 0.9), Model("8", 0.9)]].concat())
}

#[test]
fn wbft_edge_agents_follow_core() {
    let transcript = build_team_with_two_outliers().run_protocol("wbft:trust=agreement");
    assert!(transcript.rounds[1].note.starts_with("The Core is [0, 1, 2, 3]"));
    assert_eq!(get_round_answers(&transcript, 1), [CORRECT; 6]);
}

#[test]
fn wbft_core_includes_every_model() {
    let team = MockTeam { models: vec![0, 0, 0, 0, 0, 1], ..build_team_with_two_outliers() };
    assert!(team.run_protocol("wbft:trust=agreement").rounds[1].note.starts_with("The Core is [0, 1, 2, 5]"));
}

/// Agents 0 to 3 have one fault each, and agents 4 to 7 are honest.
fn build_team_with_all_faults() -> MockTeam {
    let faulty_agents = [Fault::Liar, Fault::Monoculture, Fault::Abstainer, Fault::Sycophant].map(Faulty);
    MockTeam::new([faulty_agents, [HONEST; 4]].concat())
}

#[test]
fn faults_determine_answers() {
    let transcript = build_team_with_all_faults().run_protocol("debate:rounds=1");
    assert_eq!(get_round_answers(&transcript, 0)[..4], [INCORRECT, INCORRECT, "-", INCORRECT]);
    assert_eq!(get_round_answers(&transcript, 1)[..4], [INCORRECT, CORRECT, "-", CORRECT]);
}

#[test]
fn faults_determine_confidences() {
    let responses = build_team_with_all_faults().run_protocol("cp-wbft:rounds=0").responses;
    let confidences = [0, 1, 2, 3].map(|index| responses[index].signals.confidence.unwrap());
    assert_eq!(confidences, [1.0, 0.7, 0.0, 0.3]);
}

#[test]
fn faults_determine_scores() {
    let scores = &build_team_with_all_faults().run_protocol("sac:rounds=1").rounds[1].scores;
    let get_tenths =
        |judge: usize| [0, 4].map(|agent| scores[judge][agent].map(|score| (10.0 * score).round() as u8));
    let expected = [[Some(10), Some(0)], [Some(2), Some(9)], [None; 2], [Some(10); 2]];
    assert_eq!([0, 1, 2, 3].map(get_tenths), expected);
}

#[test]
fn protocols_handle_single_agents_and_abstainers() {
    let abstainer = Faulty(Fault::Abstainer);
    for definition in list_built_in_protocols().iter().filter(|definition| definition.capabilities.has_rounds)
    {
        let decide = |agents| MockTeam::new(agents).decide_answer(&definition.name);
        assert_eq!(decide(vec![HONEST]).unwrap(), CORRECT, "{definition:?}");
        assert_eq!(decide(vec![abstainer; 3]), None, "{definition:?}");
        assert_eq!(decide(build_team(4, abstainer, 1)).unwrap(), CORRECT, "{definition:?}");
    }
}
