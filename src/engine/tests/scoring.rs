//! Log-probability and hidden state requests.

use futures::future::{join, join_all};

use super::test_engine::{LARGE_PAGE_COUNT, TestEngineOptions, run_to_completion, start_default_engine};
use super::workload::{GenerationTask, create_random_tokens, run_reference_decoder};
use crate::engine::{Engine, ModelClient, ModelId, Sequence};
use crate::tokenizer::Token;

/// The control tokens of the fixture vocabulary.
const STOP_TOKENS: [Token; 2] = [0, 1];

/// Scores `tokens` and a stop token after each of `prompts`, in shared batches.
fn compute_logprobs(engine: &Engine, prompts: &[&[Token]], tokens: &[Token]) -> Vec<Vec<f32>> {
    run_to_completion(engine, async {
        let client = engine.open_group(0, 0).await.create_client(0);
        let requests = prompts.iter().map(async |prompt| {
            client
                .compute_logprobs(Sequence { model: 0, prompt, completion: &[] }, tokens, true)
                .await
                .unwrap()
        });
        join_all(requests).await
    })
}

#[test]
fn logprobs_match_reference_decoder() {
    let (prompt, tokens) = (create_random_tokens(3, 21), create_random_tokens(4, 300));
    let logits = run_reference_decoder(0, &[&prompt[..], &tokens].concat()).logits;
    let targets = tokens.iter().map(std::slice::from_ref).chain([&STOP_TOKENS[..]]);
    let compute_expected = |(targets, logits): (&[Token], &Vec<f32>)| {
        let target_mass: f64 = targets.iter().map(|&token| f64::from(logits[token as usize]).exp()).sum();
        (target_mass / logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>()).ln()
    };
    let expected: Vec<_> = targets.zip(&logits[prompt.len() - 1..]).map(compute_expected).collect();
    for max_steps_in_flight in [1, 2] {
        let engine = TestEngineOptions { max_steps_in_flight, ..Default::default() }.start();
        let actual = compute_logprobs(&engine, &[&prompt], &tokens).remove(0);
        assert_eq!(actual.len(), expected.len());
        for (index, (&actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert!((f64::from(actual) - expected).abs() < 1e-4, "token {index}: {actual} != {expected}");
        }
    }
}

#[test]
fn logprobs_are_independent_of_another_sequences_private_prompt() {
    let (question, tokens) = (create_random_tokens(3, 21), create_random_tokens(4, 300));
    let [first, second] = [create_random_tokens(5, 6), create_random_tokens(6, 40)].map(|secret| {
        compute_logprobs(&start_default_engine(), &[&[&question[..], &secret].concat(), &question], &tokens)
    });
    assert_ne!(first[0], second[0]);
    assert_eq!(first[1], second[1]);
}

#[test]
fn mean_hidden_states_match_reference_decoder_for_any_batch_and_cache_size() {
    let tokens = create_random_tokens(7, 330);
    // (model, start, end) of the averaged tokens. The first range is longer than a step.
    let ranges = [(0, 20, 330), (0, 37, 38), (1, 16, 70), (0, 37, 90), (0, 37, 90)];
    let expected = ranges.map(|(model, start, end): (ModelId, usize, usize)| {
        let states = &run_reference_decoder(model, &tokens[..end]).hidden_states[start..];
        let compute_mean = |index: usize| {
            states.iter().map(|state| f64::from(state[index])).sum::<f64>() / states.len() as f64
        };
        (0..states[0].len()).map(|index| compute_mean(index) as f32).collect::<Vec<_>>()
    });
    assert_ne!(expected[1], expected[3]);
    let competing_task = GenerationTask::new(create_random_tokens(8, 100), 0, 9);
    // (thread_count, page_count, concurrent_requests, max_steps_in_flight)
    for case in [(1, LARGE_PAGE_COUNT, 1, 1), (2, LARGE_PAGE_COUNT, 5, 1), (3, 22, 5, 1), (1, 22, 5, 2)] {
        let (thread_count, page_count, concurrent_requests, max_steps_in_flight) = case;
        let engine =
            TestEngineOptions { thread_count, page_count, max_steps_in_flight, ..Default::default() }.start();
        let actual = run_to_completion(&engine, async {
            let (group, mut means) = (engine.open_group(0, 0).await, Vec::new());
            for ranges in ranges.chunks(concurrent_requests) {
                let requests = ranges.iter().map(async |&(model, start, end)| {
                    let sequence = Sequence { model, prompt: &tokens[..9], completion: &tokens[9..start] };
                    group
                        .create_client(1)
                        .compute_mean_hidden_state(sequence, &tokens[start..end])
                        .await
                        .unwrap()
                });
                means.extend(join(join_all(requests), competing_task.run_in_chunks(&group, 2)).await.0);
            }
            means
        });
        assert_eq!(actual, expected, "{case:?}");
    }
}

#[test]
fn hidden_state_request_reuses_cached_prompt() {
    let (engine, prompt) = (start_default_engine(), create_random_tokens(2, 100));
    let sequence = Sequence { model: 0, prompt: &prompt, completion: &[] };
    run_to_completion(&engine, async {
        let client = engine.open_group(0, 0).await.create_client(0);
        client.compute_mean_hidden_state(sequence, &[20, 21, 22]).await.unwrap();
        client.compute_mean_hidden_state(sequence, &[20, 30]).await.unwrap();
    });
    assert_eq!(engine.get_stats().computed_rows, 100 + 3 + 2);
}
