//! The calls that need models. Each validates its arguments before any model is downloaded.

use std::sync::{Arc, Mutex};
use std::{mem, process};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rrmaj::results::{Observer, Verdict};
use rrmaj::{Error, Questions};

use crate::job::{Job, JobContext, lock_mutex};
use crate::keywords::{Argument, Keywords};
use crate::loaded_lab::LoadedLab;
use crate::results::{Run, encode_json};

/// The dataset name that `run.json` records for rows that were passed as Python objects.
const IN_MEMORY_DATASET_NAME: &str = "in-memory rows";

/// The mutex is locked only with the GIL held and no Python code running, so it is never locked during a `fork`.
#[pyclass(frozen, module = "rrmaj._rrmaj")]
pub struct Lab(Mutex<ProcessLab>);

/// A [`LoadedLab`], and the process in which its threads run.
struct ProcessLab {
    loaded: Arc<LoadedLab>,
    process_id: u32,
}

impl ProcessLab {
    fn new(loaded: LoadedLab) -> Self {
        Self { loaded: Arc::new(loaded), process_id: process::id() }
    }

    /// Replaces `self` with a lab that has the same options and no models, and returns the previous value.
    fn take_models(&mut self) -> Self {
        let LoadedLab { settings, machine, has_adaptive_team, .. } = &*self.loaded;
        let unloaded = LoadedLab::new(settings.clone(), *machine, *has_adaptive_team);
        mem::replace(self, Self::new(unloaded))
    }

    fn is_inherited(&self) -> bool {
        self.process_id != process::id()
    }
}

impl Drop for ProcessLab {
    fn drop(&mut self) {
        // A forked process has none of the threads that the destructor of `loaded` would join.
        if self.is_inherited() {
            mem::forget(Arc::clone(&self.loaded));
        }
    }
}

#[pymethods]
impl Lab {
    #[new]
    fn new(options: &Bound<'_, PyDict>, is_single_use: bool) -> PyResult<Self> {
        let keywords = Keywords(options);
        let has_adaptive_team = is_single_use
            && keywords.get_argument("team")?.is_none()
            && keywords.get_argument("agent_count")?.is_none();
        let loaded = LoadedLab::new(keywords.build_settings()?, keywords.build_machine()?, has_adaptive_team);
        Ok(Self(ProcessLab::new(loaded).into()))
    }

    /// Frees the models once no job uses them. The next call loads them again.
    fn unload_models(&self, py: Python<'_>) {
        let previous = lock_mutex(&self.0).take_models();
        py.detach(|| drop(previous));
    }

    /// Downloads, converts and opens the models. The job's result is `True`.
    fn start_preparing(&self, py: Python<'_>, job: &Job) -> PyResult<()> {
        self.start_job(py, job, |lab, context| lab.run_shared(context, |_| Ok(true)))
    }

    /// The job's result is the JSON of the outcome, and the label of each verdict.
    fn start_ask(&self, job: &Job, options: &Bound<'_, PyDict>) -> PyResult<()> {
        let keywords = Keywords(options);
        let (question, grid) = (keywords.build_question()?, keywords.build_grid(&job.context)?);
        self.start_job(options.py(), job, move |lab, context| {
            let lab = lab.adapt_team(question.count_default_agents())?;
            let (grid, warnings) = grid.with_ask_defaults(&lab.settings.team, &question)?;
            warnings.iter().for_each(|warning| context.note(warning));
            let outcome = lab.run_shared(context, |lab| lab.ask_observed(question, &grid, context))?;
            outcome.notes.iter().for_each(|warning| context.note(warning));
            Ok((encode_json(&outcome), format_labels(&outcome.verdicts)))
        })
    }

    /// The job's result is the JSON of the response, and the label of each choice's verdict.
    fn start_chat(&self, job: &Job, messages_json: &str, options: &Bound<'_, PyDict>) -> PyResult<()> {
        let request = Keywords(options).build_chat_request(messages_json, &job.context)?;
        self.start_job(options.py(), job, move |lab, context| {
            let response = lab.run_shared(context, |lab| lab.chat_observed(&request, context))?;
            response.notes.iter().for_each(|warning| context.note(warning));
            Ok((encode_json(&response), format_labels(response.choices.iter().map(|choice| &choice.verdict))))
        })
    }

    /// `json_lines` replaces the `data` option. The job's result is that of [`Run::from_summary`].
    fn start_sweep(
        &self,
        job: &Job,
        json_lines: Option<String>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<()> {
        let keywords = Keywords(options);
        let source = keywords.read_value("data", Argument::to_path_text)?;
        let directory = keywords.read_value("output", Argument::to_path)?.unwrap_or_default();
        let (data_options, shard) = (keywords.build_data_options()?, keywords.read_shard()?);
        let grid = keywords.build_grid(&job.context)?;
        self.start_job(options.py(), job, move |lab, context| {
            let questions = match (json_lines, source) {
                (Some(lines), _) => Questions::from_json_lines(IN_MEMORY_DATASET_NAME, &lines, &data_options),
                (None, Some(source)) => {
                    Questions::load_with_progress(&source, &data_options, lab.machine, context)
                }
                (None, None) => Questions::built_in(&data_options),
            };
            let questions = questions?.with_shard(shard);
            // The handler shows a message only once, so the notes that are not warnings never become one.
            questions.iter_warnings().for_each(|warning| context.note(warning));
            questions.notes().iter().for_each(|note| context.send_message("show_note", note));
            let lab = lab.adapt_team(questions.count_default_agents())?;
            let (grid, warnings) = grid.with_sweep_defaults(&lab.settings.team, &questions)?;
            warnings.iter().for_each(|warning| context.note(warning));
            let summary =
                lab.run_exclusive(context, |lab| lab.sweep(questions, &grid, &directory, context))?;
            Ok(Run::from_summary(rrmaj::Run::open(&directory)?, &summary))
        })
    }
}

impl Lab {
    fn start_job<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        &self,
        py: Python<'_>,
        job: &Job,
        work: impl FnOnce(Arc<LoadedLab>, &JobContext) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<()> {
        let loaded = {
            let mut lab = lock_mutex(&self.0);
            if lab.is_inherited() {
                lab.take_models();
            }
            Arc::clone(&lab.loaded)
        };
        job.start(py, loaded.machine.resolve_thread_count(), move |context| work(loaded, context))
    }
}

fn format_labels<'a>(verdicts: impl IntoIterator<Item = &'a Verdict>) -> Vec<String> {
    verdicts.into_iter().map(|verdict| verdict.cell.to_string()).collect()
}
