//! The channels that carry one request's output from the scheduler to its caller.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::channel::{mpsc, oneshot};
use futures::{FutureExt, Stream, StreamExt};

use super::{Engine, EngineError, RequestId};

/// When a request's output is sent to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputMode {
    /// After every step that produces some.
    Incremental,
    /// All at once, when the request finishes.
    Final,
}

/// Sending never blocks, so a slow caller cannot stall the engine thread. It fails only when the receiver has
/// been dropped, which aborts the request, so the result is ignored.
pub struct ResponseSender<T> {
    /// `None` for [`OutputMode::Final`], and after the final output.
    partial_outputs: Option<mpsc::UnboundedSender<T>>,
    final_output: Option<oneshot::Sender<Result<T, EngineError>>>,
}

pub struct ResponseReceiver<T> {
    partial_outputs: Option<mpsc::UnboundedReceiver<T>>,
    final_output: oneshot::Receiver<Result<T, EngineError>>,
}

pub fn create_response_channel<T>(output_mode: OutputMode) -> (ResponseSender<T>, ResponseReceiver<T>) {
    let (partial_sender, partial_receiver) =
        (output_mode == OutputMode::Incremental).then(mpsc::unbounded).unzip();
    let (final_sender, final_receiver) = oneshot::channel();
    (
        ResponseSender { partial_outputs: partial_sender, final_output: Some(final_sender) },
        ResponseReceiver { partial_outputs: partial_receiver, final_output: final_receiver },
    )
}

impl<T> ResponseSender<T> {
    pub fn is_incremental(&self) -> bool {
        self.partial_outputs.is_some()
    }

    pub fn send_partial(&self, output: T) {
        if let Some(sender) = &self.partial_outputs {
            let _ = sender.unbounded_send(output);
        }
    }

    pub fn send_final(&mut self, result: Result<T, EngineError>) {
        self.partial_outputs = None;
        if let Some(sender) = self.final_output.take() {
            let _ = sender.send(result);
        }
    }
}

/// The output of a submitted request: at least one item, of which only the last can be an error. Dropping the
/// stream before its last item aborts the request.
pub struct ResponseStream<T> {
    engine: Engine,
    request_id: RequestId,
    receiver: ResponseReceiver<T>,
    is_finished: bool,
}

impl<T> ResponseStream<T> {
    pub(super) fn new(engine: Engine, request_id: RequestId, receiver: ResponseReceiver<T>) -> Self {
        Self { engine, request_id, receiver, is_finished: false }
    }

    pub fn request_id(&self) -> RequestId {
        self.request_id
    }

    /// Waits for the only item of a request that sends no partial output.
    pub(super) async fn receive_final(mut self) -> Result<T, EngineError> {
        self.next().await.expect("a response stream has at least one item")
    }
}

impl<T> Stream for ResponseStream<T> {
    type Item = Result<T, EngineError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if self.is_finished {
            return Poll::Ready(None);
        }
        if let Some(partial_outputs) = &mut self.receiver.partial_outputs
            && let Some(output) = ready!(partial_outputs.poll_next_unpin(context))
        {
            return Poll::Ready(Some(Ok(output)));
        }
        self.receiver.partial_outputs = None;
        // The sender is dropped without a result only with the scheduler, when the engine stops.
        let result = ready!(self.receiver.final_output.poll_unpin(context))
            .unwrap_or_else(|_| Err(self.engine.get_failure().unwrap_or(EngineError::Interrupted)));
        self.is_finished = true;
        Poll::Ready(Some(result))
    }
}

impl<T> Drop for ResponseStream<T> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.engine.abort_request(self.request_id());
        }
    }
}
