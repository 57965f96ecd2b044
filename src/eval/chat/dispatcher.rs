//! The thread that runs all chats of a lab.
//!
//! To the engine it is one caller of `Engine::block_on`, so a step costs one thread handoff for any number of
//! chats. Events go through unbounded channels, so a slow consumer delays no other chat.

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::executor::block_on;
use futures::future::{self, AbortHandle, AbortRegistration, Abortable, Either};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt};

use super::{ChatEvent, PreparedChat};
use crate::engine::EngineError;
use crate::error::Error;
use crate::remote::ModelRouter;
use crate::tokenizer::Message;

/// How long no chat must arrive before the last one's history is prefilled. A client that sends independent
/// requests one after another therefore never waits for it.
const IDLE_DELAY: Duration = Duration::from_millis(50);

/// Starts its thread with the first chat. Dropping it interrupts all chats and joins the thread.
#[derive(Default)]
pub struct ChatDispatcher(Mutex<Option<(UnboundedSender<ChatJob>, JoinHandle<()>)>>);

/// The events of one chat: it ends with [`ChatEvent::Finished`] or with an error. It can be polled on any
/// executor, and generation does not wait for it. Dropping it cancels the chat.
#[derive(Debug)]
pub struct ChatStream {
    /// `None` after the last item.
    events: Option<UnboundedReceiver<Result<ChatEvent, Error>>>,
    abort_handle: AbortHandle,
}

struct ChatJob {
    chat: PreparedChat,
    router: Arc<ModelRouter>,
    events: UnboundedSender<Result<ChatEvent, Error>>,
    abort_registration: AbortRegistration,
}

/// A finished chat, and its conversation including the response.
type History = (PreparedChat, Vec<Message>);

impl ChatDispatcher {
    /// Fails if the KV cache of `router` is too small for `chat`.
    pub fn submit_chat(&self, chat: PreparedChat, router: Arc<ModelRouter>) -> Result<ChatStream, Error> {
        if !chat.setup.models.files.is_empty() {
            router.engine().check_capacity(&chat.largest_request)?;
        }
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (job_sender, _) = match &mut *slot {
            Some(worker) => worker,
            None => {
                let (sender, receiver) = mpsc::unbounded();
                let spawned = thread::Builder::new().name("rrmaj-chat".into()).spawn(|| run_jobs(receiver));
                slot.insert((sender, spawned.map_err(EngineError::ThreadSpawn)?))
            }
        };
        let ((events, receiver), (abort_handle, abort_registration)) =
            (mpsc::unbounded(), AbortHandle::new_pair());
        // If the thread has ended, the job is dropped, which the stream reports.
        let _ = job_sender.unbounded_send(ChatJob { chat, router, events, abort_registration });
        Ok(ChatStream { events: Some(receiver), abort_handle })
    }
}

impl Drop for ChatDispatcher {
    fn drop(&mut self) {
        if let Some((sender, join_handle)) = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            drop(sender);
            // Each job catches its own panics, so joining has no error to report.
            let _ = join_handle.join();
        }
    }
}

impl Stream for ChatStream {
    type Item = Result<ChatEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let Some(events) = &mut self.events else { return Poll::Ready(None) };
        let item = ready!(events.poll_next_unpin(context)).unwrap_or(Err(EngineError::Interrupted.into()));
        if matches!(item, Ok(ChatEvent::Finished(_)) | Err(_)) {
            self.events = None;
        }
        Poll::Ready(Some(item))
    }
}

impl Drop for ChatStream {
    fn drop(&mut self) {
        self.abort_handle.abort();
    }
}

impl ChatJob {
    /// Returns `None` if the chat failed, was cancelled or has no next turn.
    async fn run_chat(self) -> Option<History> {
        let Self { chat, router, events, abort_registration } = self;
        // Sending fails only after the stream was dropped, which aborts the chat.
        let send_event = |event| drop(events.unbounded_send(Ok(event)));
        let generation = AssertUnwindSafe(chat.generate_response(&router, &send_event)).catch_unwind();
        let result = Abortable::new(generation, abort_registration).await.ok()?;
        let result = result.unwrap_or_else(|payload| Err(EngineError::from_panic(&*payload).into()));
        let messages = result.as_ref().ok().and_then(|response| chat.build_history(response));
        let _ = events.unbounded_send(result.map(ChatEvent::Finished));
        Some((chat, messages?))
    }
}

/// Runs until `jobs` is closed. It has no router while it waits, so that a question can replace the router.
fn run_jobs(mut jobs: UnboundedReceiver<ChatJob>) {
    let mut next_job = None;
    while let Some(job) = next_job.take().or_else(|| block_on(jobs.next())) {
        let router = Arc::clone(&job.router);
        let mut running = FuturesUnordered::from_iter([job.run_chat()]);
        let mut last_history = None;
        let run_until_idle = future::poll_fn(|context| {
            while let Poll::Ready(job) = jobs.poll_next_unpin(context) {
                let Some(job) = job else { return Poll::Ready(None) };
                running.push(job.run_chat());
            }
            while let Some(history) = ready!(running.poll_next_unpin(context)) {
                last_history = history;
            }
            Poll::Ready(last_history.take())
        });
        match router.engine().block_on(run_until_idle, || ControlFlow::Continue(())) {
            Ok(history) => {
                next_job = history.and_then(|history| prefill_while_idle(&router, history, &mut jobs))
            }
            // The engine has stopped, and each chat reports the cause.
            Err(_) => drop(block_on(running.count())),
        }
    }
}

/// Prefills the history for its next turn. Returns the job that interrupted this, if one did.
fn prefill_while_idle(
    router: &ModelRouter,
    (chat, messages): History,
    jobs: &mut UnboundedReceiver<ChatJob>,
) -> Option<ChatJob> {
    let deadline = Instant::now() + IDLE_DELAY;
    let check_deadline =
        || if Instant::now() < deadline { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    if let Ok(job) = router.engine().block_on(jobs.next(), check_deadline) {
        return job;
    }
    let prefill_until_job = async {
        // An error, such as a full context, is reported if there is a next turn.
        match future::select(jobs.next(), pin!(chat.prefill_history(router, &messages))).await {
            Either::Left((job, _)) => job,
            Either::Right(_) => None,
        }
    };
    router.engine().block_on(prefill_until_job, || ControlFlow::Continue(())).ok().flatten()
}
