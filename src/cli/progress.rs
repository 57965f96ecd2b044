//! Progress on standard error: a bar on a terminal, and periodic log lines otherwise.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{interrupt, terminal};
use crate::eval::{Observer, Status};
use crate::util::{Progress, sanitize_text};

/// The minimum time between progress lines when standard error is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

fn create_progress_bar(template: &str) -> ProgressBar {
    ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(template).expect("the template is a constant"))
}

fn poll_interrupt() -> ControlFlow<()> {
    if interrupt::is_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// The progress of a download, or of converting or loading a model, in bytes.
pub struct TransferProgress(ProgressBar);

impl TransferProgress {
    pub fn new() -> Self {
        Self(create_progress_bar("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left"))
    }
}

impl Progress for TransferProgress {
    fn start(&self, label: &str, total_bytes: u64) {
        if self.0.is_hidden() {
            terminal::print_diagnostic("preparing", label);
        }
        self.0.reset();
        self.0.set_length(total_bytes);
        self.0.set_message(sanitize_text(label));
    }

    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }

    fn finish(&self) {
        self.0.finish_and_clear();
    }
}

/// The progress of a run, in trajectories or games. As an [`Observer`], it stops the run on Ctrl-C.
pub struct RunProgress {
    bar: ProgressBar,
    last_log_time: Cell<Instant>,
}

impl RunProgress {
    pub fn new() -> Self {
        let bar = create_progress_bar("{wide_bar} {msg}").with_finish(indicatif::ProgressFinish::AndClear);
        bar.set_draw_target(ProgressDrawTarget::stderr_with_hz(4));
        Self { bar, last_log_time: Cell::new(Instant::now()) }
    }

    pub fn update_progress(&self, finished_count: usize, total_count: usize, message: String) {
        if self.bar.is_hidden() && self.last_log_time.get().elapsed() >= LOG_INTERVAL {
            self.last_log_time.set(Instant::now());
            terminal::print_diagnostic("progress", &message);
        }
        self.bar.set_length(total_count as u64);
        self.bar.set_position(finished_count as u64);
        self.bar.set_message(message);
    }

    pub fn update_status(&self, status: Status) {
        let Status { done, total, throughput, .. } = status;
        let mut message = format!("{done}/{total} trajectories");
        if throughput.computed_rows > 0 {
            message += &format!(
                ", {:.0} tokens/s, {} left",
                throughput.tokens_per_s,
                HumanDuration(status.time_left())
            );
        }
        self.update_progress(done, total, message);
    }

    /// Hides the bar for the duration of `write`, so that their output does not interleave.
    pub fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }

    /// Clears the bar, and prints its last message as a diagnostic with `label`.
    pub fn finish(self, label: &str) {
        self.bar.finish_and_clear();
        terminal::print_diagnostic(label, &self.bar.message());
    }
}

impl Observer for RunProgress {
    fn note(&self, warning: &str) {
        self.suspend(|| terminal::print_warnings(&[warning]));
    }

    fn status(&self, status: Status) -> ControlFlow<()> {
        self.update_status(status);
        poll_interrupt()
    }

    /// A [`TransferProgress`] draws the bar meanwhile.
    fn report_loading(&self, _loaded_bytes: u64, _total_bytes: u64) -> ControlFlow<()> {
        poll_interrupt()
    }
}
