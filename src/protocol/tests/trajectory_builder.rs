use std::cell::RefCell;

use futures::executor::block_on;

use super::{Fixture, get_turn_spans, run_round_robin, run_veto};
use crate::engine::EngineError;
use crate::prompt::{Fault, FaultResponse};
use crate::protocol::{
    AxisValues, Capabilities, Finish, GenerationContext, PoolRule, TokenEvent, TrajectoryBuilder,
};

#[test]
fn split_character_belongs_to_turn_that_completes_it() {
    let fixture = Fixture::new(&["é日😀"], &[1], &[(0, 0), (0, 0)]);
    let trajectory = run_round_robin(fixture.build_context(&[0, 1], 8), 3);
    // The last byte of the emoji exceeds max_tokens, so that character is dropped.
    assert_eq!((trajectory.text.as_str(), trajectory.tokens), ("é日", 8));
    assert_eq!(get_turn_spans(&trajectory), [(0, 0, 1), (1, 1, 2), (0, 2, 2)]);
}

#[test]
fn streaming_preserves_trajectory_and_request_count() {
    let fixture = Fixture::new(&["one née two", "ONE NÉE TWO"], &[1], &[(0, 0), (0, 1)]);
    let context = fixture.build_context(&[0, 1], 99);
    let expected = run_round_robin(context, 4);
    let expected_requests = fixture.client.requests.take();

    let streamed_text = RefCell::new(String::new());
    let on_token = |event: TokenEvent| streamed_text.borrow_mut().push_str(event.text);
    assert_eq!(run_round_robin(GenerationContext { on_token: Some(&on_token), ..context }, 4), expected);
    assert_eq!(fixture.client.requests.take(), expected_requests);
    assert_eq!(streamed_text.take(), "one NÉE two");
}

#[test]
fn streaming_reports_dissent_per_token() {
    let fixture = Fixture::new(&["a 4 b", "a 9 b"], &[1], &[(0, 0), (0, 1)]);
    let distances = RefCell::new(Vec::new());
    let on_token = |event: TokenEvent| distances.borrow_mut().push(event.dissent);
    let context = GenerationContext { on_token: Some(&on_token), ..fixture.build_context(&[0], 99) };
    run_veto(context, PoolRule::MIN).unwrap();
    assert_eq!(distances.take(), [0, 0, 100, 0, 0]);
}

#[test]
fn vocabulary_change_preserves_text_and_never_splits_numbers() {
    const WORDS: [&str; 10] = [
        "a",
        "café",
        "日本語です",
        "😀😀😀😀😀😀",
        "1,234,567.25",
        "-12",
        "\n",
        "",
        "x=3/4",
        "incomprehensibilities_unlimited",
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let script = (0..12).map(|_| WORDS[rng.usize(..WORDS.len())]).collect::<Vec<_>>().join(" ");
        let fixture = Fixture::new(&[&script], &[1, 3], &[(0, 0), (1, 0)]);
        let chunk = [1, 2, 30][rng.usize(..3)];
        let trajectory = run_round_robin(fixture.build_context(&[0, 1], 999), chunk);
        assert_eq!(trajectory.text, script);
        for request in fixture.client.requests.take() {
            assert!(script.as_bytes().starts_with(&request.completion));
        }

        let characters: Vec<char> = script.chars().collect();
        assert!(trajectory.turns.len() > 1 || script.len() < 50);
        for turn in &trajectory.turns[..trajectory.turns.len() - 1] {
            let is_numeric = |character: char| character.is_ascii_digit() || ",./-".contains(character);
            let splits_number = is_numeric(characters[turn.end - 1]) && is_numeric(characters[turn.end]);
            assert!(!splits_number, "{script:?} is split at {}", turn.end);
            // The lookahead is 6 tokens, followed by at most the 12 bytes of the longest number.
            assert!((chunk..=chunk + 6 + 12).contains(&turn.tokens));
        }
    }
}

#[test]
fn speaker_completes_word_before_vocabulary_change() {
    let fixture = Fixture::new(&["ab cde fg"], &[1, 3], &[(0, 0), (1, 0)]);
    let trajectory = run_round_robin(fixture.build_context(&[0, 1], 99), 1);
    assert_eq!(get_turn_spans(&trajectory), [(0, 0, 2), (1, 2, 6), (0, 6, 9)]);
}

#[test]
fn abstainer_is_skipped_unless_first() {
    let fixture = Fixture::new(&["aaaa", "bbbb"], &[1], &[(0, 0), (0, 1)]);
    let fault_responses = &[None, Some(FaultResponse { fault: Fault::Abstainer, text: String::new() })];
    for (turn_order, expected) in [([0, 1], "aaaa"), ([1, 0], "")] {
        let context = GenerationContext { fault_responses, ..fixture.build_context(&turn_order, 99) };
        assert_eq!(run_round_robin(context, 1).text, expected);
    }
}

#[test]
fn turns_and_pooled_spans_can_alternate() {
    let capabilities = Capabilities::SINGLE_AGENT.with_turns().with_pooling();
    let axis_values = AxisValues { chunk: None, pooling: Some(PoolRule::MIN) };
    for second_model in [0, 1] {
        let fixture = Fixture::new(&["ab cd ef gh"], &[1, 3], &[(0, 0), (second_model, 0)]);
        let mut builder = TrajectoryBuilder::new(fixture.build_context(&[0], 99), capabilities, axis_values);
        block_on(builder.generate_turn(0, 2)).unwrap();
        block_on(builder.generate_pooled(3)).unwrap();
        block_on(builder.generate_turn(1, 99)).unwrap();
        let trajectory = builder.into_trajectory();
        assert_eq!((trajectory.text.as_str(), trajectory.finish), ("ab cd ef gh", Finish::Stop));
        let spans = Vec::from_iter(trajectory.turns.iter().map(|turn| (turn.agent, turn.start, turn.end)));
        assert_eq!(spans, [(Some(0), 0, 2), (None, 2, 5), (Some(1), 5, 11)]);
    }
}

#[test]
fn undeclared_capabilities_are_rejected() {
    let fixture = Fixture::new(&["aaaa", "bbbb"], &[1], &[(0, 0), (0, 1)]);
    let context = fixture.build_context(&[0, 1], 99);
    let mut builder = TrajectoryBuilder::new(context, Capabilities::SINGLE_AGENT, AxisValues::default());
    block_on(builder.generate_turn(0, 1)).unwrap();
    assert!(matches!(builder.chunk(), Err(EngineError::Protocol(_))));
    assert!(matches!(block_on(builder.generate_turn(1, 1)), Err(EngineError::Protocol(_))));
    assert!(matches!(block_on(builder.generate_pooled(1)), Err(EngineError::Protocol(_))));
}

#[test]
fn invalid_turn_arguments_are_rejected() {
    let fixture = Fixture::new(&["aaaa"], &[1], &[(0, 0)]);
    let context = fixture.build_context(&[0], 99);
    let mut builder = TrajectoryBuilder::new(context, Capabilities::SINGLE_AGENT, AxisValues::default());
    for (speaker, max_tokens) in [(1, 1), (0, 0)] {
        let result = block_on(builder.generate_turn(speaker, max_tokens));
        assert!(matches!(result, Err(EngineError::Protocol(_))), "{result:?}");
    }
}
