//! Questions that a caller supplies as text instead of a file.

use super::table::Table;
use super::{DataError, DataOptions, Dataset, json, select_dataset_questions};

/// Reads `text` with the rules and limits of a JSONL file called `name`.
pub fn read_json_lines(name: &str, text: &str, options: &DataOptions) -> Result<Dataset, DataError> {
    options.validate()?;
    let mut table = Table::default();
    table.file_names.push(name.into());
    table.add_decoded_bytes(text.len())?;
    json::read_table(text, &mut table, options)?;
    let hash = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(text.as_bytes()));
    select_dataset_questions(Dataset::from_table(name.into(), hash, table, options)?, options)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::Hub;
    use crate::util::ErrorKind;

    const ROWS: &str =
        "{\"question\": \"3 + 4?\", \"answer\": 7}\n{\"question\": \"5 + 5?\", \"answer\": null}\n";

    #[test]
    fn text_loads_like_a_file() {
        let (file, options) = (tempfile::NamedTempFile::new().unwrap(), DataOptions::default());
        std::fs::write(&file, ROWS).unwrap();
        let path = file.path().to_str().unwrap();
        let expected = crate::dataset::load_dataset(path, &options, &Hub::from_env(true), &()).unwrap();
        let actual = read_json_lines("rows", ROWS, &options).unwrap();
        assert_eq!(actual.questions, expected.questions);
        assert_eq!((actual.hash, actual.diagnostics), (expected.hash, expected.diagnostics));
    }

    #[test]
    fn routine_diagnostics_are_not_warnings() {
        let diagnostics = read_json_lines("rows", ROWS, &DataOptions::default()).unwrap().diagnostics;
        let warnings = Vec::from_iter(diagnostics.iter().filter(|note| crate::dataset::is_warning(note)));
        assert_eq!(warnings, ["1 of 2 questions have no gold answer"]);
    }

    #[test]
    fn empty_text_is_rejected() {
        let error = read_json_lines("rows", "", &DataOptions::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
}
