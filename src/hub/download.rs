//! Resumable, verified download of one blob.
//!
//! The bytes are written to `blobs/HASH.incomplete`, which a later attempt or process resumes. The file is
//! renamed to `blobs/HASH` only when its size and hash match the listing.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use reqwest::StatusCode;

use super::cache::{Blob, RepoCache};
use super::client::{AttemptError, HubClient, MAX_RETRY_AFTER};
use super::error::NetworkError;
use super::{HubError, Repo, digest};
use crate::util::Progress;
use crate::util::fs::create_parent_directory;
use crate::util::lock::FileLock;
use crate::util::sanitize_line;

pub(super) struct BlobDownload<'a> {
    pub client: &'a HubClient,
    pub cache: &'a RepoCache,
    pub repo: &'a Repo,
    pub commit: &'a str,
    /// The file's path in the repository.
    pub path: &'a str,
    pub blob: &'a Blob,
}

/// Reports each byte of a download once, even if an attempt restarts from offset 0.
struct DownloadProgress<'a> {
    progress: &'a dyn Progress,
    label: String,
    total_bytes: u64,
    reported_bytes: AtomicU64,
}

impl DownloadProgress<'_> {
    fn advance_to(&self, byte_offset: u64) {
        let previous_offset = self.reported_bytes.fetch_max(byte_offset, Relaxed);
        if byte_offset > previous_offset {
            self.progress.advance(byte_offset - previous_offset);
        }
    }
}

/// Shows a nested operation in place of the download, and restores the download when that finishes.
impl Progress for DownloadProgress<'_> {
    fn start(&self, label: &str, total_bytes: u64) {
        self.progress.finish();
        self.progress.start(label, total_bytes);
    }

    fn finish(&self) {
        self.start(&self.label, self.total_bytes);
        self.progress.advance(self.reported_bytes.load(Relaxed));
    }

    fn is_cancelled(&self) -> bool {
        self.progress.is_cancelled()
    }
}

impl BlobDownload<'_> {
    /// Downloads the blob under its cache lock, unless another process completes it first.
    pub fn download_to_cache(&self, progress: &dyn Progress) -> Result<(), HubError> {
        let to_cache_error = |source| self.cache.create_write_error(source);
        let label = sanitize_line(self.path);
        let lock = FileLock::wait_for(
            &self.cache.get_lock_path(self.blob),
            &format!("downloading {label}"),
            progress,
        )
        .map_err(to_cache_error)?;
        if self.cache.contains_blob(self.commit, self.path, self.blob) {
            return Ok(());
        }
        let blob_path = self.cache.get_blob_path(self.blob);
        let partial_path = self.cache.get_partial_path(self.blob);
        create_parent_directory(&blob_path).map_err(to_cache_error)?;
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&partial_path)
            .map_err(to_cache_error)?;

        let (label, total_bytes) = (format!("Downloading {label}"), self.blob.size);
        progress.start(&label, total_bytes);
        let download_progress = DownloadProgress { progress, label, total_bytes, reported_bytes: 0.into() };
        let run_attempt = || self.run_attempt(&file, &lock, &download_progress);
        let result = self.client.send_with_retry(self.repo, MAX_RETRY_AFTER, &download_progress, run_attempt);
        progress.finish();
        lock.verify_ownership().map_err(to_cache_error)?;
        if result.is_err() && file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            fs::remove_file(&partial_path).map_err(to_cache_error)?;
        }
        result?;
        file.sync_all().and_then(|()| fs::rename(&partial_path, &blob_path)).map_err(to_cache_error)
    }

    /// Runs [`Self::resume_and_verify`]. A transient error has `made_progress` set if this attempt reached a
    /// higher byte offset than all earlier attempts.
    async fn run_attempt(
        &self,
        file: &File,
        lock: &FileLock,
        progress: &DownloadProgress<'_>,
    ) -> Result<(), AttemptError> {
        let previous_bytes = progress.reported_bytes.load(Relaxed);
        let mut result = self.resume_and_verify(file, lock, progress).await;
        if let Err(AttemptError::Transient { made_progress, .. }) = &mut result {
            *made_progress = progress.reported_bytes.load(Relaxed) > previous_bytes;
        }
        result
    }

    /// Appends the missing bytes to `file` and verifies it. A corrupted `file` is truncated to 0 bytes.
    ///
    /// A process that has lost `lock` writes the same bytes at the same offsets as the new owner, so only truncation
    /// needs to verify the ownership.
    async fn resume_and_verify(
        &self,
        mut file: &File,
        lock: &FileLock,
        progress: &DownloadProgress<'_>,
    ) -> Result<(), AttemptError> {
        let to_cache_error = |source| AttemptError::Permanent(self.cache.create_write_error(source));
        let truncate_file = move || lock.verify_ownership().and_then(|()| file.set_len(0));
        let expected_bytes = self.blob.size;
        let mut received_bytes = file.seek(io::SeekFrom::End(0)).map_err(to_cache_error)?;
        if received_bytes < expected_bytes {
            let byte_range = (received_bytes > 0).then_some(received_bytes..expected_bytes);
            let mut response =
                self.client.request_file(self.repo, self.commit, self.path, byte_range).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                truncate_file().and_then(|()| file.rewind()).map_err(to_cache_error)?;
                received_bytes = 0;
            }
            // A read error or an oversized body ends the loop; the size checks below report both.
            while received_bytes <= expected_bytes
                && let Ok(Some(chunk)) = response.chunk().await
            {
                file.write_all(&chunk).map_err(to_cache_error)?;
                received_bytes += chunk.len() as u64;
                progress.advance_to(received_bytes.min(expected_bytes));
            }
        }
        if received_bytes < expected_bytes {
            return Err(NetworkError::IncompleteBody {
                path: self.path.into(),
                received_bytes,
                expected_bytes,
            }
            .into());
        }
        file.rewind().map_err(to_cache_error)?;
        if received_bytes > expected_bytes || !digest::verify_hash(self.blob, file).map_err(to_cache_error)? {
            truncate_file().map_err(to_cache_error)?;
            return Err(NetworkError::CorruptedBody { path: self.path.into() }.into());
        }
        progress.advance_to(expected_bytes);
        Ok(())
    }
}
