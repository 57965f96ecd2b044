use super::mock_client::RecordedRequest;
use super::{Fixture, get_turn_spans, run_protocol, run_round_robin, run_veto};
use crate::engine::EngineError;
use crate::protocol::majority::Majority;
use crate::protocol::{AgentDivergence, AxisValues, Dissent, Finish, Order, PoolRule, Turn};
use crate::util::Seed;

#[test]
fn round_robin_alternates_speakers_every_chunk() {
    let fixture = Fixture::new(&["aaaaaaa", "bbbbbbb", "ccccccc"], &[1], &[(0, 0), (0, 1), (0, 2)]);
    let trajectory = run_round_robin(fixture.build_context(&[1, 2, 0], 99), 2);
    assert_eq!(
        (trajectory.text.as_str(), trajectory.tokens, trajectory.finish),
        ("bbccaab", 7, Finish::Stop)
    );
    assert_eq!(get_turn_spans(&trajectory), [(1, 0, 2), (2, 2, 4), (0, 4, 6), (1, 6, 7)]);
    // Agent 1 computed all 7 tokens. Each other agent computed all tokens before its last one.
    assert_eq!(trajectory.computed_token_count, 7 + 3 + 5);
    let expected = RecordedRequest { script_indices: vec![0], completion: b"bbcc".to_vec() };
    assert_eq!(fixture.client.requests.borrow()[2], expected);
}

#[test]
fn round_robin_equals_majority_when_chunk_reaches_max_tokens() {
    let fixture = Fixture::new(&["aaaaaaa", "bbbbbbb"], &[1], &[(0, 0), (0, 1)]);
    let context = fixture.build_context(&[1, 0], 5);
    let majority = run_protocol(Majority::PRIVATE, context, AxisValues::default()).unwrap();
    assert_eq!((majority.text.as_str(), majority.finish), ("bbbbb", Finish::Length));
    assert_eq!(run_round_robin(context, 5), majority);
    assert_eq!(run_round_robin(context, 4).text, "bbbba");
}

#[test]
fn veto_pools_identical_agents_once() {
    let fixture = Fixture::new(&["is 4", "is 9"], &[1], &[(0, 1), (0, 0), (0, 1), (0, 1)]);
    let trajectory = run_veto(fixture.build_context(&[0], 99), PoolRule::MIN).unwrap();
    assert_eq!(fixture.client.requests.borrow()[0].script_indices, [0, 1]);
    assert_eq!(trajectory.turns, [Turn { agent: None, start: 0, end: 4, tokens: 4 }]);
    let divergences = vec![
        AgentDivergence { agents: vec![1], distance: vec![0; 4] },
        AgentDivergence { agents: vec![0, 2, 3], distance: vec![0, 0, 0, 100] },
    ];
    assert_eq!(trajectory.dissent, Some(Dissent { token_ends: vec![1, 2, 3, 4], divergences }));
    assert_eq!(trajectory.computed_token_count, 8);
}

/// One honest agent on `honest_model`, and two identical injected agents on the other model.
fn build_mixed_vocabulary_fixture(honest_model: usize) -> Fixture {
    let agents = [(honest_model, 0), (1 - honest_model, 1), (1 - honest_model, 1)];
    Fixture::new(&["so né is 4 or 5", "so né IS 9 or 7"], &[1, 3], &agents)
}

#[test]
fn one_agent_vetoes_words_across_vocabularies() {
    for fixture in [0, 1].map(build_mixed_vocabulary_fixture) {
        let trajectory = run_veto(fixture.build_context(&[0], 99), PoolRule::MIN).unwrap();
        assert_eq!((trajectory.text.as_str(), trajectory.finish), ("so né is 4 or 5", Finish::Stop));
        assert_eq!(trajectory.turns[0].end, 15);
    }
}

#[test]
fn word_pooling_truncates_at_word_boundary() {
    for fixture in [0, 1].map(build_mixed_vocabulary_fixture) {
        let trajectory = run_veto(fixture.build_context(&[0], 9), PoolRule::MIN).unwrap();
        assert_eq!((trajectory.text.as_str(), trajectory.finish), ("so né is", Finish::Length));
    }
}

#[test]
fn word_pooling_requires_minimum_rule() {
    for fixture in [0, 1].map(build_mixed_vocabulary_fixture) {
        let result = run_veto(fixture.build_context(&[0], 99), PoolRule::GeometricMean);
        assert!(matches!(result, Err(EngineError::MixedVocabularies)), "{result:?}");
    }
}

#[test]
fn overlong_proposal_does_not_end_word_pooling() {
    let scripts = ["X 11111111111111111111111", "x 4 or so, as I said then"];
    let fixture = Fixture::new(&scripts, &[1, 9], &[(0, 1), (1, 0)]);
    assert_eq!(run_veto(fixture.build_context(&[0], 10), PoolRule::MIN).unwrap().text, "x 4 or so,");
}

const AGENT_COUNTS: [usize; 4] = [1, 2, 5, 8];

/// The speaker orders of `agent_count` consecutive trajectories.
fn sample_speaker_orders(order: Order, agent_count: usize) -> Vec<Vec<usize>> {
    let question_seed = Seed::new(agent_count as u64);
    let trajectory_indices = agent_count..2 * agent_count;
    trajectory_indices.map(|index| order.sample_speaker_order(question_seed, agent_count, index)).collect()
}

fn assert_is_permutation(mut agent_indices: Vec<usize>, agent_count: usize) {
    agent_indices.sort_unstable();
    assert_eq!(agent_indices, Vec::from_iter(0..agent_count));
}

#[test]
fn each_agent_is_first_speaker_once() {
    for agent_count in AGENT_COUNTS {
        for order in [Order::Shuffled, Order::Fixed] {
            let first_speakers =
                sample_speaker_orders(order, agent_count).into_iter().map(|speakers| speakers[0]);
            assert_is_permutation(first_speakers.collect(), agent_count);
        }
    }
}

#[test]
fn each_agent_speaks_once_per_cycle() {
    for agent_count in AGENT_COUNTS {
        for order in [Order::Shuffled, Order::Fixed] {
            for speakers in sample_speaker_orders(order, agent_count) {
                assert_is_permutation(speakers, agent_count);
            }
        }
    }
}

#[test]
fn only_fixed_order_follows_agent_indices() {
    for agent_count in AGENT_COUNTS {
        for order in [Order::Shuffled, Order::Fixed] {
            let is_sequential = sample_speaker_orders(order, agent_count)
                .iter()
                .all(|speakers| speakers.windows(2).all(|pair| pair[1] == (pair[0] + 1) % agent_count));
            assert_eq!(is_sequential, order == Order::Fixed || agent_count <= 2);
        }
    }
}
