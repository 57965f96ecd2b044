//! Progress reporting for long operations, independent of any terminal.

/// Receives the progress of downloads and conversions. `()` ignores it.
pub trait Progress: Send + Sync {
    /// Starts an operation of `total_bytes` bytes; 0 means that the size is unknown.
    fn start(&self, _label: &str, _total_bytes: u64) {}
    /// Adds `bytes` to the current operation's progress. May be called from several threads.
    fn advance(&self, _bytes: u64) {}
    /// Ends the current operation, whether it succeeded or failed.
    fn finish(&self) {}
    /// Polled during downloads and conversions, which then fail with
    /// [`ErrorKind::Interrupted`](super::ErrorKind::Interrupted). A later call resumes a partial download.
    fn is_cancelled(&self) -> bool {
        false
    }
}

impl Progress for () {}
