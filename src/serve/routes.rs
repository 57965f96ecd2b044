//! The routes, the state that they share, and the access checks before them.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::sync::Semaphore;

use super::HttpOptions;
use super::access::AccessPolicy;
use super::completion::{MAX_BODY_BYTES, handle_completion};
use super::error::ApiError;
use super::metrics::{self, Metrics};
use super::request::Endpoint;
use super::response::get_unix_seconds;
use crate::api::Lab;
use crate::config::Protocol;
use crate::openai::{ModelCard, ModelList};
use crate::util::quote_value;

/// The only path that needs no API key.
const HEALTH_PATH: &str = "/health";

pub struct ServerState {
    pub lab: Lab,
    pub options: HttpOptions,
    pub metrics: Metrics,
    /// One permit per request that may be running or queued.
    pub request_permits: Arc<Semaphore>,
    access: AccessPolicy,
    protocols: Vec<Protocol>,
    start_time: u64,
}

impl ServerState {
    pub fn new(lab: Lab, access: AccessPolicy, options: HttpOptions, protocols: Vec<Protocol>) -> Self {
        let request_permits = Arc::new(Semaphore::new(options.max_requests));
        let (metrics, start_time) = (Metrics::new(), get_unix_seconds());
        Self { lab, options, metrics, request_permits, access, protocols, start_time }
    }

    /// `model` is matched exactly and never parsed, because a protocol's settings can name a file.
    pub fn find_protocol(&self, model: &str) -> Result<&Protocol, ApiError> {
        self.protocols.iter().find(|protocol| protocol.get_name() == model).ok_or_else(|| {
            let names = Vec::from_iter(self.protocols.iter().map(Protocol::get_name)).join(", ");
            let message = format!("the model {} does not exist; use one of {names}", quote_value(model));
            ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
        })
    }

    fn build_model_card<'a>(&self, protocol: &'a Protocol) -> ModelCard<'a> {
        ModelCard { id: protocol.get_name(), object: "model", created: self.start_time, owned_by: "rrmaj" }
    }
}

pub fn build_router(state: Arc<ServerState>) -> Router {
    let create_handler =
        |endpoint| post(move |State(state), request: Request| handle_completion(state, endpoint, request));
    let unknown_path =
        "unknown path; use /v1/chat/completions, /v1/completions, /v1/models, /health or /metrics";
    let unknown_method = "this path does not support the method; use POST for completions, and GET otherwise";
    Router::new()
        .route("/v1/chat/completions", create_handler(Endpoint::Chat))
        .route("/v1/completions", create_handler(Endpoint::Text))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{model}", get(get_model))
        .route(HEALTH_PATH, get(check_health))
        .route("/metrics", get(get_metrics))
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, unknown_path))
        .method_not_allowed_fallback(async move || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, unknown_method)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(Arc::clone(&state), guard_request))
        .with_state(state)
}

async fn guard_request(State(state): State<Arc<ServerState>>, request: Request, next: Next) -> Response {
    let response = match state.access.check_source(request.headers()) {
        Ok(allowed_origin) => {
            let mut response = authorize_request(&state, request, next).await.into_response();
            let headers = response.headers_mut();
            headers.extend(allowed_origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
            headers.insert(header::VARY, HeaderValue::from_static("origin"));
            response
        }
        Err(error) => error.into_response(),
    };
    state.metrics.record_response(response.status());
    response
}

async fn authorize_request(state: &ServerState, request: Request, next: Next) -> Result<Response, ApiError> {
    // A CORS preflight request has no credentials.
    if request.method() == Method::OPTIONS {
        let mut response = StatusCode::NO_CONTENT.into_response();
        let names = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        response.headers_mut().extend(names.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
        return Ok(response);
    }
    if request.uri().path() != HEALTH_PATH {
        state.access.check_api_key(request.headers())?;
    }
    Ok(next.run(request).await)
}

async fn list_models(State(state): State<Arc<ServerState>>) -> Response {
    let data = state.protocols.iter().map(|protocol| state.build_model_card(protocol)).collect();
    Json(ModelList { object: "list", data }).into_response()
}

async fn get_model(
    State(state): State<Arc<ServerState>>,
    Path(model): Path<String>,
) -> Result<Response, ApiError> {
    Ok(Json(state.build_model_card(state.find_protocol(&model)?)).into_response())
}

async fn check_health(State(state): State<Arc<ServerState>>) -> Result<Response, ApiError> {
    let message = "the engine has stopped after a device failure; the next request restarts it";
    state.lab.get_engine_status().ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))?;
    Ok(Json(serde_json::json!({ "status": "ok" })).into_response())
}

async fn get_metrics(State(state): State<Arc<ServerState>>) -> Result<Response, ApiError> {
    let active_requests = state.options.max_requests - state.request_permits.available_permits();
    let text = state.metrics.encode_text(active_requests, state.lab.get_engine_status().unwrap_or_default());
    let text = text.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}
