//! Reads parts of a Hub file with range requests, so that its header can be inspected before the download.
//! The bytes are neither cached nor verified.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use reqwest::StatusCode;

use super::client::{AttemptError, HubClient, MAX_SILENT_DELAY};
use super::error::NetworkError;
use super::{RemoteFile, Repo};

/// Each sequential request is this many times as long as the previous one, up to [`MAX_READAHEAD_BYTES`].
const READAHEAD_GROWTH: usize = 4;
const MAX_READAHEAD_BYTES: usize = 4 << 20;

pub(crate) struct RangeReader {
    client: Arc<HubClient>,
    repo: Repo,
    commit: String,
    file: RemoteFile,
    /// The file offset and the body of the last response.
    window: Mutex<(u64, Vec<u8>)>,
}

impl RangeReader {
    pub(super) fn new(client: Arc<HubClient>, repo: Repo, commit: String, file: RemoteFile) -> Self {
        Self { client, repo, commit, file, window: Mutex::default() }
    }

    pub fn byte_size(&self) -> u64 {
        self.file.size
    }

    /// Fills `buffer` with the bytes that start at `offset`. They must lie within the file.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (start, bytes) = &mut *self.window.lock().unwrap_or_else(PoisonError::into_inner);
        let (window_end, end) = (*start + bytes.len() as u64, offset + buffer.len() as u64);
        if offset < *start || end > window_end {
            let is_sequential = (*start..=window_end).contains(&offset);
            let readahead =
                if is_sequential { (READAHEAD_GROWTH * bytes.len()).min(MAX_READAHEAD_BYTES) } else { 0 };
            let range = offset..(offset + readahead as u64).min(self.file.size).max(end);
            let fetch_range = || self.fetch_range(range.clone());
            let body = self.client.send_with_retry(&self.repo, MAX_SILENT_DELAY, &(), fetch_range);
            (*start, *bytes) = (offset, body.map_err(io::Error::other)?.ok_or(io::ErrorKind::Unsupported)?);
        }
        buffer.copy_from_slice(&bytes[(offset - *start) as usize..][..buffer.len()]);
        Ok(())
    }

    /// `None` if the server does not support range requests.
    async fn fetch_range(&self, range: Range<u64>) -> Result<Option<Vec<u8>>, AttemptError> {
        let (path, expected_bytes) = (&self.file.path, range.end - range.start);
        let mut response = self.client.request_file(&self.repo, &self.commit, path, Some(range)).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return Ok(None);
        }
        let mut body = Vec::new();
        while (body.len() as u64) < expected_bytes {
            let Ok(Some(chunk)) = response.chunk().await else {
                let received_bytes = body.len() as u64;
                return Err(NetworkError::IncompleteBody {
                    path: path.clone(),
                    received_bytes,
                    expected_bytes,
                }
                .into());
            };
            body.extend_from_slice(&chunk);
        }
        Ok(Some(body))
    }
}
