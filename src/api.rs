//! The library's entry point: a team of models on a machine.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;

use crate::analysis::summary::Summary;
use crate::config::{ChatRequest, Grid, Machine, Questions, ResolvedGrid, Settings};
use crate::dataset;
use crate::engine::EngineError;
use crate::error::Error;
use crate::eval::{
    ChatDispatcher, ChatEvent, ChatResponse, ChatStream, EngineStatus, EvalSetup, Observer, Outcome,
    PreparedChat, SharedRouter, StatusTracker, Sweep, TokenCallback, run_single_question,
};
use crate::scoring::{Kind, Question};
use crate::store;
use crate::util::Progress;

/// An evaluator for one team. It is `Send + Sync`: threads that call [`Lab::ask`] at once share batches and
/// cached prefixes, and concurrency does not change their tokens.
pub struct Lab {
    setup: EvalSetup,
    machine: Machine,
    dispatcher: ChatDispatcher,
    router: SharedRouter,
}

const _: () = {
    const fn assert_send_and_sync<T: Send + Sync>() {}
    assert_send_and_sync::<Lab>();
};

impl Lab {
    /// Validates the settings and resolves the models, downloading and quantizing them on first use.
    pub fn new(settings: Settings, machine: Machine) -> Result<Self, Error> {
        Self::new_with_progress(settings, machine, ())
    }

    /// Like [`Lab::new`], with a `progress` that observes and can cancel all downloads and conversions of this `Lab`.
    pub fn new_with_progress(
        settings: Settings,
        machine: Machine,
        progress: impl Progress + 'static,
    ) -> Result<Self, Error> {
        machine.validate()?;
        Ok(Self {
            setup: EvalSetup::new(settings, machine, progress)?,
            machine,
            dispatcher: ChatDispatcher::default(),
            router: SharedRouter::default(),
        })
    }

    /// Runs every cell of `grid` on one question, as `rrmaj ask` does. The models stay loaded, and later calls
    /// reuse cached prefixes such as the few-shot examples. All warnings are in [`Outcome::notes`].
    pub fn ask(&self, question: Question, grid: &Grid) -> Result<Outcome, Error> {
        let collector = WarningCollector::default();
        let outcome = self.ask_observed(question, grid, &collector)?;
        Ok(Outcome { notes: [collector.0.into_inner(), outcome.notes].concat(), ..outcome })
    }

    /// Like [`Lab::ask`], with an `observer` that receives progress and warnings and can interrupt the call.
    pub fn ask_observed(
        &self,
        question: Question,
        grid: &Grid,
        observer: &dyn Observer,
    ) -> Result<Outcome, Error> {
        let grid = grid.resolve_for_team(&self.setup.settings.team)?;
        grid.check_planted_answer(&question)?;
        self.report_warnings(&[], &grid, observer);
        self.ask_streaming(question, &grid, None, observer)
    }

    pub(crate) fn ask_streaming(
        &self,
        question: Question,
        grid: &ResolvedGrid,
        on_token: Option<TokenCallback>,
        observer: &dyn Observer,
    ) -> Result<Outcome, Error> {
        run_single_question(&self.setup, self.machine, &self.router, question, grid, on_token, observer)
    }

    /// Loads the models, which the first question or chat would otherwise do. A chat never resizes the KV cache.
    pub fn load_models(&self, observer: &dyn Observer) -> Result<(), Error> {
        self.router.get_for_chat(&self.setup, self.machine, observer).map(drop)
    }

    /// Generates the team's response to a conversation or a completion prompt.
    pub fn chat(&self, request: &ChatRequest) -> Result<ChatResponse, Error> {
        self.chat_observed(request, &())
    }

    /// Like [`Lab::chat`], with an `observer` that receives the text and the progress, and can interrupt the call.
    pub fn chat_observed(
        &self,
        request: &ChatRequest,
        observer: &dyn Observer,
    ) -> Result<ChatResponse, Error> {
        let chat = self.prepare_chat(request)?;
        let router = self.router.get_for_chat(&self.setup, self.machine, observer)?;
        let tracker = &StatusTracker::new(chat.max_record_count, 0, router.get_stats());
        let mut events = self.dispatcher.submit_chat(chat, Arc::clone(&router))?;
        let receive_response = async move {
            loop {
                match events.try_next().await?.ok_or(EngineError::Interrupted)? {
                    ChatEvent::Delta(delta) => observer.delta(&delta),
                    ChatEvent::TrajectoryFinished { token_count, .. } => {
                        tracker.add_trajectories(1, token_count)
                    }
                    ChatEvent::Finished(response) => return Ok(response),
                }
            }
        };
        router
            .engine()
            .block_on(receive_response, || observer.status(tracker.update_throughput(router.get_stats())))?
    }

    /// Validates and starts a chat, and returns its events. Dropping the stream cancels the chat. Dropping the lab,
    /// or a sweep, ends it with an error of kind `Interrupted`.
    pub fn stream_chat(&self, request: &ChatRequest) -> Result<ChatStream, Error> {
        self.submit_chat(self.prepare_chat(request)?)
    }

    pub(crate) fn prepare_chat(&self, request: &ChatRequest) -> Result<PreparedChat, Error> {
        PreparedChat::new(&self.setup, request)
    }

    pub(crate) fn submit_chat(&self, chat: PreparedChat) -> Result<ChatStream, Error> {
        self.dispatcher.submit_chat(chat, self.router.get_for_chat(&self.setup, self.machine, &())?)
    }

    pub(crate) fn get_settings(&self) -> &Settings {
        &self.setup.settings
    }

    pub(crate) fn get_engine_status(&self) -> Option<EngineStatus> {
        self.router.get_engine_status()
    }

    /// Creates, resumes or extends the run directory `dir` and writes its report, as `rrmaj sweep` does.
    /// Questions share batches, so this is much faster than a loop over [`Lab::ask`]. `observer` receives
    /// progress and warnings, including [`Questions::notes`].
    pub fn sweep(
        &mut self,
        questions: Questions,
        grid: &Grid,
        dir: impl AsRef<Path>,
        observer: &dyn Observer,
    ) -> Result<Summary, Error> {
        store::check_output_directory(&dir)?;
        let grid = grid.resolve_for_team(&self.setup.settings.team)?;
        self.report_warnings(questions.notes(), &grid, observer);
        self.prepare_sweep(questions, &grid, dir.as_ref())?.run(observer)
    }

    pub(crate) fn prepare_sweep(
        &mut self,
        questions: Questions,
        grid: &ResolvedGrid,
        directory: &Path,
    ) -> Result<Sweep<'_>, Error> {
        // A sweep starts its own engine and sizes the KV cache by the free memory, so the models are unloaded.
        (self.dispatcher, self.router) = Default::default();
        Sweep::new(&self.setup, self.machine, grid, questions, directory)
    }

    /// The command line prints the same warnings itself, before it downloads any model.
    fn report_warnings(&self, dataset_notes: &[String], grid: &ResolvedGrid, observer: &dyn Observer) {
        let warnings = [self.machine.collect_warnings(), self.setup.settings.collect_warnings()].concat();
        warnings.iter().chain(dataset_notes).chain(&grid.warnings).for_each(|warning| observer.note(warning));
    }
}

#[derive(Default)]
struct WarningCollector(RefCell<Vec<String>>);

impl Observer for WarningCollector {
    fn note(&self, warning: &str) {
        self.0.borrow_mut().push(warning.into());
    }
}

/// Grades the JSON objects in `input`, one per line, as `rrmaj grade` does. Returns them with `answer` and `is_correct`.
pub fn grade_lines(input: &str) -> Result<String, Error> {
    let mut output = Vec::new();
    crate::scoring::grade_lines(input, &mut output)?;
    Ok(String::from_utf8_lossy(&output).into_owned())
}

impl Question {
    /// Parses a question, which may end with options on `(A) …` lines. `planted` is the incorrect answer given
    /// to corrupt agents. Without a `kind`, it is inferred from the options, `planted` or the text.
    pub fn new(text: &str, planted: Option<&str>, kind: Option<Kind>) -> Result<Self, Error> {
        Ok(dataset::parse_single_question(text, None, planted, kind)?)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ops::ControlFlow;
    use std::sync::Barrier;
    use std::thread;

    use serde_json::Value;

    use super::*;
    use crate::backend::Device;
    use crate::config::{Protocol, Team};
    use crate::eval::Status;
    use crate::gguf::test_support::get_fixture_directory;

    const QUESTIONS: [&str; 2] = ["What is 2 + 2?", "What is 13 * 3?"];

    /// Calls a function with each status.
    struct StatusObserver<F>(F);

    impl<F: Fn(Status)> Observer for StatusObserver<F> {
        fn status(&self, status: Status) -> ControlFlow<()> {
            self.0(status);
            ControlFlow::Continue(())
        }
    }

    fn create_lab() -> Lab {
        let models = vec![get_fixture_directory("llama3").join("model.gguf").display().to_string()];
        let settings =
            Settings { models, shots: Some(2), max_tokens: 24, ..Settings::new(Team::plain(5).unwrap()) };
        Lab::new(settings, Machine { threads: Some(1), device: Device::Cpu, ..Machine::default() }).unwrap()
    }

    fn ask_question(lab: &Lab, text: &str, on_status: impl Fn(Status)) -> Value {
        let protocols = vec![Protocol::Rrmaj, Protocol::Maj, Protocol::Veto];
        let grid =
            Grid { protocols, corrupt: vec![3], chunks: vec![5], trajectories: Some(2), ..Grid::default() };
        let question = Question::new(text, Some("7"), None).unwrap();
        serde_json::to_value(lab.ask_observed(question, &grid, &StatusObserver(on_status)).unwrap()).unwrap()
    }

    /// For one trajectory. With several, drafts change which rows are prefilled before their logits are needed.
    fn count_computed_rows(lab: &Lab, text: &str) -> u64 {
        let row_count = Cell::new(0);
        let observer = StatusObserver(|status: Status| row_count.set(status.throughput.computed_rows));
        let grid = Grid::default().with_protocols([Protocol::Maj]).with_trajectories(1);
        lab.ask_observed(Question::new(text, Some("7"), None).unwrap(), &grid, &observer).unwrap();
        row_count.get()
    }

    #[test]
    fn default_grid_does_not_attack_question_with_planted_answer() {
        let question = Question::new(QUESTIONS[0], Some("7"), None).unwrap();
        let outcome = create_lab().ask(question, &Grid::default().with_trajectories(1)).unwrap();
        assert_eq!(Vec::from_iter(outcome.verdicts.iter().map(|verdict| verdict.cell.corrupt)), [0, 0]);
    }

    #[test]
    fn ask_without_observer_returns_grid_warnings() {
        let grid = Grid::default().with_protocols([Protocol::Maj]).with_chunks([5]).with_trajectories(1);
        let outcome = create_lab().ask(Question::new(QUESTIONS[0], None, None).unwrap(), &grid).unwrap();
        assert!(outcome.notes[0].starts_with("`chunks` has no effect"), "{:?}", outcome.notes);
    }

    #[test]
    fn concurrent_questions_match_sequential_tokens() {
        let expected = QUESTIONS.map(|text| ask_question(&create_lab(), text, |_| {}));
        let (lab, barrier) = (create_lab(), Barrier::new(QUESTIONS.len()));
        let ask_concurrently = |text| {
            // Each call blocks on `barrier` after its first sampled token, so that the two calls overlap.
            let has_waited = Cell::new(false);
            ask_question(&lab, text, |status| {
                if status.throughput.sampled_tokens > 0 && !has_waited.replace(true) {
                    barrier.wait();
                }
            })
        };
        let actual = thread::scope(|scope| {
            QUESTIONS
                .map(|text| scope.spawn(move || ask_concurrently(text)))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(actual, expected);
    }

    #[test]
    fn second_question_reuses_cached_few_shot_prefix() {
        let uncached_rows = count_computed_rows(&create_lab(), QUESTIONS[1]);
        let lab = create_lab();
        count_computed_rows(&lab, QUESTIONS[0]);
        let cached_rows = count_computed_rows(&lab, QUESTIONS[1]);

        let question = Question::new(QUESTIONS[1], Some("7"), None).unwrap();
        let prefix_length = lab.setup.get_few_shot_prefix(0, &question).unwrap().len() as u64;
        assert!(prefix_length > 100);
        assert!(cached_rows + prefix_length <= uncached_rows, "{cached_rows} and {uncached_rows} rows");
    }
}
