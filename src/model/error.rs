//! Errors from converting a model and from loading it onto a device.

use std::io;
use std::path::{Path, PathBuf};

use crate::backend::DeviceError;
use crate::gguf::FileError;
use crate::util::{ErrorKind, format_path};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot write the converted model: {0}. Check the free disk space of the cache directory")]
    Write(io::Error),
    #[error("the conversion was cancelled")]
    Cancelled,
    #[error("cannot load {}: {cause}", format_path(path))]
    Device { path: PathBuf, cause: DeviceError },
}

impl ModelError {
    /// Wraps an error from loading the model at `path` onto a device.
    pub fn from_device(path: &Path, cause: DeviceError) -> Self {
        match cause {
            DeviceError::Io(cause) => FileError::from_io(path, cause).into(),
            cause => Self::Device { path: path.into(), cause },
        }
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => error.kind(),
            Self::Write(_) => ErrorKind::Io,
            Self::Cancelled => ErrorKind::Interrupted,
            Self::Device { cause, .. } => cause.kind(),
        }
    }
}
