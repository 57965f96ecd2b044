//! The Prometheus metrics. No label contains text from a request.

use std::fmt;

use axum::http::StatusCode;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::eval::EngineStatus;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    pub cancelled_requests: Counter,
    pub failed_requests: Counter,
    pub prompt_tokens: Counter,
    pub completion_tokens: Counter,
    pub first_token_seconds: Histogram,
    pub request_seconds: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        // From 10 ms to 11 minutes.
        let create_histogram = || Histogram::new(exponential_buckets(0.01, 2.0, 17));
        Self {
            responses: Family::default(),
            cancelled_requests: Counter::default(),
            failed_requests: Counter::default(),
            prompt_tokens: Counter::default(),
            completion_tokens: Counter::default(),
            first_token_seconds: create_histogram(),
            request_seconds: create_histogram(),
        }
    }

    pub fn record_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    /// The text exposition of these metrics and of the arguments.
    pub fn encode_text(&self, active_requests: usize, engine: EngineStatus) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("rrmaj");
        registry.register("http_responses", "Responses by status code", self.responses.clone());
        for (name, help, count) in [
            ("cancelled_requests", "Requests whose client disconnected", self.cancelled_requests.get()),
            ("failed_requests", "Requests whose generation failed", self.failed_requests.get()),
            ("prompt_tokens", "Prompt tokens of finished requests", self.prompt_tokens.get()),
            ("completion_tokens", "Completion tokens of finished requests", self.completion_tokens.get()),
            (
                "computed_rows",
                "Prefilled and decoded tokens, without cached ones",
                engine.stats.computed_rows,
            ),
            ("sampled_tokens", "Sampled tokens, without memoized ones", engine.stats.sampled_tokens),
            ("steps", "Batches run", engine.stats.steps),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        for (name, help, count) in [
            ("active_requests", "Running and queued requests", active_requests),
            ("kv_pages", "KV cache pages of all models", engine.page_count),
            ("kv_referenced_pages", "Pages that a request is using", engine.referenced_page_count),
            (
                "kv_allocated_pages",
                "Referenced pages and those of the prefix cache",
                engine.allocated_page_count,
            ),
        ] {
            registry.register(name, help, ConstGauge::new(count as i64));
        }
        registry.register(
            "first_token_seconds",
            "Time to a request's first text",
            self.first_token_seconds.clone(),
        );
        registry.register("request_seconds", "Duration of finished requests", self.request_seconds.clone());
        let mut output = String::new();
        text::encode(&mut output, &registry)?;
        Ok(output)
    }
}
