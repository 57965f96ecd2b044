//! Errors from loading a dataset.

use std::io;

use crate::hub::HubError;
use crate::util::{ErrorKind, quote_external, quote_value};

#[derive(Debug, thiserror::Error)]
pub enum DataError {
    /// An option, the source name or a single question is invalid.
    #[error("{0}")]
    Usage(String),
    /// The data is malformed, ambiguous or exceeds a limit. `location` is the file name, with the line or row
    /// if known.
    #[error("{location}: {problem}", location = quote_external(location))]
    Invalid { location: String, problem: String },
    #[error("cannot read {path}: {cause}", path = quote_external(path))]
    Read { path: String, cause: io::Error },
    #[error(
        "the file {name} does not exist, and loading it as a Hub dataset failed: {cause}. A downloaded file can be given instead",
        name = quote_external(name)
    )]
    NeitherFileNorDataset { name: String, cause: Box<HubError> },
    #[error(transparent)]
    Download(Box<HubError>),
}

impl DataError {
    pub fn kind(&self) -> ErrorKind {
        use io::ErrorKind::{InvalidData, NotFound, PermissionDenied};
        match self {
            Self::Usage(_) => ErrorKind::InvalidArgument,
            Self::Invalid { .. } => ErrorKind::InvalidData,
            Self::Read { cause, .. } if matches!(cause.kind(), InvalidData | NotFound | PermissionDenied) => {
                ErrorKind::from_path_error(cause)
            }
            Self::Read { .. } => ErrorKind::Io,
            Self::NeitherFileNorDataset { cause, .. } | Self::Download(cause) => cause.kind(),
        }
    }

    pub(super) fn invalid(location: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { location: location.into(), problem: problem.into() }
    }
}

/// Quotes and joins the first `MAX_VALUES` of `values`, and appends the number omitted.
pub(super) fn quote_values(values: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_VALUES: usize = 64;
    let mut values = values.into_iter();
    let quoted: Vec<_> = values.by_ref().take(MAX_VALUES).map(|value| quote_value(value.as_ref())).collect();
    match values.count() {
        0 => quoted.join(", "),
        omitted_count => format!("{} and {omitted_count} more", quoted.join(", ")),
    }
}
