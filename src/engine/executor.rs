//! Runs a caller's future on the caller's thread, in lockstep with the engine thread.
//!
//! A protocol submits its next request as soon as the previous one finishes. If the engine thread scheduled a
//! step before that, the request would miss it and batches would shrink. So the engine thread waits until
//! every woken caller is blocked again. With one caller, this also makes the schedule deterministic.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use slab::Slab;

use super::shared_state::SharedState;
use super::{Engine, EngineError};

/// Maximum interval between `on_progress` calls while no step completes, as with remote models.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long the engine thread waits for a busy caller when there are others, whose requests it delays.
const SHARED_CALLER_TIMEOUT: Duration = Duration::from_millis(5);
/// How long the engine thread waits for a busy caller when there is no other. This bounds the delay of
/// requests polled by other executors.
const SOLE_CALLER_TIMEOUT: Duration = Duration::from_secs(1);

/// It takes no lock, because the scheduler wakes callers while the shared state is locked.
struct ThreadWaker {
    is_woken: AtomicBool,
    thread: Thread,
}

struct Caller {
    waker: Arc<ThreadWaker>,
    is_polling: bool,
    /// When the engine thread first found the caller woken or polling, since it last blocked.
    busy_since: Option<Instant>,
}

/// The threads that are inside [`Engine::block_on`].
#[derive(Default)]
pub struct CallerRegistry(Slab<Caller>);

/// An entry of the [`CallerRegistry`], removed on drop.
struct CallerGuard<'a> {
    shared: &'a SharedState,
    index: usize,
}

impl Engine {
    /// Polls `future` on this thread until it completes. Calls `on_progress` after each step and at least
    /// every 100 ms; if that breaks, drops `future`, which aborts its requests, and returns
    /// [`EngineError::Interrupted`]. Any number of threads may call this at once.
    pub fn block_on<T>(
        &self,
        future: impl Future<Output = T>,
        mut on_progress: impl FnMut() -> ControlFlow<()>,
    ) -> Result<T, EngineError> {
        let thread_waker =
            Arc::new(ThreadWaker { is_woken: AtomicBool::new(true), thread: thread::current() });
        let waker = Waker::from(Arc::clone(&thread_waker));
        // Declared before `future`, so that no step is scheduled before its requests have been aborted.
        let caller = CallerGuard::register(self.get_shared_state(), Arc::clone(&thread_waker));
        let mut future = std::pin::pin!(future);
        let mut reported_steps = self.get_stats().steps;
        let mut next_report_time = Instant::now() + PROGRESS_INTERVAL;
        loop {
            let completed_steps = caller.begin_polling()?;
            let mut is_report_overdue = false;
            while !is_report_overdue && thread_waker.is_woken.swap(false, Ordering::Acquire) {
                if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                    return Ok(output);
                }
                is_report_overdue = Instant::now() >= next_report_time;
            }
            if completed_steps != reported_steps || Instant::now() >= next_report_time {
                if on_progress().is_break() {
                    return Err(EngineError::Interrupted);
                }
                reported_steps = completed_steps;
                next_report_time = Instant::now() + PROGRESS_INTERVAL;
            }
            // The caller has not blocked, so the engine thread's timeout for it must not restart.
            if is_report_overdue && thread_waker.is_woken.load(Ordering::Acquire) {
                continue;
            }
            caller.end_polling();
            if !thread_waker.is_woken.load(Ordering::Acquire) {
                thread::park_timeout(next_report_time.saturating_duration_since(Instant::now()));
            }
        }
    }
}

impl CallerRegistry {
    pub fn wake_all(&self) {
        self.0.iter().for_each(|(_, caller)| caller.waker.wake_by_ref());
    }

    /// How much longer the engine thread should wait before it schedules a step. `None` if every caller is
    /// blocked or has timed out; a caller that stays busy therefore delays the others only once.
    pub fn compute_remaining_wait(&mut self) -> Option<Duration> {
        let timeout = if self.0.len() > 1 { SHARED_CALLER_TIMEOUT } else { SOLE_CALLER_TIMEOUT };
        let now = Instant::now();
        let callers = self.0.iter_mut().map(|(_, caller)| caller);
        callers
            .filter(|caller| caller.is_polling || caller.waker.is_woken.load(Ordering::Acquire))
            .filter_map(|caller| timeout.checked_sub(now - *caller.busy_since.get_or_insert(now)))
            .max()
    }
}

impl<'a> CallerGuard<'a> {
    fn register(shared: &'a SharedState, waker: Arc<ThreadWaker>) -> Self {
        let index = shared.lock().callers.0.insert(Caller { waker, is_polling: true, busy_since: None });
        // A second caller shortens the timeout of a wait in progress.
        shared.notify_engine_thread();
        Self { shared, index }
    }

    /// Returns the number of completed steps. Taking the lock ensures that their whole output is delivered.
    fn begin_polling(&self) -> Result<u64, EngineError> {
        let mut state = self.shared.lock();
        state.get_scheduler()?;
        state.callers.0[self.index].is_polling = true;
        Ok(state.stats.steps)
    }

    fn end_polling(&self) {
        let mut state = self.shared.lock();
        let caller = &mut state.callers.0[self.index];
        caller.is_polling = false;
        caller.busy_since = None;
        drop(state);
        self.shared.notify_engine_thread();
    }
}

impl Drop for CallerGuard<'_> {
    fn drop(&mut self) {
        self.shared.lock().callers.0.remove(self.index);
        self.shared.notify_engine_thread();
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            self.thread.unpark();
        }
    }
}
