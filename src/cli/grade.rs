//! `rrmaj grade`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use super::input::read_input;
use crate::api::grade_lines;
use crate::error::Error;
use crate::util::escape_json_controls;
use crate::util::fs::MAX_DATA_BYTES;

#[derive(Args)]
pub struct GradeArgs {
    /// JSONL with `text`, `gold` and `kind` (number, choice, math or text), or - for standard input
    file: PathBuf,
}

impl GradeArgs {
    pub fn run(self) -> Result<(), Error> {
        let input = read_input(&self.file, MAX_DATA_BYTES)?;
        Ok(io::stdout().write_all(escape_json_controls(&grade_lines(&input)?).as_bytes())?)
    }
}
