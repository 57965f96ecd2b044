//! Streaming the records of `trajectories.jsonl`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use rustc_hash::FxHashMap;

use super::files::{RECORDS_FILE, ignore_not_found};
use super::validator::{RecordError, RecordKey, RecordValidator};
use super::{Record, RunDirectory, StoreError};

/// Maximum length of a line, which bounds the memory for a corrupted file. A response of a million
/// tokens is far shorter.
pub(super) const MAX_LINE_BYTES: usize = 256 << 20;

/// A bit set of record keys: `(question, cell, trajectory / 64)` maps to a mask of 64 trajectories.
#[derive(Default)]
pub(super) struct RecordKeySet(FxHashMap<RecordKey, u64>);

impl RecordKeySet {
    /// Returns whether the key was not yet in the set.
    pub fn insert(&mut self, (question_index, cell_index, trajectory): RecordKey) -> bool {
        let mask = self.0.entry((question_index, cell_index, trajectory / 64)).or_default();
        let bit = 1 << (trajectory % 64);
        std::mem::replace(mask, *mask | bit) & bit == 0
    }
}

/// The end of the last complete record. Only whitespace or a truncated line can follow it.
#[derive(Clone, Copy, Default)]
pub(super) struct RecordsEnd {
    /// In bytes from the start of the file.
    pub offset: u64,
    /// Whether the last record is not terminated by a newline.
    pub lacks_newline: bool,
}

/// Calls `visit` on the first record with each key, in file order. Ignores blank lines, a truncated last
/// line, and records that a concurrent sweep added outside the grid of `run`.
pub(super) fn scan_records(
    run: &RunDirectory,
    mut visit: impl FnMut(Record),
) -> Result<RecordsEnd, StoreError> {
    let path = run.dir.join(RECORDS_FILE);
    let read_error = StoreError::map_io("read", &path);
    let mut records_end = RecordsEnd::default();
    let Some(file) = ignore_not_found(File::open(&path)).map_err(&read_error)? else {
        return Ok(records_end);
    };
    let mut reader = BufReader::with_capacity(1 << 18, file);
    let validator = RecordValidator::new(run);
    let mut latest_validator = None;
    let mut visited_keys = RecordKeySet::default();
    let (mut line, mut offset) = (Vec::new(), 0);
    // A syntax error is reported only if a non-blank line follows; on the last line it is a truncated write.
    let mut deferred_error = None;
    for line_number in 1.. {
        let line_error = |cause| StoreError::CorruptedLine { path: path.clone(), line_number, cause };
        line.clear();
        reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).map_err(&read_error)?;
        offset += line.len() as u64;
        let lacks_newline = !line.ends_with(b"\n");
        if lacks_newline && line.len() == MAX_LINE_BYTES {
            return Err(line_error(RecordError::TooLong { max_mib: MAX_LINE_BYTES >> 20 }));
        }
        let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !json.is_empty() {
            if let Some(error) = deferred_error {
                return Err(error);
            }
            match serde_json::from_slice::<Record>(json) {
                Ok(record) => {
                    records_end = RecordsEnd { offset, lacks_newline };
                    match validator.validate_record(&record) {
                        Ok(key) if visited_keys.insert(key) => visit(record),
                        Err(cause) if !is_in_extended_run(run, &mut latest_validator, &record) => {
                            return Err(line_error(cause));
                        }
                        _ => {}
                    }
                }
                Err(json_error) => {
                    let message = json_error.to_string().replace(" at line 1 ", " at ");
                    let error = line_error(RecordError::InvalidJson(message));
                    if json_error.is_data() {
                        return Err(error);
                    }
                    deferred_error = Some(error);
                }
            }
        }
        if lacks_newline {
            break;
        }
    }
    Ok(records_end)
}

/// Whether `record` is valid for the metadata now on disk, which a sweep may have extended since `run` was
/// read. `cached_validator` avoids reading the metadata again for every such record.
fn is_in_extended_run(
    run: &RunDirectory,
    cached_validator: &mut Option<RecordValidator>,
    record: &Record,
) -> bool {
    let is_valid = |validator: &RecordValidator| validator.validate_record(record).is_ok();
    if cached_validator.as_ref().is_some_and(is_valid) {
        return true;
    }
    *cached_validator = RunDirectory::open(&run.dir).ok().map(|latest| RecordValidator::new(&latest));
    cached_validator.as_ref().is_some_and(is_valid)
}
