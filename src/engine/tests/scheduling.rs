//! Which rows each step contains, and when groups are admitted.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use futures::StreamExt;
use futures::future::join;

use super::test_engine::{LARGE_PAGE_COUNT, TestEngineOptions, run_to_completion, start_default_engine};
use super::workload::{GenerationTask, create_random_tokens, run_tasks};
use crate::engine::{EngineConfig, ModelClient};

/// `count` tasks with unrelated prompts, each on its own client.
fn create_independent_tasks(count: usize, prompt_length: usize, max_tokens: usize) -> Vec<GenerationTask> {
    let create_task =
        |index| GenerationTask::new(create_random_tokens(index as u64, prompt_length), index, max_tokens);
    (0..count).map(create_task).collect()
}

#[test]
fn resubmitted_requests_miss_no_step() {
    let tasks = create_independent_tasks(5, 10, 30);
    let [whole, chunked] = [usize::MAX, 1].map(|chunk_size| {
        let engine = start_default_engine();
        run_tasks(&engine, &tasks, 1, chunk_size);
        engine.get_stats()
    });
    assert_eq!(whole.steps, 30);
    assert_eq!(chunked, whole);
}

#[test]
fn clients_do_not_evict_each_other_at_every_turn() {
    let tasks = create_independent_tasks(5, 100, 60);
    // 13 pages contain one task's 160 tokens and little else.
    let [small_cache_rows, large_cache_rows] = [13, LARGE_PAGE_COUNT].map(|page_count| {
        let engine = TestEngineOptions { page_count, ..Default::default() }.start();
        run_tasks(&engine, &tasks, tasks.len(), 1);
        engine.get_stats().computed_rows
    });
    assert!(small_cache_rows < 2 * large_cache_rows, "{small_cache_rows} and {large_cache_rows} rows");
}

#[test]
fn decode_first_policy_decodes_during_higher_priority_prefill() {
    let decode_task = GenerationTask::new(create_random_tokens(1, 4), 1, 4);
    let prefill_task = GenerationTask::new(create_random_tokens(2, 80), 0, 1);
    let decode_end_steps = [EngineConfig::SWEEP, EngineConfig::INTERACTIVE].map(|config| {
        let engine = TestEngineOptions { config, max_rows: Some(8), ..Default::default() }.start();
        run_to_completion(&engine, async {
            let (group, sequences) = (engine.open_group(0, 0).await, decode_task.build_sequences(&[]));
            let client = group.create_client(decode_task.index);
            let mut increments = client.generate_stream(decode_task.build_request(&sequences));
            increments.next().await;
            let finish_decode = async {
                assert_eq!(increments.count().await, 3);
                engine.get_stats().steps
            };
            join(finish_decode, prefill_task.run_in_chunks(&group, 1)).await.0
        })
    });
    assert_eq!(decode_end_steps, [4 + 80 / 8, 4]);
}

#[test]
fn partial_step_is_not_overlapped() {
    let options = TestEngineOptions { max_steps_in_flight: 2, ..Default::default() };
    let engine = options.start_with_hook(|step| {
        assert!(!step.is_overlapped);
        Ok(())
    });
    run_tasks(&engine, &create_independent_tasks(5, 10, 10), 1, 1);
}

#[test]
fn rows_with_a_common_prefix_are_adjacent() {
    let prefixes = [1, 2].map(|seed| create_random_tokens(seed, 40));
    let create_task = |index: usize| {
        GenerationTask::new([&prefixes[index % 2][..], &[index as u32 + 10]].concat(), index, 4)
    };
    let (sender, first_page_runs) = mpsc::channel();
    let engine = TestEngineOptions::default().start_with_hook(move |step| {
        sender.send(step.batches[0].rows.chunk_by(|a, b| a.pages[0] == b.pages[0]).count()).unwrap();
        Ok(())
    });
    run_tasks(&engine, &(0..8).map(create_task).collect::<Vec<_>>(), 8, 4);
    assert_eq!(first_page_runs.try_iter().collect::<Vec<_>>(), [prefixes.len(); 4]);
}

#[test]
fn closed_admission_gate_delays_groups() {
    let (engine, is_open) = (start_default_engine(), Arc::new(AtomicBool::new(false)));
    let gate = Arc::clone(&is_open);
    engine.set_admission_gate(move || gate.load(Ordering::Relaxed));
    let open_group = async {
        engine.open_group(0, 0).await;
        is_open.load(Ordering::Relaxed)
    };
    let open_gate = || {
        is_open.store(true, Ordering::Relaxed);
        ControlFlow::Continue(())
    };
    assert!(engine.block_on(open_group, open_gate).unwrap());
}
