//! The life cycle of a completion request: read, admit, submit, and respond at once or as server-sent events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use super::error::ApiError;
use super::request::{Endpoint, SubmittedRequest, submit_request};
use super::response::{Body, ResponseBuilder};
use super::routes::ServerState;
use crate::error::Error;
use crate::eval::{ChatEvent, ChatResponse, ChatStream, Delta};

pub const MAX_BODY_BYTES: usize = 4 << 20;
/// While a vote or a queue delays the text, comments keep clients and proxies from timing out.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// The chats of one request. Dropping it cancels them, and admits another request.
struct Generation {
    state: Arc<ServerState>,
    /// Each event has the index of its prompt.
    events: SelectAll<BoxStream<'static, (usize, Result<ChatEvent, Error>)>>,
    choices_per_prompt: usize,
    /// By prompt index.
    responses: BTreeMap<usize, ChatResponse>,
    start_time: Instant,
    has_text: bool,
    has_ended: bool,
    _permit: OwnedSemaphorePermit,
}

enum Update {
    /// Its `choice` counts the choices of all prompts.
    Delta(Delta),
    Finished(Vec<ChatResponse>),
}

pub async fn handle_completion(
    state: Arc<ServerState>,
    endpoint: Endpoint,
    request: Request,
) -> Result<Response, ApiError> {
    // Read first, so that a slow client occupies no permit.
    let body = read_body(request, state.options.client_timeout).await?;
    let permit = Arc::clone(&state.request_permits).try_acquire_owned().map_err(|_| {
        let message =
            format!("the server is at its limit of {} requests; retry later", state.options.max_requests);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
    })?;
    let start_time = Instant::now();
    // The task owns the permit, because it continues after a disconnect.
    let submission = tokio::task::spawn_blocking(move || {
        let SubmittedRequest { params, choice_count, streams } = submit_request(&state, endpoint, &body)?;
        Ok::<_, ApiError>((params, Generation::new(state, streams, choice_count, start_time, permit)))
    });
    let (params, mut generation) = submission.await.map_err(|_| {
        ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "preparing the request panicked; this is a bug in rrmaj",
        )
    })??;

    let builder = ResponseBuilder::new(endpoint, params.stream, params.model);
    if params.stream {
        let events = stream_events(generation, builder, params.include_usage);
        return Ok(Sse::new(events)
            .keep_alive(KeepAlive::new().interval(KEEP_ALIVE_INTERVAL))
            .into_response());
    }
    loop {
        if let Update::Finished(responses) = generation.receive_update().await? {
            return Ok(Json(builder.build_whole_body(&responses)).into_response());
        }
    }
}

async fn read_body(request: Request, timeout: Duration) -> Result<Bytes, ApiError> {
    let create_size_error = || {
        let message = format!("the body exceeds the limit of {} MiB; shorten it", MAX_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(create_size_error());
    }
    match tokio::time::timeout(timeout, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(rejection)) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(create_size_error()),
        Ok(Err(rejection)) => Err(ApiError::new(rejection.status(), rejection.body_text())),
        Err(_) => {
            let message = format!("the body did not arrive within {timeout:?}; send it without pauses");
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
        }
    }
}

/// An error after the headers is sent as an event, which OpenAI's clients raise.
fn stream_events(
    generation: Generation,
    builder: ResponseBuilder,
    include_usage: bool,
) -> impl Stream<Item = Result<Event, axum::Error>> {
    let first_events = encode_chunks(builder.build_first_chunks(generation.choices_per_prompt));
    let later_events = stream::unfold(Some((generation, builder)), move |state| async move {
        let (mut generation, builder) = state?;
        Some(match generation.receive_update().await {
            Ok(Update::Delta(delta)) => {
                (encode_chunks(vec![builder.build_delta_chunk(&delta)]), Some((generation, builder)))
            }
            Ok(Update::Finished(responses)) => {
                (encode_chunks(builder.build_last_chunks(&responses, include_usage)), None)
            }
            Err(error) => (vec![Event::default().json_data(error.to_body())], None),
        })
    });
    let last_event = Ok(Event::default().data("[DONE]"));
    stream::iter(first_events).chain(later_events.flat_map(stream::iter)).chain(stream::iter([last_event]))
}

fn encode_chunks(chunks: Vec<Body>) -> Vec<Result<Event, axum::Error>> {
    chunks.into_iter().map(|chunk| Event::default().json_data(chunk)).collect()
}

impl Generation {
    fn new(
        state: Arc<ServerState>,
        streams: Vec<ChatStream>,
        choices_per_prompt: usize,
        start_time: Instant,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let streams = streams.into_iter().enumerate();
        Self {
            state,
            events: streams.map(|(index, events)| events.map(move |event| (index, event)).boxed()).collect(),
            choices_per_prompt,
            responses: BTreeMap::new(),
            start_time,
            has_text: false,
            has_ended: false,
            _permit: permit,
        }
    }

    async fn receive_update(&mut self) -> Result<Update, ApiError> {
        let metrics = &self.state.metrics;
        while let Some((prompt_index, event)) = self.events.next().await {
            match event {
                Ok(ChatEvent::Delta(delta)) => {
                    if !std::mem::replace(&mut self.has_text, true) {
                        metrics.first_token_seconds.observe(self.start_time.elapsed().as_secs_f64());
                    }
                    let choice = prompt_index * self.choices_per_prompt + delta.choice;
                    return Ok(Update::Delta(Delta { choice, ..delta }));
                }
                Ok(ChatEvent::TrajectoryFinished { .. }) => {}
                Ok(ChatEvent::Finished(response)) => {
                    metrics.prompt_tokens.inc_by(response.usage.prompt_tokens as u64);
                    metrics.completion_tokens.inc_by(response.usage.completion_tokens as u64);
                    self.responses.insert(prompt_index, response);
                }
                Err(error) => {
                    self.has_ended = true;
                    metrics.failed_requests.inc();
                    return Err(ApiError::from_generation_error(error));
                }
            }
        }
        self.has_ended = true;
        metrics.request_seconds.observe(self.start_time.elapsed().as_secs_f64());
        Ok(Update::Finished(std::mem::take(&mut self.responses).into_values().collect()))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.has_ended {
            self.state.metrics.cancelled_requests.inc();
        }
    }
}
