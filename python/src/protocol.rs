//! Adapts a Python `async def` to [`TokenProtocol`].
//!
//! Each trajectory's future resumes its coroutine, and performs the request that the coroutine yields. The future
//! blocks while the coroutine runs, so its next request joins the same engine step as a built-in protocol's would.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use rrmaj::protocols::{Capabilities, EngineError, TokenProtocol, TrajectoryBuilder};

use crate::job::JobContext;

/// `(speaker, max_tokens)`. Without a speaker, the team's distributions are pooled.
type GenerationRequest = (Option<usize>, usize);

/// The fields of `rrmaj._protocol.ProtocolSpec`.
#[derive(FromPyObject)]
pub struct ProtocolSpec {
    index: usize,
    name: String,
    settings: BTreeMap<String, String>,
    uses_k: bool,
    uses_pooling: bool,
}

pub struct PythonProtocol {
    spec: ProtocolSpec,
    context: JobContext,
}

impl PythonProtocol {
    pub fn new(spec: ProtocolSpec, context: JobContext) -> Self {
        Self { spec, context }
    }
}

impl TokenProtocol for PythonProtocol {
    fn name(&self) -> &str {
        &self.spec.name
    }

    fn settings(&self) -> BTreeMap<String, String> {
        self.spec.settings.clone()
    }

    fn capabilities(&self) -> Capabilities {
        let capabilities = Capabilities::SINGLE_AGENT.with_turns();
        let capabilities = if self.spec.uses_k { capabilities.with_chunk() } else { capabilities };
        if self.spec.uses_pooling { capabilities.with_pooling() } else { capabilities }
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        let coroutine = Coroutine::start(self, trajectory);
        let mut error_message = None;
        loop {
            let result = match coroutine.resume(trajectory, error_message.take()) {
                Some(Some((Some(speaker), max_tokens))) => {
                    trajectory.generate_turn(speaker, max_tokens).await
                }
                Some(Some((None, max_tokens))) => trajectory.generate_pooled(max_tokens).await,
                Some(None) => return Ok(()),
                // The job is cancelled, so its observer interrupts the call. Returning would store a partial text.
                None => std::future::pending().await,
            };
            match result {
                // An invalid request is raised at its `await`, so that it has the protocol's traceback.
                Err(EngineError::Protocol(message)) => error_message = Some(message),
                result => result?,
            }
        }
    }
}

/// A coroutine that the job's handler owns. Dropping this closes it.
struct Coroutine<'a> {
    id: u64,
    context: &'a JobContext,
}

impl<'a> Coroutine<'a> {
    fn start(protocol: &'a PythonProtocol, trajectory: &TrajectoryBuilder) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, context) = (NEXT_ID.fetch_add(1, Relaxed), &protocol.context);
        let arguments = (
            id,
            protocol.spec.index,
            trajectory.agent_count(),
            trajectory.turn_order().to_vec(),
            trajectory.chunk().ok(),
            trajectory.seed().bits(),
        );
        context.send_callback(move |handler| call_driver(handler, "start_trajectory", arguments).map(drop));
        Self { id, context }
    }

    /// Returns `None` if the job is cancelled, and `Some(None)` if the coroutine has returned.
    fn resume(
        &self,
        trajectory: &TrajectoryBuilder,
        error_message: Option<String>,
    ) -> Option<Option<GenerationRequest>> {
        let text = trajectory.text().to_owned();
        let arguments =
            (self.id, text, trajectory.count_remaining_tokens(), trajectory.is_finished(), error_message);
        self.context
            .run_callback(move |handler| call_driver(handler, "resume_trajectory", arguments)?.extract())
    }
}

impl Drop for Coroutine<'_> {
    fn drop(&mut self) {
        let id = self.id;
        self.context.send_callback(move |handler| call_driver(handler, "close_trajectory", (id,)).map(drop));
    }
}

/// Calls a method of the handler's `rrmaj._protocol.ProtocolDriver`.
fn call_driver<'py>(
    handler: &Bound<'py, PyAny>,
    method_name: &str,
    arguments: impl pyo3::call::PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    handler.getattr("driver")?.call_method1(method_name, arguments)
}
