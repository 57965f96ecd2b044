//! Limits the warnings about a failing server to one per minute.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MIN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct WarningThrottle(Mutex<ThrottleState>);

#[derive(Default)]
struct ThrottleState {
    pending_warning: Option<String>,
    last_warning_time: Option<Instant>,
}

impl WarningThrottle {
    /// Stores `warning`, unless another was stored less than [`MIN_INTERVAL`] ago.
    pub fn record_warning(&self, warning: String) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if state.last_warning_time.is_none_or(|time| time.elapsed() >= MIN_INTERVAL) {
            *state =
                ThrottleState { pending_warning: Some(warning), last_warning_time: Some(Instant::now()) };
        }
    }

    pub fn take_warning(&self) -> Option<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).pending_warning.take()
    }
}
