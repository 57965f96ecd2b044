//! The cache of converted checkpoints: one directory per source and quantization, with one GGUF file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::ResolveError;
use crate::hub::Repo;
use crate::model::convert::{self, Quantization};
use crate::util::Progress;
use crate::util::fs::get_cache_directory;
use crate::util::lock::FileLock;

const LOCK_FILE: &str = "lock";
/// The name is fixed, so that the next conversion replaces the partial output of a killed process.
const PARTIAL_FILE: &str = "incomplete";

pub(super) struct ConversionCache {
    pub root: PathBuf,
}

impl ConversionCache {
    pub fn from_env() -> Self {
        Self { root: get_cache_directory() }
    }

    /// The cache key omits the commit, so a converted model does not change when its repository is updated.
    pub fn get_repo_entry(&self, repo: &Repo, quantization: Quantization) -> CacheEntry {
        self.get_entry(Path::new(repo.id()), quantization, "")
    }

    /// `directory` must be absolute, so that its key cannot collide with a repository id.
    pub fn get_directory_entry(
        &self,
        directory: &Path,
        quantization: Quantization,
        fingerprint: u64,
    ) -> CacheEntry {
        self.get_entry(directory, quantization, &format!(".{fingerprint:016x}"))
    }

    fn get_entry(&self, origin: &Path, quantization: Quantization, suffix: &str) -> CacheEntry {
        let name: String =
            origin.file_name().unwrap_or_default().to_string_lossy().chars().take(48).collect();
        let key = xxh3_64(origin.as_os_str().as_encoded_bytes());
        let directory = self.root.join("converted").join(format!("{name}-{quantization}-{key:016x}"));
        CacheEntry {
            path: directory
                .join(format!("{name}-{quantization}.v{}{suffix}.gguf", convert::CONVERTER_VERSION)),
            directory,
            quantization,
        }
    }
}

/// The cache location of one converted checkpoint.
pub(super) struct CacheEntry {
    directory: PathBuf,
    pub path: PathBuf,
    pub quantization: Quantization,
}

impl CacheEntry {
    pub fn get_cached_path(&self) -> Option<PathBuf> {
        self.path.is_file().then(|| self.path.clone())
    }

    /// Returns the cached file, converting `checkpoint_directory` first if no process has done so yet.
    pub fn get_or_convert(
        &self,
        checkpoint_directory: &Path,
        progress: &dyn Progress,
    ) -> Result<PathBuf, ResolveError> {
        if let Some(path) = self.get_cached_path() {
            return Ok(path);
        }
        let create_write_error =
            |cause| ResolveError::CacheWrite { directory: self.directory.clone(), cause };
        let lock = FileLock::wait_for(&self.directory.join(LOCK_FILE), "quantizing this model", progress)
            .map_err(create_write_error)?;
        if let Some(path) = self.get_cached_path() {
            return Ok(path);
        }
        let partial_path = self.directory.join(PARTIAL_FILE);
        // Not truncated, because a suspended process that has lost the lock may still have it open.
        let _ = fs::remove_file(&partial_path);
        let mut file = File::create_new(&partial_path).map_err(create_write_error)?;
        let conversion =
            convert::convert_checkpoint(checkpoint_directory, self.quantization, &mut file, progress)
                .map_err(ResolveError::from);
        lock.verify_ownership().map_err(create_write_error)?;
        let result =
            conversion.and_then(|()| self.commit_file(file, &partial_path).map_err(create_write_error));
        if result.is_err() {
            let _ = fs::remove_file(partial_path);
        }
        result.map(|()| self.path.clone())
    }

    /// Atomically renames `partial_path` to the entry's path, and deletes stale conversions.
    fn commit_file(&self, file: File, partial_path: &Path) -> io::Result<()> {
        file.sync_all()?;
        fs::rename(partial_path, &self.path)?;
        for entry in fs::read_dir(&self.directory)?.flatten() {
            if !FileLock::is_lock_file(&entry.file_name().to_string_lossy(), LOCK_FILE)
                && entry.path() != self.path
            {
                // Ignore errors: Windows cannot delete a file that another process has open.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }
}
