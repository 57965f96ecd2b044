//! Merging runs.

use tempfile::tempdir;

use super::*;
use crate::store::files::RECORDS_FILE;

/// Writes two runs under `root` that have one record in common, and returns them with their distinct records.
fn write_overlapping_runs(root: &Path) -> ([RunDirectory; 2], [Record; 3]) {
    let records = [build_record("a", 30, 0), build_record("b", 30, 0), build_record("c", 10, 1)];
    let first = write_run(&root.join("1"), build_manifest(&[30], 1), "ab", &records[..2]);
    let second = write_run(&root.join("2"), build_manifest(&[10, 30], 2), "bc", &records[1..]);
    ([first, second], records)
}

#[test]
fn merge_is_idempotent_union() {
    let root = tempdir().unwrap();
    let ([first, second], records) = write_overlapping_runs(root.path());
    let read_inputs = || [&first, &second].map(|run| read_directory_contents(&run.dir));
    let original_inputs = read_inputs();
    let output_directory = root.path().join("all");
    let mut runs = vec![first.clone(), second.clone(), first.clone()];
    for _ in 0..2 {
        let merged = merge_runs(&runs, &output_directory).unwrap();
        assert_eq!(join_question_ids(&merged), "abc");
        assert_eq!(merged.manifest.trajectories, 2);
        assert_eq!(merged.manifest.cells, [build_cell(10), build_cell(30)]);
        assert_eq!(
            fs::read_to_string(output_directory.join(RECORDS_FILE)).unwrap(),
            String::from_iter(records.iter().map(serialize_record))
        );
        runs.push(merged);
    }
    assert_eq!(read_inputs(), original_inputs);
}

#[test]
fn merge_into_existing_run_keeps_its_records() {
    let root = tempdir().unwrap();
    let ([first, second], records) = write_overlapping_runs(root.path());
    assert_eq!(read_records(&merge_runs(&[second], &first.dir).unwrap()).unwrap(), records);
}

#[test]
fn merge_rejects_conflicting_runs() {
    let root = tempdir().unwrap();
    let run = open_writer(&root.path().join("1")).unwrap().run().clone();
    let (mut other_seed, mut other_gold) = (run.clone(), run.clone());
    other_seed.manifest.settings.seed = 4;
    other_gold.questions[1].gold = Some("5".into());
    let output_directory = root.path().join("all");
    for (other, expected_name) in [(other_seed, "`seed`"), (other_gold, "the gold answer of question \"b\"")]
    {
        assert_input_error!(
            merge_runs(&[run.clone(), other], &output_directory),
            StoreError::MergeConflict { changes, .. } if changes[0].name == expected_name
        );
    }
    assert!(!output_directory.exists());
}
