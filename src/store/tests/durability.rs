//! Locking, atomic writes, and recovery from crashes and write failures.

use std::io;

use tempfile::tempdir;

use super::*;
use crate::store::files::{LOCK_FILE, MANIFEST_FILE, QUESTIONS_FILE, RECORDS_FILE, TEMP_FILE_PREFIX};
use crate::util::ErrorKind;

#[test]
fn lock_excludes_writers_but_not_readers() {
    let dir = tempdir().unwrap();
    let mut writer = open_writer(dir.path()).unwrap();
    writer.append_record(&build_record("b", 30, 1)).unwrap();
    assert_input_error!(open_writer(dir.path()), StoreError::Locked { .. });
    assert_input_error!(check_output_directory(dir.path()), StoreError::Locked { .. });
    assert_eq!(read_records(&RunDirectory::open(dir.path()).unwrap()).unwrap(), [build_record("b", 30, 1)]);
    drop(writer);
    check_output_directory(dir.path()).unwrap();
}

#[test]
fn truncated_records_file_resumes_to_identical_bytes() {
    let dir = tempdir().unwrap();
    let records = [build_record("a", 30, 0), build_record("b", 30, 1)];
    let run = write_run(dir.path(), build_manifest(&[30], 2), "ab", &records);
    let path = dir.path().join(RECORDS_FILE);
    let complete = fs::read(&path).unwrap();
    for byte_count in 0..=complete.len() {
        fs::write(&path, &complete[..byte_count]).unwrap();
        // A record is complete without its newline.
        let intact_count = (byte_count + 1) / serialize_record(&records[0]).len();
        assert_eq!(read_records(&run).unwrap(), records[..intact_count]);
        write_run(dir.path(), build_manifest(&[30], 2), "ab", &records[intact_count..]);
        assert_eq!(fs::read(&path).unwrap(), complete);
    }
}

#[test]
fn interrupted_creation_is_completed_on_open() {
    let creation_order = [LOCK_FILE, MANIFEST_FILE, QUESTIONS_FILE, RECORDS_FILE];
    for created_count in 1..creation_order.len() {
        let dir = tempdir().unwrap();
        let run = open_writer(dir.path()).unwrap().run().clone();
        for file_name in &creation_order[created_count..] {
            fs::remove_file(dir.path().join(file_name)).unwrap();
        }
        let stale_file = fs::File::create(dir.path().join(format!("{TEMP_FILE_PREFIX}x"))).unwrap();
        stale_file.set_modified(std::time::UNIX_EPOCH).unwrap();
        check_output_directory(dir.path()).unwrap();
        open_writer(dir.path()).unwrap();
        assert_eq!(RunDirectory::open(dir.path()).unwrap(), run);
        assert_eq!(read_directory_contents(dir.path()).len(), creation_order.len());
    }
}

#[test]
fn failed_atomic_write_preserves_existing_file() {
    let dir = tempdir().unwrap();
    let path = dir.path().join(SUMMARY_FILE);
    write_atomically(&path, |writer| writer.write_all(b"complete")).unwrap();
    let result = write_atomically(&path, |writer| {
        writer.write_all(b"partial").and(Err(io::ErrorKind::StorageFull.into()))
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(read_directory_contents(dir.path()), [(path, b"complete".to_vec())].into());
}

#[test]
fn atomic_write_uses_default_permissions() {
    let dir = tempdir().unwrap();
    let (atomic_path, plain_path) = (dir.path().join("atomic"), dir.path().join("plain"));
    write_atomically(&atomic_path, |_| Ok(())).unwrap();
    fs::write(&plain_path, "").unwrap();
    assert_eq!(
        fs::metadata(atomic_path).unwrap().permissions(),
        fs::metadata(plain_path).unwrap().permissions()
    );
}

#[cfg(unix)]
mod child_process {
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// Runs the calling test again in a child process, after the shell commands `shell_setup`. The child
    /// appends records to `dir` until a write fails. It prints each appended trajectory index to stderr,
    /// and then the error in its `Debug` format.
    fn spawn_endless_writer(dir: &Path, shell_setup: &str) -> Child {
        const DIRECTORY_VARIABLE: &str = "RRMAJ_TEST_DIRECTORY";
        if let Some(parent_dir) = std::env::var_os(DIRECTORY_VARIABLE) {
            // This is the child. It exits without unwinding, so it must remove its own temporary directory.
            fs::remove_dir(dir).unwrap();
            let manifest = build_manifest(&[30], 1 << 30);
            let mut writer = RunWriter::open(parent_dir, manifest, build_questions("a")).unwrap();
            let existing_count = read_records(writer.run()).unwrap().len();
            let result = (existing_count..).try_for_each(|index| {
                writer.append_record(&build_record("a", 30, index)).map(|()| eprintln!("{index}"))
            });
            eprintln!("{:?}", result.unwrap_err());
            std::process::exit(0);
        }
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{shell_setup} exec \"$0\" --nocapture --exact \"$1\"")]);
        shell.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
        shell.env(DIRECTORY_VARIABLE, dir).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    }

    #[test]
    fn appended_records_survive_sigkill() {
        let (dir, mut rng) = (tempdir().unwrap(), fastrand::Rng::with_seed(1));
        for _ in 0..5 {
            let mut child = spawn_endless_writer(dir.path(), "");
            let mut stderr_lines = BufReader::new(child.stderr.take().unwrap()).lines();
            let appended_index: usize = stderr_lines.nth(rng.usize(..50)).unwrap().unwrap().parse().unwrap();
            assert_input_error!(check_output_directory(dir.path()), StoreError::Locked { .. });
            child.kill().and_then(|()| child.wait()).unwrap();
            let records = read_records(&RunDirectory::open(dir.path()).unwrap()).unwrap();
            assert!(records.len() > appended_index);
            for (index, record) in records.into_iter().enumerate() {
                assert_eq!(record, build_record("a", 30, index));
            }
        }
    }

    #[test]
    fn write_failure_preserves_earlier_records() {
        let dir = tempdir().unwrap();
        let child = spawn_endless_writer(dir.path(), "trap '' XFSZ; ulimit -f 16;");
        let stderr = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(stderr.contains("kind: FileTooLarge"), "{stderr}");
        let appended_count = stderr.lines().count() - 1;
        assert!(appended_count > 0);
        let expected: String =
            (0..appended_count).map(|index| serialize_record(&build_record("a", 30, index))).collect();
        assert_eq!(fs::read_to_string(dir.path().join(RECORDS_FILE)).unwrap(), expected);
    }
}
