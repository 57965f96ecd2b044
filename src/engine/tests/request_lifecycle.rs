//! Validation, cancellation and failure of requests.

use std::ops::ControlFlow;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::{join, join_all};

use super::test_engine::{LaunchedStep, TestEngineOptions, run_to_completion, start_default_engine};
use super::workload::{GenerationTask, create_random_tokens};
use crate::backend::DeviceError;
use crate::engine::{Engine, EngineError, ModelClient, OutputMode, SamplerOutput, SamplerTask, Sequence};

fn create_task(index: usize) -> GenerationTask {
    GenerationTask::new(create_random_tokens(1, 30), index, 20)
}

/// Runs `task` on an engine with four pages, and returns its error.
fn get_validation_error(task: GenerationTask) -> EngineError {
    let engine = TestEngineOptions { page_count: 4, ..Default::default() }.start();
    run_to_completion(&engine, task.run_in_new_group(&engine)).unwrap_err()
}

#[test]
fn request_larger_than_cache_is_rejected() {
    let error = get_validation_error(GenerationTask::new(vec![9; 40], 0, 9));
    assert!(matches!(error, EngineError::CacheTooSmall { .. }), "{error:?}");
}

#[test]
fn request_longer_than_context_is_rejected() {
    let error = get_validation_error(GenerationTask::new(vec![9], 0, 4096));
    assert!(matches!(error, EngineError::ContextTooLong { tokens: 4097, limit: 4096 }), "{error:?}");
}

#[test]
fn empty_prompt_is_rejected() {
    let error = get_validation_error(GenerationTask::new(Vec::new(), 0, 1));
    assert!(matches!(error, EngineError::EmptyArgument(_)), "{error:?}");
}

#[test]
fn out_of_range_token_is_rejected() {
    let error = get_validation_error(GenerationTask::new(vec![9, 50_000], 0, 1));
    assert!(matches!(error, EngineError::TokenOutOfRange { token: 50_000, .. }), "{error:?}");
}

#[test]
fn unknown_model_is_rejected() {
    let error = get_validation_error(GenerationTask { prompts: vec![(2, vec![9])], index: 0, max_tokens: 1 });
    assert!(matches!(error, EngineError::UnknownModel { model: 2, model_count: 2 }), "{error:?}");
}

#[test]
fn hidden_state_of_no_tokens_is_rejected() {
    let engine = start_default_engine();
    let result = run_to_completion(&engine, async {
        let sequence = Sequence { model: 0, prompt: &[9], completion: &[] };
        engine.open_group(0, 0).await.create_client(0).compute_mean_hidden_state(sequence, &[]).await
    });
    assert!(matches!(result, Err(EngineError::EmptyArgument(_))), "{result:?}");
}

#[test]
fn dropped_request_is_not_scheduled_again() {
    let (engine, dropped_task, other_task) = (start_default_engine(), create_task(0), create_task(1));
    run_to_completion(&engine, async {
        let (group, sequences) = (engine.open_group(0, 0).await, dropped_task.build_sequences(&[]));
        let client = group.create_client(0);
        let take_three_tokens =
            client.generate_stream(dropped_task.build_request(&sequences)).take(3).count();
        join(take_three_tokens, other_task.run_in_chunks(&group, usize::MAX)).await.1.unwrap();
    });
    let stats = engine.get_stats();
    assert_eq!(stats.steps, 20);
    assert_eq!(stats.sampled_tokens, 20 + 3);
}

#[test]
fn aborted_request_ends_with_an_error() {
    let (engine, task) = (start_default_engine(), create_task(0));
    let remaining_items: Vec<_> = run_to_completion(&engine, async {
        let (client, sequences) = (engine.open_group(0, 0).await.create_client(0), task.build_sequences(&[]));
        let request = task.build_request(&sequences);
        let mut responses = engine.submit_request(client.owner(), request, OutputMode::Incremental).unwrap();
        responses.next().await;
        engine.abort_request(responses.request_id());
        responses.collect().await
    });
    assert!(matches!(remaining_items[..], [Err(EngineError::Interrupted)]), "{remaining_items:?}");
    assert_eq!(engine.get_stats().steps, 1);
}

#[test]
fn abort_during_a_step_preserves_requests_that_share_its_sample() {
    let task = create_task(0);
    let (launch_sender, launches) = std::sync::mpsc::channel();
    let (resume_sender, resumes) = std::sync::mpsc::channel::<()>();
    // The first step stays in flight until `resume_sender` is dropped.
    let engine = TestEngineOptions::default().start_with_hook(move |_| {
        launch_sender.send(()).unwrap();
        resumes.recv().unwrap_err();
        Ok(())
    });
    let client = futures::executor::block_on(engine.open_group(0, 0)).create_client(0);
    let sequences = task.build_sequences(&[]);
    let submit_request =
        || engine.submit_request(client.owner(), task.build_request(&sequences), OutputMode::Final).unwrap();
    let aborted = submit_request();
    launches.recv().unwrap();
    let mut surviving = submit_request();
    drop(aborted);
    drop(resume_sender);
    assert_eq!(
        futures::executor::block_on(surviving.next()).unwrap().unwrap(),
        task.compute_expected_output()
    );
    assert_eq!(engine.get_stats().sampled_tokens, 20);
}

#[test]
fn interrupted_caller_leaves_the_engine_usable() {
    let (engine, task) = (start_default_engine(), GenerationTask::new(create_random_tokens(1, 300), 0, 20));
    let result = engine.block_on(task.run_in_new_group(&engine), || ControlFlow::Break(()));
    assert!(matches!(result, Err(EngineError::Interrupted)), "{result:?}");
    assert_eq!(
        run_to_completion(&engine, task.run_in_new_group(&engine)).unwrap(),
        task.compute_expected_output()
    );
}

#[test]
fn non_finite_logits_fail_only_their_request() {
    let tasks = [0, 1, 2].map(create_task);
    let failing_key = tasks[1].get_rng_key().at(3);
    let engine = TestEngineOptions::default().start_with_hook(move |step| {
        for (task, result) in step.tasks.iter().zip(&mut step.output.samples) {
            if matches!(task, SamplerTask::Sample { rng_key, .. } if *rng_key == failing_key) {
                *result = SamplerOutput::NonFinite;
            }
        }
        Ok(())
    });
    let results =
        run_to_completion(&engine, join_all(tasks.iter().map(|task| task.run_in_new_group(&engine))));
    assert!(matches!(results[1], Err(EngineError::NotANumber)), "{:?}", results[1]);
    for index in [0, 2] {
        assert_eq!(*results[index].as_ref().unwrap(), tasks[index].compute_expected_output());
    }
}

#[test]
fn non_finite_hidden_state_fails_only_its_request() {
    let engine = TestEngineOptions::default().start_with_hook(|step| {
        step.output.hidden_states[0].fill(f32::NAN);
        Ok(())
    });
    let results = run_to_completion(&engine, async {
        let client = engine.open_group(0, 0).await.create_client(0);
        let create_sequence = |model| Sequence { model, prompt: &[9], completion: &[] };
        join_all([0, 1].map(|model| client.compute_mean_hidden_state(create_sequence(model), &[20, 21])))
            .await
    });
    assert!(matches!(results[..], [Err(EngineError::NotANumber), Ok(_)]), "{results:?}");
}

/// Runs tasks on two threads, one with a foreign executor, and a third task after both have returned. `on_step`
/// must stop the engine. Returns the cause that each caller receives.
fn collect_failures(
    on_step: fn(LaunchedStep) -> Result<(), DeviceError>,
) -> [std::sync::Arc<EngineError>; 3] {
    let engine = TestEngineOptions::default().start_with_hook(on_step);
    let run_task = |engine: &Engine| {
        engine.block_on(create_task(0).run_in_new_group(engine), || ControlFlow::Continue(())).flatten()
    };
    let (first, second) = thread::scope(|scope| {
        let foreign_thread =
            scope.spawn(|| futures::executor::block_on(create_task(1).run_in_new_group(&engine)));
        (run_task(&engine), foreign_thread.join().unwrap())
    });
    [first, second, run_task(&engine)].map(|result| match result {
        Err(EngineError::Stopped(cause)) => cause,
        result => panic!("expected a stopped engine, got {result:?}"),
    })
}

#[test]
fn device_failure_reaches_every_caller() {
    for cause in collect_failures(|_| Err(std::io::Error::other("injected failure").into())) {
        assert!(matches!(*cause, EngineError::Device(_)), "{cause:?}");
    }
}

#[test]
fn engine_thread_panic_reaches_every_caller() {
    for cause in collect_failures(|_| panic!("injected panic")) {
        assert!(matches!(*cause, EngineError::Panicked(_)), "{cause:?}");
    }
}

#[test]
fn continuously_woken_future_can_be_interrupted() {
    let engine = start_default_engine();
    // Without the deadline, a failure would hang the test.
    let deadline = Instant::now() + Duration::from_secs(60);
    let future = std::future::poll_fn(|context| {
        context.waker().wake_by_ref();
        if Instant::now() < deadline { Poll::Pending } else { Poll::Ready(()) }
    });
    let result = engine.block_on(future, || ControlFlow::Break(()));
    assert!(matches!(result, Err(EngineError::Interrupted)), "{result:?}");
}
