//! The state that the engine thread and its callers share. The lock is never held while a model runs.

use std::sync::{Arc, Condvar, LockResult, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::executor::CallerRegistry;
use super::scheduler::Scheduler;
use super::{EngineError, EngineStats};

pub struct EngineState {
    /// Replaced by the cause when the engine stops. Dropping the scheduler closes every request's channel.
    pub scheduler: Result<Scheduler, Arc<EngineError>>,
    pub callers: CallerRegistry,
    /// No group is admitted while this returns false.
    pub admission_gate: Box<dyn Fn() -> bool + Send>,
    pub stats: EngineStats,
    /// Whether the engine thread is waiting without a timeout, and must be notified of new work.
    is_sleeping: bool,
}

pub struct SharedState {
    state: Mutex<EngineState>,
    /// Only the engine thread waits on this.
    wakeup: Condvar,
}

impl EngineState {
    pub fn get_scheduler(&mut self) -> Result<&mut Scheduler, EngineError> {
        self.scheduler.as_mut().map_err(|cause| EngineError::Stopped(Arc::clone(cause)))
    }

    fn stop_engine(&mut self, cause: EngineError) {
        self.scheduler = Err(Arc::new(cause));
        self.callers.wake_all();
    }
}

impl SharedState {
    pub fn new(scheduler: Scheduler) -> Self {
        let state = EngineState {
            scheduler: Ok(scheduler),
            callers: CallerRegistry::default(),
            admission_gate: Box::new(|| true),
            stats: EngineStats::default(),
            is_sleeping: false,
        };
        Self { state: Mutex::new(state), wakeup: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, EngineState> {
        self.recover_from_poison(self.state.lock())
    }

    /// Applies `update` and wakes the engine thread if it is sleeping. Fails if the engine has stopped.
    pub fn update_scheduler<T>(&self, update: impl FnOnce(&mut Scheduler) -> T) -> Result<T, EngineError> {
        let mut state = self.lock();
        let result = update(state.get_scheduler()?);
        if std::mem::take(&mut state.is_sleeping) {
            self.notify_engine_thread();
        }
        Ok(result)
    }

    /// Ends the engine thread, and fails all pending and future requests with `cause`.
    pub fn stop_engine(&self, cause: EngineError) {
        self.lock().stop_engine(cause);
        self.notify_engine_thread();
    }

    pub fn notify_engine_thread(&self) {
        self.wakeup.notify_one();
    }

    /// Releases the lock until a notification arrives or `timeout` elapses.
    pub fn wait_for_notification<'a>(
        &self,
        mut state: MutexGuard<'a, EngineState>,
        timeout: Option<Duration>,
    ) -> MutexGuard<'a, EngineState> {
        state.is_sleeping = timeout.is_none();
        let result = match timeout {
            None => self.wakeup.wait(state),
            Some(timeout) => match self.wakeup.wait_timeout(state, timeout) {
                Ok((state, _)) => Ok(state),
                Err(poisoned) => Err(PoisonError::new(poisoned.into_inner().0)),
            },
        };
        let mut state = self.recover_from_poison(result);
        state.is_sleeping = false;
        state
    }

    /// A panic under the lock may have left the scheduler inconsistent, so it stops the engine.
    fn recover_from_poison<'a>(
        &self,
        result: LockResult<MutexGuard<'a, EngineState>>,
    ) -> MutexGuard<'a, EngineState> {
        result.unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            state.stop_engine(EngineError::Panicked("the scheduler lock is poisoned".into()));
            self.state.clear_poison();
            self.notify_engine_thread();
            state
        })
    }
}
