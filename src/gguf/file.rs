//! A weights file with positional reads, so that threads can share it without a lock.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::FileError;

pub const LFS_POINTER_PREFIX: &[u8] = b"version https://git-lfs";

type ReadAt = dyn Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync;

pub struct WeightsFile {
    pub path: PathBuf,
    pub byte_size: u64,
    read_at: Box<ReadAt>,
}

impl fmt::Debug for WeightsFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

impl WeightsFile {
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let convert_io_error = |cause| FileError::from_io(path, cause);
        // Check the file type first: opening a FIFO would block.
        let metadata = path.metadata().map_err(convert_io_error)?;
        if !metadata.is_file() {
            return Err(FileError::unsupported(path, "it is not a regular file"));
        }
        let file = File::open(path).map_err(convert_io_error)?;
        let weights_file = Self::from_reader(path, metadata.len(), move |offset, buffer| {
            read_exact_at(&file, offset, buffer)
        });
        let mut prefix = [0; LFS_POINTER_PREFIX.len()];
        if weights_file.read_at(0, &mut prefix).is_ok() && prefix == LFS_POINTER_PREFIX {
            return Err(FileError::LfsPointer { path: path.into() });
        }
        Ok(weights_file)
    }

    /// A file whose bytes `read_at` provides. `path` only names it.
    pub fn from_reader(
        path: &Path,
        byte_size: u64,
        read_at: impl Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { path: path.into(), byte_size, read_at: Box::new(read_at) }
    }

    /// Fills `buffer` with the bytes that start at `offset`.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        (self.read_at)(offset, buffer)
    }
}

/// Reads a [`WeightsFile`] from its start.
pub(super) struct SequentialReader<'a> {
    file: &'a WeightsFile,
    position: u64,
}

impl<'a> SequentialReader<'a> {
    pub fn new(file: &'a WeightsFile) -> Self {
        Self { file, position: 0 }
    }
}

impl io::Read for SequentialReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = (self.file.byte_size - self.position).min(buffer.len() as u64) as usize;
        self.file.read_at(self.position, &mut buffer[..byte_count])?;
        self.position += byte_count as u64;
        Ok(byte_count)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    let mut bytes_read = 0;
    while bytes_read < buffer.len() {
        let position = offset + bytes_read as u64;
        match std::os::windows::fs::FileExt::seek_read(file, &mut buffer[bytes_read..], position)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            byte_count => bytes_read += byte_count,
        }
    }
    Ok(())
}
