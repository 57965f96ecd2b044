//! Reads run directories and grades responses. Neither needs a model.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use rrmaj::results::Summary;
use rrmaj::{Error, Machine};
use serde::Serialize;

use crate::job::Job;

pub fn encode_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("results have only string keys")
}

#[pyclass(frozen, module = "rrmaj._rrmaj")]
pub struct Run(Arc<rrmaj::Run>);

impl Run {
    /// Returns the run, and the JSON of `[manifest, summary, cells]`.
    pub fn from_summary(run: rrmaj::Run, summary: &Summary) -> (Self, String) {
        let overview = encode_json(&(run.get_manifest(), summary, summary.to_rows()));
        (Self(Arc::new(run)), overview)
    }

    fn start_reading<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        &self,
        py: Python<'_>,
        job: &Job,
        read: impl FnOnce(&rrmaj::Run) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<()> {
        let run = Arc::clone(&self.0);
        job.start(py, Machine::default().resolve_thread_count(), move |_| read(&run))
    }
}

#[pymethods]
impl Run {
    /// The job's result is that of [`Self::from_summary`].
    #[staticmethod]
    fn start_loading(py: Python<'_>, job: &Job, directory: PathBuf) -> PyResult<()> {
        job.start(py, Machine::default().resolve_thread_count(), move |_| {
            let run = rrmaj::Run::open(directory)?;
            let summary = run.summarize()?;
            Ok(Self::from_summary(run, &summary))
        })
    }

    /// Merges `directories` into `output` and writes its report. The job's result is the path of the report.
    #[staticmethod]
    fn start_merging(py: Python<'_>, job: &Job, directories: Vec<PathBuf>, output: PathBuf) -> PyResult<()> {
        job.start(py, Machine::default().resolve_thread_count(), move |_| {
            let runs = directories.iter().map(rrmaj::Run::open).collect::<Result<Vec<_>, _>>()?;
            rrmaj::Run::merge(runs, output)?.write_report()
        })
    }

    /// The result of this and the next two jobs is a list of JSON objects.
    fn start_reading_questions(&self, py: Python<'_>, job: &Job) -> PyResult<()> {
        self.start_reading(py, job, |run| Ok(Vec::from_iter(run.get_questions().iter().map(encode_json))))
    }

    fn start_reading_answers(&self, py: Python<'_>, job: &Job) -> PyResult<()> {
        self.start_reading(py, job, |run| {
            let mut rows = Vec::new();
            run.for_each_answer(|row| rows.push(encode_json(&row))).map(|()| rows)
        })
    }

    fn start_reading_trajectories(&self, py: Python<'_>, job: &Job) -> PyResult<()> {
        self.start_reading(py, job, |run| {
            let mut rows = Vec::new();
            run.for_each_record(|record| rows.push(encode_json(&record))).map(|()| rows)
        })
    }

    /// The job's result is the path of the report.
    fn start_writing_report(&self, py: Python<'_>, job: &Job) -> PyResult<()> {
        self.start_reading(py, job, rrmaj::Run::write_report)
    }
}

/// The job's result is the graded JSON Lines.
#[pyfunction]
pub fn start_grading(py: Python<'_>, job: &Job, lines: String) -> PyResult<()> {
    job.start(py, 1, move |_| rrmaj::grade_lines(&lines))
}
