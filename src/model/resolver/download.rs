//! Plans a download from the Hub, so that a model that cannot run is rejected before its weights are transferred.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::conversion_cache::CacheEntry;
use super::{ResolveError, checkpoint, validate_header};
use crate::gguf::{FileError, Gguf, WeightsFile};
use crate::hub::{Hub, HubError, RemoteFile, Repo};
use crate::tokenizer::read_checkpoint_metadata;
use crate::util::Progress;

/// The first request for a header would transfer all of a smaller file.
const MIN_INSPECTED_BYTES: u64 = 64 << 10;

pub(super) struct Download {
    repo: Repo,
    /// The weight files, in order; never empty for a GGUF model.
    paths: Vec<String>,
    /// For a checkpoint, the directory of its files and the destination of its conversion.
    conversion: Option<(PathBuf, CacheEntry)>,
    /// A lower bound on the size of the loaded weights; 0 if it is unknown.
    weight_bytes: u64,
}

impl Download {
    /// Validates the headers of all `parts` with range requests.
    pub fn plan_gguf(
        hub: &Hub,
        repo: Repo,
        files: &[RemoteFile],
        parts: Vec<String>,
    ) -> Result<Self, ResolveError> {
        if hub.open_remote_file(&repo, &parts[0]).is_some()
            && let Some(path) = parts.iter().find(|path| !checkpoint::contains_file(files, path))
        {
            return Err(HubError::FileNotFound { repo, path: path.clone() }.into());
        }
        let is_inspected = sum_sizes(files, &parts) > MIN_INSPECTED_BYTES;
        let weight_bytes = match is_inspected.then(|| inspect_gguf(hub, &repo, &parts)) {
            Some(Ok(byte_count)) => byte_count,
            Some(Err(error @ (FileError::Unsupported { .. } | FileError::Corrupted { .. }))) => {
                return Err(error.into());
            }
            // The download reports a network or access error, and needs no range requests.
            _ => 0,
        };
        Ok(Self { repo, paths: parts, conversion: None, weight_bytes })
    }

    /// Downloads and validates all files of the checkpoint but its weights.
    pub fn plan_checkpoint(
        hub: &Hub,
        repo: Repo,
        files: &[RemoteFile],
        cache_entry: CacheEntry,
        progress: &dyn Progress,
    ) -> Result<Self, ResolveError> {
        let fetch_file = |path: &str| Ok(hub.fetch_file(&repo, path, progress)?);
        let (directory, paths) = checkpoint::fetch_metadata_files(&repo, files, fetch_file)?;
        if paths.iter().any(|path| hub.find_cached_file(&repo, path).is_none()) {
            read_checkpoint_metadata(&directory)?;
        }
        let weight_count = checkpoint::estimate_weight_count(&directory, sum_sizes(files, &paths));
        let weight_bytes = cache_entry.quantization.estimate_bytes(weight_count);
        Ok(Self { repo, paths, conversion: Some((directory, cache_entry)), weight_bytes })
    }

    /// Returns the path of the GGUF file, or of its first part.
    pub fn fetch_model(&self, hub: &Hub, progress: &dyn Progress) -> Result<PathBuf, ResolveError> {
        let local_paths = self.paths.iter().map(|path| hub.fetch_file(&self.repo, path, progress));
        let mut local_paths = local_paths.collect::<Result<Vec<_>, _>>()?;
        match &self.conversion {
            Some((directory, cache_entry)) => cache_entry.get_or_convert(directory, progress),
            None => Ok(local_paths.swap_remove(0)),
        }
    }
}

/// Returns the size of the model's tensors.
fn inspect_gguf(hub: &Hub, repo: &Repo, parts: &[String]) -> Result<u64, FileError> {
    let get_display_path = |part: &str| PathBuf::from(format!("hf.co/{}/{part}", repo.id()));
    let open_part = |path: &Path| {
        let part = parts.iter().find(|part| get_display_path(part) == path);
        let reader = part.and_then(|part| hub.open_remote_file(repo, part));
        let reader = reader.ok_or_else(|| FileError::NotFound { path: path.into() })?;
        Ok(WeightsFile::from_reader(path, reader.byte_size(), move |offset, buffer| {
            reader.read_at(offset, buffer)
        }))
    };
    let gguf = Gguf::open_with(&get_display_path(&parts[0]), open_part)?;
    validate_header(&gguf)?;
    Ok(gguf.total_tensor_bytes())
}

fn sum_sizes(files: &[RemoteFile], paths: &[String]) -> u64 {
    files.iter().filter(|file| paths.contains(&file.path)).fold(0, |sum, file| sum.saturating_add(file.size))
}

/// Fails if `downloads` together exceed `available_memory` in bytes, or the free space of the cache directories.
pub(super) fn check_capacity<'a>(
    downloads: impl Iterator<Item = &'a Download>,
    hub: &Hub,
    available_memory: impl FnOnce() -> Option<u64>,
) -> Result<(), ResolveError> {
    // Keyed by file, because two specs may select the same one.
    let (mut models, mut writes) = (BTreeMap::new(), BTreeMap::new());
    for Download { repo, paths, conversion, weight_bytes } in downloads {
        let output_path = conversion.as_ref().map(|(_, cache_entry)| cache_entry.path.as_path());
        models.insert((repo.id(), paths, output_path), *weight_bytes);
        writes.extend(output_path.map(|path| (path.to_owned(), (path, *weight_bytes))));
        for path in paths {
            let byte_count = hub.count_missing_bytes(repo, path).unwrap_or(0);
            writes.insert(Path::new(repo.id()).join(path), (hub.cache_directory(), byte_count));
        }
    }
    let required_bytes = models.values().copied().fold(0, u64::saturating_add);
    if required_bytes > 0
        && let Some(available_bytes) =
            available_memory().filter(|&available_bytes| available_bytes < required_bytes)
    {
        let names = models.keys().map(|&(id, ..)| id.to_owned()).collect();
        return Err(ResolveError::InsufficientMemory { names, required_bytes, available_bytes });
    }
    check_free_space(writes.into_values())
}

/// `writes` are (path, byte count) pairs. A path need not exist yet.
pub(super) fn check_free_space<'a>(
    writes: impl Iterator<Item = (&'a Path, u64)>,
) -> Result<(), ResolveError> {
    // File systems are identified by their total size, which is 0 for some network mounts that report nothing.
    let mut bytes_by_file_system = BTreeMap::<u64, u64>::new();
    for (path, byte_count) in writes {
        let Some(directory) = path.ancestors().find(|directory| directory.is_dir()) else { continue };
        let Some(stats) = fs4::statvfs(directory).ok().filter(|stats| stats.total_space() > 0) else {
            continue;
        };
        let required_bytes = bytes_by_file_system.entry(stats.total_space()).or_default();
        *required_bytes = required_bytes.saturating_add(byte_count);
        if *required_bytes > stats.available_space() {
            return Err(ResolveError::InsufficientDiskSpace {
                directory: directory.into(),
                required_bytes: *required_bytes,
                available_bytes: stats.available_space(),
            });
        }
    }
    Ok(())
}
