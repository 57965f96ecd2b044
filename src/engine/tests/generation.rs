//! Generated tokens equal the reference's under every configuration, and shared work is computed once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use futures::TryStreamExt;
use futures::future::join_all;

use super::test_engine::{
    LARGE_PAGE_COUNT, TestEngineOptions, assert_no_leaks, run_to_completion, start_default_engine,
};
use super::workload::{
    GenerationTask, MIN_PAGE_COUNT, append_output, create_forking_tasks, create_random_tokens, run_tasks,
};
use crate::backend::Isa;
use crate::engine::{EngineConfig, EngineStats, GenerateOutput, ModelClient};

fn compute_expected_outputs(tasks: &[GenerationTask]) -> Vec<GenerateOutput> {
    tasks.iter().map(GenerationTask::compute_expected_output).collect()
}

#[test]
fn tokens_are_independent_of_batching_threads_cache_size_policy_and_isa() {
    // (thread_count, page_count, group_size, chunk_size)
    let cases = [
        (1, LARGE_PAGE_COUNT, 1, 99),
        (2, LARGE_PAGE_COUNT, 36, 1),
        (3, 40, 4, 7),
        (2, MIN_PAGE_COUNT, 36, 5),
        (1, MIN_PAGE_COUNT, 3, 2),
    ];
    for seed in 0..6 {
        let tasks = create_forking_tasks(seed);
        let expected = compute_expected_outputs(&tasks);
        for config in [EngineConfig::SWEEP, EngineConfig::INTERACTIVE] {
            let mut computed_rows = Vec::new();
            for (case, isa) in cases.into_iter().zip(Isa::available().into_iter().cycle()) {
                let (thread_count, page_count, group_size, chunk_size) = case;
                let engine =
                    TestEngineOptions { isa, thread_count, page_count, config, ..Default::default() }.start();
                let actual = run_tasks(&engine, &tasks, group_size, chunk_size);
                assert_eq!(actual, expected, "seed {seed}, {case:?}, {config:?}");
                computed_rows.push(engine.get_stats().computed_rows);
            }
            assert!(computed_rows[3] > computed_rows[1], "the small cache caused no recomputation");
        }
    }
}

#[test]
fn tokens_are_unchanged_with_two_steps_in_flight_under_eviction() {
    for seed in 0..6 {
        let tasks = create_forking_tasks(seed);
        let expected = compute_expected_outputs(&tasks);
        for config in [EngineConfig::SWEEP, EngineConfig::INTERACTIVE] {
            let mut computed_rows = Vec::new();
            for (page_count, max_rows, group_size) in
                [(LARGE_PAGE_COUNT, 8, 36), (MIN_PAGE_COUNT, 8, 36), (24, 3, 2)]
            {
                let overlap_count = Arc::new(AtomicUsize::new(0));
                let counter = Arc::clone(&overlap_count);
                let max_rows = Some(max_rows);
                let options = TestEngineOptions {
                    page_count,
                    config,
                    max_rows,
                    max_steps_in_flight: 2,
                    ..Default::default()
                };
                let engine = options.start_with_hook(move |step| {
                    counter.fetch_add(usize::from(step.is_overlapped), Ordering::Relaxed);
                    Ok(())
                });
                let actual = run_tasks(&engine, &tasks, group_size, 5);
                assert_eq!(actual, expected, "seed {seed}, {page_count} pages, {config:?}");
                assert_ne!(overlap_count.load(Ordering::Relaxed), 0);
                computed_rows.push(engine.get_stats().computed_rows);
            }
            assert!(computed_rows[1] > computed_rows[0], "the small cache caused no recomputation");
        }
    }
}

#[test]
fn tokens_are_unchanged_when_threads_share_an_engine() {
    let tasks = create_forking_tasks(0);
    let engine =
        TestEngineOptions { page_count: 24, config: EngineConfig::INTERACTIVE, ..Default::default() }.start();
    let run_task = |task: &GenerationTask| {
        let generation = async { task.run_in_chunks(&engine.open_group(0, 0).await, 3).await };
        engine.block_on(generation, || std::ops::ControlFlow::Continue(())).unwrap().unwrap()
    };
    let actual: Vec<_> = thread::scope(|scope| {
        let spawn_worker = |tasks| scope.spawn(move || <[_]>::iter(tasks).map(run_task).collect::<Vec<_>>());
        let threads: Vec<_> = tasks.chunks(6).map(spawn_worker).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(actual, compute_expected_outputs(&tasks));
    assert_no_leaks(&engine);
}

#[test]
fn requests_complete_on_a_foreign_executor() {
    let (engine, task) = (start_default_engine(), GenerationTask::new(create_random_tokens(1, 40), 0, 10));
    assert_eq!(
        futures::executor::block_on(task.run_in_new_group(&engine)).unwrap(),
        task.compute_expected_output()
    );
}

#[test]
fn stream_yields_one_token_per_step() {
    let prompts = vec![(0, create_random_tokens(1, 30)), (1, create_random_tokens(2, 20))];
    let (engine, task) = (start_default_engine(), GenerationTask { prompts, index: 0, max_tokens: 12 });
    let increments: Vec<_> = run_to_completion(&engine, async {
        let (client, sequences) = (engine.open_group(0, 0).await.create_client(0), task.build_sequences(&[]));
        client.generate_stream(task.build_request(&sequences)).try_collect().await.unwrap()
    });
    assert_eq!(increments.len() as u64, engine.get_stats().steps);
    let mut output = GenerateOutput::default();
    increments.into_iter().for_each(|increment| append_output(&mut output, increment));
    assert_eq!(output, task.compute_expected_output());
}

#[test]
fn shared_rows_and_samples_are_computed_once() {
    let prompt = create_random_tokens(1, 300);
    let forked_task = GenerationTask::new([&prompt[..290], &[7, 8, 9]].concat(), 0, 1);
    let other_key_task = GenerationTask::new(prompt.clone(), 1, 1);
    let repeated_task = GenerationTask::new(prompt, 0, 20);
    let engine = start_default_engine();
    let (concurrent_outputs, later_output) = run_to_completion(&engine, async {
        let group = engine.open_group(0, 0).await;
        let runs = [(&repeated_task, 20), (&repeated_task, 3), (&other_key_task, 1), (&forked_task, 1)];
        let runs = runs.map(async |(task, chunk_size)| task.run_in_chunks(&group, chunk_size).await.unwrap());
        (join_all(runs).await, repeated_task.run_in_chunks(&group, 7).await.unwrap())
    });
    assert_eq!(later_output.tokens.len(), 20);
    assert_eq!(concurrent_outputs[0], later_output);
    assert_eq!(concurrent_outputs[1], later_output);
    let EngineStats { computed_rows, sampled_tokens, .. } = engine.get_stats();
    assert_eq!((computed_rows, sampled_tokens), (300 + 3 + 19, 20 + 1 + 1));
}
