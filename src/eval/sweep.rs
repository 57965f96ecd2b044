//! A sweep: runs every cell on every question, and appends each record to a run directory.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::chunk_size_monitor::ChunkSizeMonitor;
use super::grid_runner::{BallotsByCell, GridRunner, PreflightReport};
use super::observer::notify_observer;
use super::replay::ReplaySample;
use super::{EvalSetup, MemoryPlan, Observer, StatusTracker, run_concurrently};
use crate::analysis::summary::Summary;
use crate::config::{Machine, Questions, ResolvedGrid};
use crate::engine::{EngineConfig, EngineError};
use crate::error::Error;
use crate::remote::ModelRouter;
use crate::report;
use crate::scoring::Question;
use crate::store::{FORMAT_VERSION, Manifest, NUMERICS_VERSION, Record, RunDirectory, RunWriter};
use crate::util::{Seed, format_path};

/// Maximum record count over all questions and cells. The memory that a report needs grows with the record count.
const MAX_RECORDS: usize = 100_000_000;

/// The index of a question with missing records, and the ballots of its existing records, if any.
type PendingQuestion = (usize, Option<BallotsByCell>);

/// A validated sweep that has not yet modified its run directory.
pub struct Sweep<'a> {
    pub(super) grid_runner: GridRunner<'a>,
    pub(crate) machine: Machine,
    pub(crate) memory: MemoryPlan,
    pub(super) preflight: PreflightReport,
    /// The caller's questions, which [`RunWriter::open`] merges with the stored ones.
    requested_questions: Vec<Question>,
    /// The requested cells and questions, merged with those that the directory already has.
    pub(crate) run: RunDirectory,
    pub(super) pending: Vec<PendingQuestion>,
    replay_sample: ReplaySample,
}

impl<'a> Sweep<'a> {
    /// Rejects an invalid grid, a `directory` with an incompatible run, and prompts or models that do not fit.
    pub fn new(
        setup: &'a EvalSetup,
        machine: Machine,
        grid: &ResolvedGrid,
        questions: Questions,
        directory: &Path,
    ) -> Result<Self, Error> {
        machine.validate()?;
        let (mut questions, source, shards) = questions.into_parts()?;
        let requested_grid =
            grid.expand_cells(setup.settings.team.members.len(), Seed::new(setup.settings.seed))?;
        let requested_runner = GridRunner::new(setup, requested_grid.clone(), grid.trajectories)?;
        let record_count = questions.len().saturating_mul(requested_runner.count_max_records());
        Error::ensure((1..=MAX_RECORDS).contains(&record_count), || {
            format!(
                "a run must have 1 to {MAX_RECORDS} trajectories, got {record_count}; change `limit`, `trajectories` \
                 or the grid"
            )
        })?;
        questions.iter_mut().for_each(|question| setup.assign_planted_answer(question));

        // Before the model files are hashed, which can take minutes.
        Machine { cache_mb: None, ..machine }.plan_memory(setup, &[1])?;
        let manifest = Manifest {
            format: FORMAT_VERSION,
            numerics_version: NUMERICS_VERSION,
            program: env!("CARGO_PKG_VERSION").into(),
            settings: setup.compute_identity(machine.identify_devices(setup)?)?,
            prompt_hashes: hash_prompt_texts(&requested_runner, &questions),
            cells: requested_runner.cells,
            trajectories: grid.trajectories,
            data: vec![source],
            shards,
            attack_templates: requested_grid.attack_templates.clone(),
            probes: requested_grid.probes.clone(),
        };
        let run = RunDirectory::preview_resume(directory, manifest, questions.clone())?;
        let grid_runner = GridRunner::new(
            setup,
            requested_grid.extend_to_manifest(&run.manifest)?,
            run.manifest.trajectories,
        )?;
        // The stored run may add cells and questions, whose prompt text must be unchanged too.
        for (name, hash) in hash_prompt_texts(&grid_runner, &run.questions) {
            Error::ensure(run.manifest.prompt_hashes.get(&name) == Some(&hash), || {
                format!(
                    "the {name} has changed since {} was created; use the same version of rrmaj, or another directory",
                    format_path(directory)
                )
            })?;
        }

        let pending = find_pending_questions(&grid_runner, &run)?;
        let mut pending_questions: Vec<_> =
            pending.iter().map(|(index, ballots)| (&run.questions[*index], ballots.as_ref())).collect();
        let replay_sample = ReplaySample::from_run(&grid_runner, &run)?;
        // The KV cache must fit the replayed questions too.
        pending_questions
            .extend(replay_sample.iter_question_indices().map(|index| (&run.questions[index], None)));
        let preflight = grid_runner.run_preflight(&pending_questions)?;
        let memory = machine.plan_memory(setup, &preflight.largest_request)?;
        Ok(Self {
            grid_runner,
            machine,
            memory,
            preflight,
            requested_questions: questions,
            run,
            pending,
            replay_sample,
        })
    }

    /// An upper bound, reached if every retry is needed and no vote stops early.
    pub fn count_remaining_trajectories(&self) -> usize {
        self.pending.iter().map(|(_, ballots)| self.count_missing_records(ballots.as_ref())).sum()
    }

    /// Warnings to show before the sweep starts.
    pub fn collect_warnings(&self) -> Vec<String> {
        let mut warnings = self.grid_runner.collect_warnings(&self.preflight);
        let context_count =
            self.run.questions.iter().map(|question| question.contexts.len()).max().unwrap_or(0);
        let agent_count = self.grid_runner.setup.agents.len();
        if context_count > agent_count {
            warnings.push(format!(
                "using the first {agent_count} of up to {context_count} contexts per question, one per agent; raise \
                 `agent_count` to use more"
            ));
        }
        warnings
    }

    /// Generates the missing records and writes the report. An interrupted sweep also writes its report.
    pub fn run(self, observer: &dyn Observer) -> Result<Summary, Error> {
        self.run_with_router(&mut None, true, observer)
    }

    /// Gives each of `sweeps`, which have the same models, a memory plan that fits all their requests.
    pub fn share_memory_plan(sweeps: &mut [Self]) {
        let plans = sweeps.iter().map(|sweep| &sweep.memory);
        let max_context_length = plans.clone().map(|plan| plan.max_context_length).max().unwrap_or(0);
        let Some(plan) = plans.max_by_key(|plan| plan.min_cache_bytes).cloned() else { return };
        sweeps.iter_mut().for_each(|sweep| sweep.memory = MemoryPlan { max_context_length, ..plan.clone() });
    }

    /// Like [`Self::run`], but loads the models only if `router` is `None`, and leaves them there unless
    /// `is_last_sweep`. Sweeps that share a router must share their memory plan.
    pub fn run_with_router(
        mut self,
        router: &mut Option<ModelRouter>,
        is_last_sweep: bool,
        observer: &dyn Observer,
    ) -> Result<Summary, Error> {
        self.collect_warnings().iter().for_each(|warning| observer.note(warning));
        // The models load first, so that a failure creates no run directory that is bound to them.
        if router.is_none() && !(self.pending.is_empty() && self.replay_sample.is_empty()) {
            *router = Some(self.machine.start_engine(
                self.grid_runner.setup,
                &self.memory,
                EngineConfig::SWEEP,
                observer,
            )?);
        }
        if let Some(router) = router.as_ref().filter(|_| !self.replay_sample.is_empty()) {
            self.replay_sample.check_records(&self.grid_runner, &self.run, router, observer)?;
        }
        let mut writer = RunWriter::open(
            &self.run.dir,
            self.run.manifest.clone(),
            std::mem::take(&mut self.requested_questions),
        )?;
        // Another process may have written between the preview and the lock that the writer now has.
        Error::ensure(*writer.run() == self.run, || {
            "another process changed the run directory during startup; run the command again".into()
        })?;
        self.pending = find_pending_questions(&self.grid_runner, &self.run)?;

        let initial_stats = router.as_ref().map(ModelRouter::get_stats).unwrap_or_default();
        let tracker = StatusTracker::new(
            self.count_remaining_trajectories(),
            self.preflight.estimated_rows,
            initial_stats,
        );
        let result = router
            .as_ref()
            .map_or(Ok(()), |router| self.generate_records(router, &mut writer, &tracker, observer));
        // The report's memory grows with the record count, so the weights and the KV cache are freed first.
        if is_last_sweep {
            *router = None;
        }
        writer.sync_records()?;
        match result {
            Ok(()) | Err(Error::Engine(EngineError::Interrupted)) => {
                let summary = report::write_report(&self.run, Some(tracker.get_status().throughput))?;
                result.map(|()| summary)
            }
            Err(error) => Err(error),
        }
    }

    fn count_missing_records(&self, ballots: Option<&BallotsByCell>) -> usize {
        let existing_count: usize = ballots.into_iter().flatten().map(BTreeMap::len).sum();
        self.grid_runner.count_max_records() - existing_count
    }

    fn generate_records(
        &self,
        router: &ModelRouter,
        writer: &mut RunWriter,
        tracker: &StatusTracker,
        observer: &dyn Observer,
    ) -> Result<(), Error> {
        let runner = &self.grid_runner;
        let _prefix_guards = runner.setup.pin_few_shot_prefixes(router.engine(), &self.run.questions)?;
        let (writer, chunk_size_monitor) = (RefCell::new(writer), RefCell::new(ChunkSizeMonitor::default()));
        let run_question = async |(index, ballots): &PendingQuestion| {
            let missing_count = std::cell::Cell::new(self.count_missing_records(ballots.as_ref()));
            let on_record = |_, record: Record| {
                writer.borrow_mut().append_record(&record)?;
                tracker.add_trajectories(1, record.tokens);
                missing_count.update(|count| count - 1);
                chunk_size_monitor
                    .borrow_mut()
                    .record_trajectory(record.tokens, tracker.get_status(), &self.run.manifest)
                    .inspect(|warning| observer.note(warning));
                Ok(())
            };
            let ballots = ballots.clone().unwrap_or_else(|| runner.create_empty_ballots());
            runner
                .run_question(router, *index, &self.run.questions[*index], ballots, None, &on_record)
                .await?;
            // The remaining trajectories were not needed: a vote stopped early, or an attempt succeeded.
            tracker.add_trajectories(missing_count.get(), 0);
            Ok(())
        };
        run_concurrently(router.engine(), &self.pending, run_question, || {
            notify_observer(observer, router, tracker.update_throughput(router.get_stats()))
        })?;
        Ok(())
    }
}

/// Hashes each prompt text that `runner` uses on `questions`, under its key in `run.json`.
fn hash_prompt_texts(runner: &GridRunner, questions: &[Question]) -> BTreeMap<String, String> {
    let builder = &runner.setup.prompt_builder;
    let question_by_prompt =
        BTreeMap::from_iter(questions.iter().map(|question| (builder.get_prompt_name(question), question)));
    let question_prompts = question_by_prompt
        .into_iter()
        .map(|(name, question)| (format!("{name} prompt"), builder.serialize_question_prompt(question)));
    question_prompts
        .chain(runner.collect_prompt_texts())
        .map(|(name, text)| (name, format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))))
        .collect()
}

/// Reads the stored records of `run`, and returns the questions with missing records.
fn find_pending_questions(runner: &GridRunner, run: &RunDirectory) -> Result<Vec<PendingQuestion>, Error> {
    let index_by_id: HashMap<&str, usize> =
        run.questions.iter().map(|question| question.id.as_str()).zip(0..).collect();
    let mut ballots_by_question: Vec<Option<BallotsByCell>> = vec![None; run.questions.len()];
    run.for_each_record(|record| {
        let (question_index, cell) = (index_by_id[record.question_id.as_str()], record.to_cell());
        let cell_index = runner.cells.partition_point(|other| *other < cell);
        // Answers are extracted only if they decide how many records the vote needs.
        let depends_on_answers = runner.get_vote_policy(cell_index).depends_on_answers();
        let answers = depends_on_answers.then(|| record.extract_answers(&run.questions[question_index]));
        let ballots =
            ballots_by_question[question_index].get_or_insert_with(|| runner.create_empty_ballots());
        ballots[cell_index].insert(record.trajectory, answers.unwrap_or_default());
    })?;
    let is_pending = |(index, ballots): &PendingQuestion| {
        ballots.as_ref().is_none_or(|ballots| {
            !runner.find_missing_trajectories(&run.questions[*index], ballots).is_empty()
        })
    };
    Ok(ballots_by_question.into_iter().enumerate().filter(is_pending).collect())
}
