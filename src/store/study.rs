//! A study directory: ordinary run directories under `runs/DATASET/TEAM/seed-N`, and the report across them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::files::{find_directory_entry, ignore_not_found};
use super::identity::IdentityDiff;
use super::{Manifest, RunDirectory, StoreError, merge_runs, write_json_file};

/// Marks a directory whose report files may be replaced.
const MARKER_FILE: &str = "study.json";
const RUNS_DIRECTORY: &str = "runs";

pub struct StudyDirectory {
    pub dir: PathBuf,
}

/// A run, with the names under which a report across runs lists it.
pub struct StudyRun {
    pub dataset: String,
    pub team: String,
    pub run: RunDirectory,
}

impl StudyDirectory {
    /// `None` unless `dir` is a study directory.
    pub fn open(dir: &Path) -> Option<Self> {
        dir.join(MARKER_FILE).is_file().then(|| Self { dir: dir.into() })
    }

    /// Accepts a study directory, or an empty or missing one. Writes nothing.
    pub fn check_output(dir: &Path) -> Result<Self, StoreError> {
        // Another process may create the marker at any time, and it does so before any other entry.
        match find_directory_entry(dir)? {
            Some(entry) => {
                Self::open(dir).ok_or_else(|| StoreError::NotStudyDirectory { dir: dir.into(), entry })
            }
            None => Ok(Self { dir: dir.into() }),
        }
    }

    /// Must precede any other write.
    pub fn write_marker(&self) -> Result<(), StoreError> {
        write_json_file(self.dir.join(MARKER_FILE), &json!({ "format": 1 }))
    }

    /// `dataset` and `team` must be valid file names.
    pub fn get_run_path(&self, dataset: &str, team: &str, seed: u64) -> PathBuf {
        self.dir.join(RUNS_DIRECTORY).join(dataset).join(team).join(format!("seed-{seed}"))
    }

    /// Opens every run that has started, sorted by path.
    pub fn list_runs(&self) -> Result<Vec<StudyRun>, StoreError> {
        let mut runs = Vec::new();
        for (dataset, dataset_path) in list_subdirectories(&self.dir.join(RUNS_DIRECTORY))? {
            for (team, team_path) in list_subdirectories(&dataset_path)? {
                for path in list_subdirectories(&team_path)?.into_values() {
                    match RunDirectory::open(path) {
                        Err(StoreError::NoRun { .. }) => {}
                        run => {
                            runs.push(StudyRun { dataset: dataset.clone(), team: team.clone(), run: run? })
                        }
                    }
                }
            }
        }
        Ok(runs)
    }

    /// Merges the runs of `studies` that have the same dataset, team and seed into this directory.
    pub fn merge_studies(&self, studies: &[Self]) -> Result<(), StoreError> {
        let mut runs_by_path = BTreeMap::<_, Vec<_>>::new();
        for study in studies {
            for StudyRun { dataset, team, run } in study.list_runs()? {
                runs_by_path
                    .entry(self.get_run_path(&dataset, &team, run.manifest.settings.seed))
                    .or_default()
                    .push(run);
            }
        }
        self.write_marker()?;
        runs_by_path.into_iter().try_for_each(|(path, runs)| merge_runs(&runs, &path).map(drop))
    }
}

impl Manifest {
    /// Whether the results of the two runs are samples of one experiment, whatever their seeds and questions.
    pub fn is_replicate_of(&self, other: &Self) -> bool {
        let (mut reseeded, mut diff) = (Self { shards: None, ..other.clone() }, IdentityDiff::default());
        reseeded.settings.seed = self.settings.seed;
        diff.compare_manifests(self, &reseeded);
        diff.changes.is_empty()
            && (self.trajectories, self.numerics_version) == (other.trajectories, other.numerics_version)
    }
}

/// By name. A missing `dir` has none.
fn list_subdirectories(dir: &Path) -> Result<BTreeMap<String, PathBuf>, StoreError> {
    let read_entries = || fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>();
    let entries = ignore_not_found(read_entries()).map_err(StoreError::map_io("open", dir))?;
    let directories = entries.into_iter().flatten().filter(|entry| entry.path().is_dir());
    Ok(directories.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect())
}
