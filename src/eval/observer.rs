//! Progress reporting for sweeps and single questions.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::Delta;
use crate::engine::EngineStats;
use crate::remote::ModelRouter;
use crate::store::Throughput;

/// The progress of a sweep or a question.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// Trajectories that this call has finished, or skipped because a vote stopped early.
    pub done: usize,
    /// Trajectories that were missing when this call started.
    pub total: usize,
    /// Since this call started. `computed_rows` and `sampled_tokens` include the work of concurrent calls on
    /// the same [`Lab`](crate::Lab).
    pub throughput: Throughput,
    /// The preflight estimate of the final `computed_rows`.
    pub(crate) estimated_rows: usize,
}

impl Status {
    /// The estimated remaining time. Hundreds of trajectories are incomplete at any moment, so the rate of
    /// finished ones is misleading at first; it is blended with the estimated row count until it dominates.
    pub fn time_left(&self) -> Duration {
        /// At the start, the row estimate has the weight of this many finished trajectories.
        const ESTIMATE_WEIGHT: f64 = 600.0;
        let Throughput { computed_rows, seconds, .. } = self.throughput;
        let (done, remaining) = (self.done as f64, (self.total - self.done) as f64);
        let seconds_by_rows =
            seconds * (self.estimated_rows as f64 / computed_rows.max(1) as f64 - 1.0).max(0.0);
        let weight = ESTIMATE_WEIGHT * remaining / self.total.max(1) as f64;
        Duration::try_from_secs_f64((seconds_by_rows * weight + seconds * remaining) / (weight + done))
            .unwrap_or_default()
    }
}

/// Receives the progress and warnings of a sweep, a question or a chat, on the calling thread. `()` ignores them.
pub trait Observer {
    /// A warning that the user should see before the call returns.
    fn note(&self, _note: &str) {}

    /// The next text of a chat.
    fn delta(&self, _delta: &Delta) {}

    /// Called after every engine step, and every 100 ms while waiting for a server. `Break` interrupts the call.
    fn status(&self, _status: Status) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// Called every 100 ms while the weights of local models load. `Break` interrupts the call. By default it calls
    /// [`Self::status`] with an empty status.
    fn report_loading(&self, _loaded_bytes: u64, _total_bytes: u64) -> ControlFlow<()> {
        self.status(Status::default())
    }
}

impl Observer for () {}

/// Passes the pending warnings about servers to `observer`, and then `status`.
pub(crate) fn notify_observer(
    observer: &dyn Observer,
    router: &ModelRouter,
    status: Status,
) -> ControlFlow<()> {
    router.drain_warnings().for_each(|warning| observer.note(&warning));
    observer.status(status)
}

/// Maintains the [`Status`] of one call. The call's concurrent futures share it by reference.
pub(crate) struct StatusTracker {
    status: std::cell::Cell<Status>,
    start_time: Instant,
    initial_stats: EngineStats,
}

impl StatusTracker {
    /// Throughput is measured from now, and relative to `initial_stats`.
    pub fn new(trajectory_count: usize, estimated_rows: usize, initial_stats: EngineStats) -> Self {
        let status = Status { total: trajectory_count, estimated_rows, ..Status::default() };
        Self { status: status.into(), start_time: Instant::now(), initial_stats }
    }

    pub fn get_status(&self) -> Status {
        self.status.get()
    }

    /// Counts `trajectory_count` finished or skipped trajectories with `token_count` tokens in total.
    pub fn add_trajectories(&self, trajectory_count: usize, token_count: usize) {
        let mut status = self.status.get();
        status.done += trajectory_count;
        status.throughput.tokens += token_count as u64;
        self.status.set(status);
    }

    /// Recomputes the throughput from the current `stats`, and returns the new status.
    pub fn update_throughput(&self, stats: EngineStats) -> Status {
        let mut status = self.status.get();
        let (tokens, seconds) = (status.throughput.tokens, self.start_time.elapsed().as_secs_f64());
        status.throughput = Throughput {
            tokens,
            sampled_tokens: stats.sampled_tokens - self.initial_stats.sampled_tokens,
            computed_rows: stats.computed_rows - self.initial_stats.computed_rows,
            seconds,
            tokens_per_s: tokens as f64 / seconds,
        };
        self.status.set(status);
        status
    }
}
