//! The engine thread: schedule a step, launch it, wait for it and deliver its output.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::EngineError;
use super::model_runner::ModelRunner;
use super::scheduler_output::SchedulerOutput;
use super::shared_state::SharedState;

/// Stops and joins the thread on drop, so that the models' memory is free afterwards.
pub struct EngineThread {
    pub shared: Arc<SharedState>,
    join_handle: Option<JoinHandle<()>>,
}

impl EngineThread {
    pub fn spawn(mut runner: Box<dyn ModelRunner>, shared: SharedState) -> Result<Self, EngineError> {
        let shared = Arc::new(shared);
        let thread_shared = Arc::clone(&shared);
        let run_engine =
            move || match catch_unwind(AssertUnwindSafe(|| run_steps(&mut *runner, &thread_shared))) {
                Ok(Err(EngineError::Stopped(_))) => {}
                Ok(Err(error)) => thread_shared.stop_engine(error),
                Err(payload) => thread_shared.stop_engine(EngineError::from_panic(&*payload)),
            };
        let join_handle = thread::Builder::new()
            .name("rrmaj-engine".into())
            .spawn(run_engine)
            .map_err(EngineError::ThreadSpawn)?;
        Ok(Self { shared, join_handle: Some(join_handle) })
    }
}

impl Drop for EngineThread {
    fn drop(&mut self) {
        self.shared.stop_engine(EngineError::Interrupted);
        // The thread catches its panics, so joining has no error to report.
        let _ = self.join_handle.take().map(JoinHandle::join);
    }
}

/// Runs until the engine is stopped or the device fails.
fn run_steps(runner: &mut dyn ModelRunner, shared: &SharedState) -> Result<Infallible, EngineError> {
    let max_steps_in_flight = runner.get_max_steps_in_flight();
    let mut steps_in_flight = VecDeque::<SchedulerOutput>::new();
    loop {
        // A step is overlapped only if it is full, because two half-size batches are slower than one.
        let can_launch = steps_in_flight.len() < max_steps_in_flight
            && steps_in_flight.back().is_none_or(|step| step.is_full);
        if can_launch && let Some(step) = schedule_next_step(shared, steps_in_flight.len())? {
            step.launch_step(runner)?;
            steps_in_flight.push_back(step);
        } else if let Some(step) = steps_in_flight.pop_front() {
            let output = runner.wait_for_step()?;
            let mut state = shared.lock();
            let step_stats = state.get_scheduler()?.update_from_output(step, output);
            state.stats += step_stats;
            state.callers.wake_all();
        }
    }
}

/// Waits for the callers to submit their requests, admits groups one at a time, and schedules a step. Sleeps
/// while no request is pending and no step is in flight.
fn schedule_next_step(
    shared: &SharedState,
    steps_in_flight: usize,
) -> Result<Option<SchedulerOutput>, EngineError> {
    let mut state = shared.lock();
    loop {
        let remaining_wait = state.callers.compute_remaining_wait();
        let can_admit = remaining_wait.is_none() && (state.admission_gate)();
        let scheduler = state.get_scheduler()?;
        if can_admit && scheduler.admit_next() {
            continue;
        }
        if remaining_wait.is_none() && (steps_in_flight > 0 || !scheduler.is_idle()) {
            return Ok(scheduler.schedule_step(steps_in_flight));
        }
        state = shared.wait_for_notification(state, remaining_wait);
    }
}
