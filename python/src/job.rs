//! Runs one library call on native threads, while the calling thread runs all of the call's Python code.
//!
//! The calling thread therefore handles Ctrl-C in every phase, a protocol sees its caller's debugger and context
//! variables, and no native thread touches an interpreter that is shutting down.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rrmaj::chat::Delta;
use rrmaj::results::{Observer, Progress, Status};
use rrmaj::{Error, ErrorKind};

use crate::errors::{convert_error, create_exception, format_message};

/// How often each side checks for the other's cancellation or progress while it waits.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The main thread's stack size on Linux, with which the program runs.
const STACK_BYTES: usize = 8 << 20;

type Callback = Box<dyn FnOnce(&Bound<'_, PyAny>) -> PyResult<()> + Send>;
type ResultConverter = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

enum Event {
    /// Takes the handler object of [`Job::handle_events`].
    Callback(Callback),
    Finished(ResultConverter),
}

#[derive(Clone, IntoPyObject)]
pub struct ProgressState {
    label: String,
    /// Whether `done` and `total` count bytes, rather than trajectories.
    is_transfer: bool,
    done: u64,
    /// 0 if unknown.
    total: u64,
    tokens_per_second: f64,
    seconds_left: f64,
}

struct SharedState {
    events: Sender<Event>,
    is_cancelled: AtomicBool,
    progress: Mutex<Option<ProgressState>>,
}

/// The native side of a [`Job`].
#[derive(Clone)]
pub struct JobContext(Arc<SharedState>);

#[pyclass(frozen, module = "rrmaj._rrmaj")]
pub struct Job {
    pub context: JobContext,
    events: Mutex<Receiver<Event>>,
    is_running: AtomicBool,
}

#[pymethods]
impl Job {
    #[new]
    fn new() -> Self {
        let (events, receiver) = mpsc::channel();
        let state = SharedState { events, is_cancelled: false.into(), progress: None.into() };
        Self { context: JobContext(Arc::new(state)), events: receiver.into(), is_running: false.into() }
    }

    /// Runs the job's callbacks on `handler` for up to 50 ms. Returns the job's result, or `None` if it is running.
    fn handle_events(&self, handler: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
        let (py, deadline) = (handler.py(), Instant::now() + POLL_INTERVAL);
        while let Some(event) = py.detach(|| self.receive_event(deadline)) {
            match event {
                Event::Callback(callback) => callback(handler)?,
                Event::Finished(convert_result) => return convert_result(py).map(Some),
            }
        }
        Ok(None)
    }

    /// Cancels the job, and waits for up to 50 ms. Returns whether it has stopped.
    fn cancel(&self, py: Python<'_>) -> bool {
        self.context.0.is_cancelled.store(true, Relaxed);
        let deadline = Instant::now() + POLL_INTERVAL;
        let discard_event = || self.is_running.load(Relaxed).then(|| self.receive_event(deadline))?;
        py.detach(|| std::iter::from_fn(discard_event).for_each(drop));
        !self.is_running.load(Relaxed)
    }

    fn get_progress(&self) -> Option<ProgressState> {
        lock_mutex(&self.context.0.progress).clone()
    }
}

impl Job {
    /// Runs `work` in a new rayon pool, which the library then uses instead of the global one. The global pool would
    /// have no threads in a forked process. All that `work` owns is dropped before the job is reported as finished.
    pub fn start<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        &self,
        py: Python<'_>,
        thread_count: usize,
        work: impl FnOnce(&JobContext) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<()> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(thread_count).stack_size(STACK_BYTES);
        let pool = builder.thread_name(|_| "rrmaj-job".into()).build().map_err(|cause| {
            let message = format!("cannot start {thread_count} threads ({cause}); lower `threads`");
            create_exception(py, ErrorKind::Io, &message, vec!["threads"])
        })?;
        let context = self.context.clone();
        self.is_running.store(true, Relaxed);
        pool.spawn(move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(&context)));
            context.send_event(Event::Finished(Box::new(move |py| match result {
                Ok(Ok(value)) => value.into_py_any(py),
                Ok(Err(error)) => Err(convert_error(py, &error)),
                Err(_) => {
                    let message =
                        "a native thread panicked, as printed on standard error; this is a bug in rrmaj";
                    Err(create_exception(py, ErrorKind::Internal, message, Vec::new()))
                }
            })));
        });
        Ok(())
    }

    fn receive_event(&self, deadline: Instant) -> Option<Event> {
        let timeout = deadline.checked_duration_since(Instant::now())?;
        let event = lock_mutex(&self.events).recv_timeout(timeout).ok()?;
        if matches!(event, Event::Finished(_)) {
            self.is_running.store(false, Relaxed);
        }
        Some(event)
    }
}

impl JobContext {
    /// Queues `callback` for the calling thread.
    pub fn send_callback(&self, callback: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<()> + Send + 'static) {
        self.send_event(Event::Callback(Box::new(callback)));
    }

    /// Blocks until the calling thread has run `callback`. Returns `None` if it raised or the job is cancelled.
    pub fn run_callback<T: Send + 'static>(
        &self,
        callback: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        self.send_callback(move |handler| callback(handler).map(|value| drop(sender.send(value))));
        while !self.is_cancelled() {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Ok(value) => return Some(value),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => self.0.is_cancelled.store(true, Relaxed),
            }
        }
        None
    }

    /// Passes a library message to the handler's method `method_name`.
    pub fn send_message(&self, method_name: &'static str, message: &str) {
        let message = format_message(message);
        self.send_callback(move |handler| handler.call_method1(method_name, (message,)).map(drop));
    }

    pub fn is_same_job(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn send_event(&self, event: Event) {
        // The receiver is gone only if the caller has abandoned a cancelled job.
        let _ = self.0.events.send(event);
    }
}

impl Observer for JobContext {
    fn note(&self, warning: &str) {
        self.send_message("emit_warning", warning);
    }

    fn delta(&self, delta: &Delta) {
        let fields = (delta.choice, delta.agent, delta.text.clone(), delta.is_reasoning, delta.dissent);
        self.send_callback(move |handler| handler.call_method1("emit_delta", fields).map(drop));
    }

    fn status(&self, status: Status) -> ControlFlow<()> {
        // An empty status only polls for an interruption, and must not hide the progress of loading weights.
        if status.total > 0 {
            *lock_mutex(&self.0.progress) = Some(ProgressState {
                label: "Generating".into(),
                is_transfer: false,
                done: status.done as u64,
                total: status.total as u64,
                tokens_per_second: status.throughput.tokens_per_s,
                seconds_left: status.time_left().as_secs_f64(),
            });
        }
        if self.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Progress for JobContext {
    fn start(&self, label: &str, total_bytes: u64) {
        *lock_mutex(&self.0.progress) = Some(ProgressState {
            label: format_message(label),
            is_transfer: true,
            done: 0,
            total: total_bytes,
            tokens_per_second: 0.0,
            seconds_left: 0.0,
        });
    }

    fn advance(&self, bytes: u64) {
        if let Some(progress) = &mut *lock_mutex(&self.0.progress) {
            progress.done += bytes;
        }
    }

    fn finish(&self) {
        *lock_mutex(&self.0.progress) = None;
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Relaxed)
    }
}

/// Ignores poisoning, since no guarded value has an invariant that a panic could break.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
