//! One repository's directory in the Hugging Face cache: `blobs/HASH` contains a file's bytes,
//! `snapshots/COMMIT/PATH` links to a blob, and `refs/main` contains the current commit.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{HubError, RemoteFile, Repo};
use crate::util::fs::{MAX_DATA_BYTES, create_parent_directory, read_file, read_text_file};
use crate::util::lock::FileLock;

/// rrmaj's only addition to the layout: the last [`Revision`] as JSON. With it, file selection gives the same
/// result offline, and a missing shard is detected.
const LISTING_FILE_NAME: &str = "rrmaj-listing.json";

/// The files of one commit.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Revision {
    pub commit: String,
    pub files: BTreeMap<String, Blob>,
    /// The `configs` field of a dataset's card, or null.
    #[serde(default)]
    pub card_configs: serde_json::Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Blob {
    /// In bytes.
    pub size: u64,
    /// In hexadecimal: the SHA-256 of an LFS file, otherwise the git object id.
    pub hash: String,
}

impl Revision {
    pub fn list_files(&self) -> Vec<RemoteFile> {
        self.files.iter().map(|(path, blob)| RemoteFile { path: path.clone(), size: blob.size }).collect()
    }

    /// Whether the commit, the paths and the hashes are safe to join to the cache directory.
    pub fn has_safe_paths(&self) -> bool {
        is_hex_hash(&self.commit)
            && self.files.iter().all(|(path, blob)| is_safe_relative_path(path) && is_hex_hash(&blob.hash))
    }
}

pub(super) fn is_hex_hash(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_safe_relative_path(path: &str) -> bool {
    !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

pub(super) struct RepoCache {
    directory: PathBuf,
    lock_directory: PathBuf,
}

impl RepoCache {
    pub fn new(root: &Path, repo: &Repo) -> Self {
        let name = format!("{}s--{}", repo.kind.as_str(), repo.id.replace('/', "--"));
        Self { directory: root.join(&name), lock_directory: root.join(".locks").join(name) }
    }

    pub fn create_write_error(&self, source: io::Error) -> HubError {
        HubError::CacheWrite { directory: self.directory.clone(), source }
    }

    fn read_commit(&self) -> Option<String> {
        let text = read_text_file(&self.directory.join("refs/main")).ok()?;
        is_hex_hash(text.trim()).then(|| text.trim().into())
    }

    fn get_snapshot_path(&self, commit: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit)
    }

    pub fn get_blob_path(&self, blob: &Blob) -> PathBuf {
        self.directory.join("blobs").join(&blob.hash)
    }

    /// The file in which a download of `blob` accumulates.
    pub fn get_partial_path(&self, blob: &Blob) -> PathBuf {
        self.get_blob_path(blob).with_extension("incomplete")
    }

    /// The lock file that every Hub client takes while it downloads `blob`.
    pub fn get_lock_path(&self, blob: &Blob) -> PathBuf {
        self.lock_directory.join(format!("{}.lock", blob.hash))
    }

    /// Reads the stored listing. `None` if it is missing or another tool has moved `refs/main` to another
    /// commit.
    pub fn read_revision(&self) -> Option<Revision> {
        let revision: Revision =
            serde_json::from_slice(&read_file(&self.directory.join(LISTING_FILE_NAME), MAX_DATA_BYTES).ok()?)
                .ok()?;
        (revision.commit == self.read_commit()?).then_some(revision)
    }

    /// Returns the snapshot path of `path` if the file exists and has the size in the stored listing, if any.
    pub fn find_file(&self, path: &str) -> Option<PathBuf> {
        let file_path = self.get_snapshot_path(&self.read_commit()?).join(path);
        let listed_size = self.read_revision().and_then(|revision| Some(revision.files.get(path)?.size));
        (is_safe_relative_path(path)
            && listed_size.map_or(file_path.is_file(), |size| has_size(&file_path, size)))
        .then_some(file_path)
    }

    pub fn list_files(&self) -> Vec<RemoteFile> {
        let mut files = Vec::new();
        let mut pending_directories =
            Vec::from_iter(self.read_commit().map(|commit| (self.get_snapshot_path(&commit), String::new())));
        while let Some((directory, prefix)) = pending_directories.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending_directories.push((entry.path(), path + "/"));
                } else if let Ok(target) = fs::metadata(entry.path()) {
                    files.push(RemoteFile { path, size: target.len() });
                }
            }
        }
        files.sort();
        files
    }

    /// Whether `blob` is downloaded. On a file system without links, it is stored only in the snapshot.
    pub fn contains_blob(&self, commit: &str, path: &str, blob: &Blob) -> bool {
        has_size(&self.get_blob_path(blob), blob.size)
            || has_size(&self.get_snapshot_path(commit).join(path), blob.size)
    }

    /// Makes `revision` the current one, and returns the snapshot path of its downloaded file `path`.
    pub fn publish_revision(&self, revision: &Revision, path: &str) -> io::Result<PathBuf> {
        let file_path = self.get_snapshot_path(&revision.commit).join(path);
        let is_current = self.read_commit().as_ref() == Some(&revision.commit)
            && has_size(&file_path, revision.files[path].size);
        if is_current
            && self.read_revision().is_some_and(|stored| stored.card_configs == revision.card_configs)
        {
            return Ok(file_path);
        }
        match self.switch_to_revision(revision) {
            // A read-only cache that already has the file is usable without the stored listing.
            Err(error) if !is_current => Err(error),
            _ => Ok(file_path),
        }
    }

    /// Links every downloaded blob into the snapshot of `revision`, so that files unchanged by a new commit
    /// stay cached, and then updates the listing and `refs/main`.
    fn switch_to_revision(&self, revision: &Revision) -> io::Result<()> {
        let snapshot = self.get_snapshot_path(&revision.commit);
        let lock = FileLock::wait_for(&self.lock_directory.join("rrmaj.lock"), "updating the cache", &())?;
        for (path, blob) in &revision.files {
            let link = snapshot.join(path);
            if has_size(&self.get_blob_path(blob), blob.size) && !has_size(&link, blob.size) {
                create_parent_directory(&link)?;
                if link.symlink_metadata().is_ok() {
                    fs::remove_file(&link)?;
                }
                self.link_blob(blob, &link, path.matches('/').count())?;
            }
        }
        lock.verify_ownership()?;
        self.write_atomically(LISTING_FILE_NAME, &serde_json::to_vec(revision)?)?;
        self.write_atomically("refs/main", revision.commit.as_bytes())
    }

    /// Creates `link`, which is `depth` directories below its snapshot, as a relative symbolic link, so that
    /// the cache can be moved. Falls back to a hard link, and then to moving the blob.
    fn link_blob(&self, blob: &Blob, link: &Path, depth: usize) -> io::Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;
        let target: PathBuf = std::iter::repeat_n("..", depth + 2).chain(["blobs", &blob.hash]).collect();
        symlink(target, link)
            .or_else(|_| fs::hard_link(self.get_blob_path(blob), link))
            .or_else(|_| fs::rename(self.get_blob_path(blob), link))
    }

    /// The caller must have the lock of [`Self::switch_to_revision`], because the temporary file name is
    /// fixed.
    fn write_atomically(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let (temporary_path, path) = (self.directory.join("rrmaj.incomplete"), self.directory.join(name));
        create_parent_directory(&path)?;
        fs::write(&temporary_path, bytes)?;
        fs::rename(temporary_path, path)
    }
}

fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == size)
}
