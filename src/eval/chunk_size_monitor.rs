//! Warns early in a sweep when a chunk size K exceeds the completion length, which makes its cells equal MAJ.

use super::Status;
use crate::store::Manifest;

/// The number of finished trajectories at which the check runs, unless half of the sweep is fewer.
const SAMPLE_SIZE: usize = 200;

#[derive(Default)]
pub struct ChunkSizeMonitor {
    max_token_count: usize,
}

impl ChunkSizeMonitor {
    /// Records a trajectory of `token_count` tokens that `status` already includes, and returns any warning.
    pub fn record_trajectory(
        &mut self,
        token_count: usize,
        status: Status,
        manifest: &Manifest,
    ) -> Option<String> {
        self.max_token_count = self.max_token_count.max(token_count);
        if status.done != SAMPLE_SIZE.min(status.total / 2) {
            return None;
        }
        // The shortest completions finish first, so K must exceed the longest so far by a factor of two.
        let threshold = (2 * self.max_token_count).min(manifest.settings.max_tokens);
        let chunk_sizes = manifest.cells.iter().filter_map(|cell| cell.chunk);
        let chunk_size = chunk_sizes.filter(|&chunk_size| chunk_size >= threshold).min()?;
        Some(format!(
            "the first {} completions have at most {} tokens, so K = {chunk_size} and above will nearly equal MAJ",
            status.done, self.max_token_count
        ))
    }
}
