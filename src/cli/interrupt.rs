//! SIGINT handling. Ctrl-C exits immediately, unless a command polls for it to shut down gracefully.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::terminal::print_diagnostic;

/// 128 + SIGINT, by shell convention.
pub const EXIT_CODE: u8 = 130;

static IS_POLLED: AtomicBool = AtomicBool::new(false);
static IS_REQUESTED: AtomicBool = AtomicBool::new(false);
static HAS_CHECKPOINT: AtomicBool = AtomicBool::new(false);

pub fn install_handler() {
    // If registration fails, the default handler kills the process, which a run directory also survives.
    let _ = ctrlc::set_handler(|| {
        if IS_REQUESTED.swap(true, Relaxed) || !IS_POLLED.load(Relaxed) {
            if HAS_CHECKPOINT.load(Relaxed) {
                print_diagnostic("interrupted", "finished work is kept; run the same command to continue");
            }
            std::process::exit(EXIT_CODE.into());
        }
    });
}

/// From now on, only a second Ctrl-C exits immediately.
pub fn start_polling() {
    IS_POLLED.store(true, Relaxed);
}

/// Whether Ctrl-C was pressed. It implies [`start_polling`].
pub fn is_requested() -> bool {
    start_polling();
    IS_REQUESTED.load(Relaxed)
}

/// Forgets a Ctrl-C, and makes the next one exit immediately unless it is polled for.
pub fn reset() {
    IS_POLLED.store(false, Relaxed);
    IS_REQUESTED.store(false, Relaxed);
}

/// From now on, an immediate exit tells the user that the command continues from its checkpoint.
pub fn enable_checkpoint_message() {
    HAS_CHECKPOINT.store(true, Relaxed);
}
