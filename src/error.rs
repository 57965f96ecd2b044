//! The error type of the public API, which wraps the errors of the lower layers.

use std::io;
use std::path::{Path, PathBuf};

use crate::backend::{CpuError, DeviceError};
use crate::dataset::DataError;
use crate::engine::EngineError;
use crate::gguf::FileError;
use crate::model::ModelError;
use crate::model::embedder::EmbedderError;
use crate::model::resolver::ResolveError;
use crate::prompt::PromptError;
use crate::remote::RemoteError;
use crate::report::ReportError;
use crate::scoring::GradeError;
use crate::store::StoreError;
use crate::tokenizer::TokenizerError;
use crate::util::{ErrorKind, find_parameters, format_path, fs};

/// Any failure of the library. The message gives the cause and a hint, and names parameters in backticks.
///
/// Use [`Error::kind`] and [`Error::parameters`] to handle an error; the message text may change.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An invalid or conflicting configuration, with its message.
    #[error("{0}")]
    Settings(String),
    #[doc(hidden)]
    #[error("cannot read {}: {cause}; check the path and the file", format_path(path))]
    Read { path: PathBuf, cause: io::Error },
    #[doc(hidden)]
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[doc(hidden)]
    #[error(transparent)]
    Source(#[from] ResolveError),
    #[doc(hidden)]
    #[error(transparent)]
    ModelFile(#[from] FileError),
    #[doc(hidden)]
    #[error(transparent)]
    Model(#[from] ModelError),
    #[doc(hidden)]
    #[error(transparent)]
    Embedder(#[from] EmbedderError),
    #[doc(hidden)]
    #[error(transparent)]
    Chat(#[from] TokenizerError),
    #[doc(hidden)]
    #[error(transparent)]
    Cpu(#[from] CpuError),
    #[doc(hidden)]
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[doc(hidden)]
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[doc(hidden)]
    #[error(transparent)]
    Server(#[from] RemoteError),
    #[doc(hidden)]
    #[error(transparent)]
    Data(#[from] DataError),
    #[doc(hidden)]
    #[error(transparent)]
    Prompt(#[from] PromptError),
    #[doc(hidden)]
    #[error(transparent)]
    Grade(#[from] GradeError),
    #[doc(hidden)]
    #[error(transparent)]
    Folder(#[from] StoreError),
    #[doc(hidden)]
    #[error(transparent)]
    Report(#[from] ReportError),
}

impl Error {
    /// The category of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Settings(_) | Self::Cpu(_) | Self::Prompt(_) => ErrorKind::InvalidArgument,
            Self::Read { cause, .. } => ErrorKind::from_path_error(cause),
            Self::Output(_) => ErrorKind::Io,
            Self::Chat(_) => ErrorKind::Unsupported,
            Self::Device(error) => error.kind(),
            Self::Engine(error) => error.kind(),
            Self::Server(error) => error.kind(),
            Self::Source(error) => error.kind(),
            Self::ModelFile(error) => error.kind(),
            Self::Model(error) => error.kind(),
            Self::Embedder(error) => error.kind(),
            Self::Data(error) => error.kind(),
            Self::Grade(error) => error.kind(),
            Self::Folder(error) => error.kind(),
            Self::Report(error) => error.kind(),
        }
    }

    /// The parameters that the message names as the cause or in its hint, such as `max_tokens` or
    /// `cache_mb`, in the message's order and without duplicates.
    pub fn parameters(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        for (_, name) in find_parameters(&self.to_string()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// Whether the caller's input is at fault, rather than the machine or the network.
    pub fn is_bad_input(&self) -> bool {
        self.kind().is_bad_input()
    }

    /// Whether an [`Observer`](crate::results::Observer) stopped the run.
    pub fn is_interrupted(&self) -> bool {
        self.kind() == ErrorKind::Interrupted
    }

    /// Returns [`Error::Settings`] with the result of `format_message` unless `condition` is true.
    pub(crate) fn ensure(condition: bool, format_message: impl FnOnce() -> String) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(Self::Settings(format_message())) }
    }

    /// Reads the team file or template at a user-supplied `path`. A failure counts as bad input.
    pub(crate) fn read_config_file(path: &Path) -> Result<String, Self> {
        Self::decode_input(path, fs::read_file(path, fs::MAX_CONFIG_BYTES))
    }

    /// Parses the TOML file at `path`. A syntax error names it as a `file_kind` file, and ends with `hint`.
    pub(crate) fn read_toml_file<T: serde::de::DeserializeOwned>(
        path: &Path,
        file_kind: &str,
        hint: &str,
    ) -> Result<T, Self> {
        let text = Self::read_config_file(path)?;
        toml::from_str(&text).map_err(|error| {
            // The message omits the line's text, which may contain an API key that was pasted by mistake.
            let error_offset = error.span().map_or(0, |span| span.start);
            let line_number = text.bytes().take(error_offset).filter(|&byte| byte == b'\n').count() + 1;
            // Such as a no-break space or a curly quote, which look like valid syntax.
            let character = text.get(error_offset..).and_then(|rest| rest.chars().next());
            let location = character
                .filter(|character| !character.is_ascii())
                .map_or(String::new(), |character| format!(", at the non-ASCII character {character:?}"));
            Self::Settings(format!(
                "{} is not a {file_kind} file: line {line_number}{location}: {}. {hint}",
                crate::util::format_path(path),
                crate::util::quote_external(error.message().trim_end())
            ))
        })
    }

    /// Decodes the result of reading the input at `path`, and converts its line endings to LF.
    pub(crate) fn decode_input(path: &Path, bytes: io::Result<Vec<u8>>) -> Result<String, Self> {
        match bytes.and_then(|bytes| fs::decode_text(&bytes)) {
            Ok(text) if text.contains('\r') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
            result => result.map_err(|cause| Self::Read { path: path.into(), cause }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thread_start_error_names_its_parameter() {
        let error = CpuError::Threads { threads: 9, source: io::ErrorKind::WouldBlock.into() };
        assert_eq!(Error::from(error).parameters(), ["threads"]);
    }

    #[test]
    fn parameters_exclude_external_text() {
        let text = || String::from("field `seed`");
        let errors: [Error; 5] = [
            StoreError::NoRun { dir: text().into() }.into(),
            FileError::corrupted(Path::new(&text()), text()).into(),
            PromptError::Template { template: text(), cause: text() }.into(),
            RemoteError::MalformedResponse { server: "upstream".into(), message: text() }.into(),
            DataError::Invalid { location: text(), problem: "change `kind`".into() }.into(),
        ];
        let expected: [&[&str]; 5] = [&["output"], &[], &[], &[], &["kind"]];
        for (error, expected) in errors.iter().zip(expected) {
            assert_eq!(error.parameters(), expected, "{error}");
        }
    }
}
