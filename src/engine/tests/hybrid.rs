//! A model with recurrent layers gives the reference's results for any state count, and returns every slot.

use std::sync::mpsc;

use futures::StreamExt;
use futures::future::{join, join_all};

use super::test_engine::{
    HYBRID_MODEL, LARGE_PAGE_COUNT, TestEngineOptions, UNCACHED_DRAFTS, get_cache_usage, run_to_completion,
};
use super::workload::{
    GenerationTask, MIN_PAGE_COUNT, create_forking_tasks, create_random_tokens, run_reference_decoder,
    run_tasks,
};
use crate::backend::{Isa, SamplerOperation, SamplerOutput, SamplerRequest, StateSource};
use crate::engine::{Engine, EngineConfig, EngineError, ModelClient, Sequence};
use crate::tokenizer::Token;

const LARGE_STATE_COUNT: usize = 256;

fn create_options(state_count: usize, config: EngineConfig) -> TestEngineOptions {
    TestEngineOptions { state_count, config, ..Default::default() }
}

fn create_task(prompt: Vec<Token>, index: usize, max_tokens: usize) -> GenerationTask {
    GenerationTask { prompts: vec![(HYBRID_MODEL, prompt)], index, max_tokens }
}

/// Forking tasks in which the hybrid replaces model 1, so that some pool it with an ordinary model.
fn create_mixed_tasks(seed: u64, task_count: usize) -> Vec<GenerationTask> {
    let mut tasks = create_forking_tasks(seed);
    tasks.truncate(task_count);
    for (index, (model, _)) in tasks.iter_mut().flat_map(|task| &mut task.prompts).enumerate() {
        *model = if index % 5 == 0 { 0 } else { HYBRID_MODEL };
    }
    tasks
}

/// Runs `task` in a new group, checks its output, and returns its tokens and the rows that it computed.
fn run_and_count_rows(engine: &Engine, task: &GenerationTask) -> (Vec<Token>, u64) {
    let initial_rows = engine.get_stats().computed_rows;
    let output = run_to_completion(engine, task.run_in_new_group(engine)).unwrap();
    assert_eq!(output, task.compute_expected_output());
    (output.tokens, engine.get_stats().computed_rows - initial_rows)
}

#[test]
fn tokens_are_independent_of_batching_cache_size_state_count_policy_and_isa() {
    // (page_count, state_count, max_rows, max_steps_in_flight, group_size, chunk_size)
    let cases = [
        (LARGE_PAGE_COUNT, LARGE_STATE_COUNT, None, 1, 18, 1),
        (LARGE_PAGE_COUNT, 2, None, 1, 18, 9),
        (LARGE_PAGE_COUNT, 5, Some(8), 2, 3, 5),
        (MIN_PAGE_COUNT, LARGE_STATE_COUNT, Some(8), 2, 18, 99),
        (MIN_PAGE_COUNT, 2, Some(3), 1, 1, 99),
    ];
    for (seed, config) in [(0, EngineConfig::SWEEP), (1, EngineConfig::INTERACTIVE)] {
        let tasks = create_mixed_tasks(seed, 18);
        let expected = Vec::from_iter(tasks.iter().map(GenerationTask::compute_expected_output));
        let mut computed_rows = Vec::new();
        for (case, isa) in cases.into_iter().zip(Isa::available().into_iter().cycle()) {
            let (page_count, state_count, max_rows, max_steps_in_flight, group_size, chunk_size) = case;
            let thread_count = 1 + state_count % 2;
            let options = create_options(state_count, config);
            let engine =
                TestEngineOptions { isa, thread_count, page_count, max_rows, max_steps_in_flight, ..options }
                    .start();
            assert_eq!(run_tasks(&engine, &tasks, group_size, chunk_size), expected, "{case:?}, {config:?}");
            computed_rows.push(engine.get_stats().computed_rows);
        }
        assert!(computed_rows[1] > computed_rows[0], "two states caused no replay");
    }
}

#[test]
fn resumed_completion_matches_reference() {
    let task = create_task(create_random_tokens(1, 30), 0, 20);
    let expected = task.compute_expected_output().tokens;
    let engine = create_options(1, EngineConfig::SWEEP).start();
    let output = run_to_completion(&engine, async {
        let (client, sequences) =
            (engine.open_group(0, 0).await.create_client(0), task.build_sequences(&expected[..7]));
        client.generate(task.build_request(&sequences)).await.unwrap()
    });
    assert_eq!(output.tokens, expected[7..]);
}

#[test]
fn decode_advances_its_state_in_place() {
    let (sender, runs) = mpsc::channel();
    let engine = create_options(LARGE_STATE_COUNT, EngineConfig::SWEEP).start_with_hook(move |step| {
        sender.send(step.batches[HYBRID_MODEL].state_chains.concat()).unwrap();
        Ok(())
    });
    let (tokens, row_count) = run_and_count_rows(&engine, &create_task(create_random_tokens(1, 10), 0, 12));
    assert_eq!((tokens.len(), row_count), (12, 10 + 11));
    let decode_runs = Vec::from_iter(runs.try_iter().skip(1).flatten());
    assert_eq!(decode_runs.len(), 11);
    assert!(decode_runs.iter().all(|run| run.destination.map(StateSource::Slot) == Some(run.source)));
}

#[test]
fn scores_of_cached_nodes_match_reference() {
    let task = create_task(create_random_tokens(3, 70), 0, 3);
    let (tokens, competing_task) = (&task.prompts[0].1, create_task(create_random_tokens(4, 20), 1, 9));
    let reference = run_reference_decoder(HYBRID_MODEL, tokens);
    let ranges = [50..70, 20..21, 5..60, 50..55];
    let expected = ranges.clone().map(|range| {
        let compute_logprob = |index: usize| {
            let (rows, operation) = (
                vec![&reference.logits[index - 1][..]],
                SamplerOperation::Logprob { tokens: &tokens[index..=index] },
            );
            match (SamplerRequest { vocab_size: rows[0].len(), rows, operation })
                .compute_on_host(Isa::available()[0])
            {
                SamplerOutput::Logprob(logprob) => logprob,
                output => panic!("{output:?}"),
            }
        };
        let states = &reference.hidden_states[range.clone()];
        let compute_mean = |index: usize| {
            (states.iter().map(|state| f64::from(state[index])).sum::<f64>() / states.len() as f64) as f32
        };
        (Vec::from_iter(range.map(compute_logprob)), Vec::from_iter((0..states[0].len()).map(compute_mean)))
    });
    for (state_count, max_rows, max_steps_in_flight) in
        [(LARGE_STATE_COUNT, None, 1), (1, Some(7), 1), (3, Some(7), 2)]
    {
        let engine = TestEngineOptions {
            max_rows,
            max_steps_in_flight,
            ..create_options(state_count, EngineConfig::SWEEP)
        }
        .start();
        let actual = run_to_completion(&engine, async {
            let group = engine.open_group(0, 0).await;
            task.run_in_chunks(&group, 3).await.unwrap();
            let requests = ranges.clone().map(async |range| {
                let sequence =
                    Sequence { model: HYBRID_MODEL, prompt: &tokens[..range.start], completion: &[] };
                let (client, scored) = (group.create_transient_client(0), &tokens[range]);
                let (logprobs, mean) = join(
                    client.compute_logprobs(sequence, scored, false),
                    client.compute_mean_hidden_state(sequence, scored),
                )
                .await;
                (logprobs.unwrap(), mean.unwrap())
            });
            join(join_all(requests), competing_task.run_in_chunks(&group, 2)).await.0
        });
        assert_eq!(actual, expected, "{state_count} states");
    }
}

#[test]
fn drafts_save_steps_and_leave_no_snapshots_behind() {
    let task = create_task((10..130).collect(), 0, 40);
    let expected = task.compute_expected_output();
    for state_count in [1, 2, LARGE_STATE_COUNT] {
        let engine = create_options(state_count, UNCACHED_DRAFTS).start();
        let steps = [(); 2].map(|()| {
            run_to_completion(&engine, async {
                let (group, initial_steps) = (engine.open_group(0, 0).await, engine.get_stats().steps);
                assert_eq!(task.run_in_chunks(&group, 99).await.unwrap(), expected);
                // The prompt's checkpoint, and the rows of the last step.
                assert!(get_cache_usage(&engine, HYBRID_MODEL).snapshot_count <= expected.tokens.len() / 2);
                engine.get_stats().steps - initial_steps
            })
        });
        assert_eq!(steps[1] < steps[0], state_count > 1, "{state_count} states: {steps:?}");
    }
}

#[test]
fn cancelled_requests_return_their_slots() {
    let tasks = [0, 1, 2].map(|index| create_task(create_random_tokens(index as u64, 40), index, 30));
    let options = create_options(2, EngineConfig::SWEEP);
    let engine = TestEngineOptions { max_rows: Some(8), max_steps_in_flight: 2, ..options }.start();
    let output = run_to_completion(&engine, async {
        let group = engine.open_group(0, 0).await;
        let sequences = [0, 1].map(|index| tasks[index].build_sequences(&[]));
        let client = group.create_transient_client(0);
        let mut streams =
            [0, 1].map(|index| client.generate_stream(tasks[index].build_request(&sequences[index])));
        // The second request is still prefilling.
        streams[0].next().await.unwrap().unwrap();
        drop(streams);
        tasks[2].run_in_chunks(&group, 99).await.unwrap()
    });
    assert_eq!(output, tasks[2].compute_expected_output());
    assert_eq!(get_cache_usage(&engine, HYBRID_MODEL).snapshot_count, 0);
}

#[test]
fn pooled_request_with_more_sequences_than_states_is_rejected() {
    let engine = create_options(2, EngineConfig::SWEEP).start();
    let prompts = Vec::from_iter((0..3).map(|seed| (HYBRID_MODEL, create_random_tokens(seed, 5))));
    let task = GenerationTask { prompts, index: 0, max_tokens: 1 };
    let result = run_to_completion(&engine, task.run_in_new_group(&engine));
    assert!(matches!(result, Err(EngineError::CacheTooSmall { .. })), "{result:?}");
}

#[test]
fn second_chat_turn_replays_at_most_the_checkpoint_margin() {
    let (prompt, message) = (create_random_tokens(1, 100), create_random_tokens(2, 20));
    let engine = create_options(4, EngineConfig::INTERACTIVE).start();
    let (response, _) = run_and_count_rows(&engine, &create_task(prompt.clone(), 0, 10));
    assert_eq!(response.len(), 10);
    let verbatim_turn = create_task([&prompt[..], &response, &message].concat(), 0, 1);
    assert_eq!(run_and_count_rows(&engine, &verbatim_turn).1, 1 + 20);
    // A template that removes reasoning from the history also changes the last tokens of the first prompt.
    let rewritten_turn = create_task([&prompt[..96], &message].concat(), 0, 1);
    assert_eq!(run_and_count_rows(&engine, &rewritten_turn).1, 12 + 20);
}

#[test]
fn fork_point_is_replayed_once() {
    let (document, engine) =
        (create_random_tokens(1, 100), create_options(8, EngineConfig::INTERACTIVE).start());
    let rows = [2, 3, 4].map(|seed| {
        let prompt = [&document[..], &create_random_tokens(seed, 30)].concat();
        run_and_count_rows(&engine, &create_task(prompt, 0, 1)).1
    });
    assert_eq!(rows, [130, 130, 30]);
}
