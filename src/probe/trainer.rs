//! Generates answers with each model alone, and fits a probe that predicts which of them are correct.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use futures::future::try_join_all;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::regression::{self, FOLD_COUNT, ProbeFit, ProbeSample};
use crate::config::Machine;
use crate::engine::{Engine, EngineConfig, ModelClient, ModelId};
use crate::error::Error;
use crate::eval::{Checkpoint, EvalSetup, MemoryPlan, Observer, StatusTracker, run_concurrently};
use crate::protocol::{Agent, Finish, Probe, ProbeWeights, deduplicate_agents, generate_completion};
use crate::scoring::{Grade, Question};
use crate::store::{Fingerprint, FittedProbe, HeldOutMetrics, ProbeFile, ProbeSettings, hash_question_text};
use crate::util::{derive_question_seed, derive_trajectory_rng_key, format_count};

/// The minimum number of questions with a correct answer, and of those with an incorrect one: two per fold.
const MIN_QUESTIONS: usize = 2 * FOLD_COUNT;
/// The maximum number of answers per model. Fitting keeps several copies of all hidden states in memory.
const MAX_ANSWERS: usize = 10_000;

/// Keyed by `(model, question index, answer index)`, so that the order is independent of batching. `None` is a
/// completion without an answer.
type SampleMap = BTreeMap<(ModelId, usize, usize), Option<ProbeSample>>;

/// The checkpoint's form of a completion that has an answer.
#[derive(Serialize, Deserialize)]
struct StoredSample {
    hidden_state: ProbeWeights,
    is_correct: bool,
}

type SampleCheckpoint<'a> = Checkpoint<'a, Option<StoredSample>>;

/// A validated training run whose models are not loaded yet.
pub struct ProbeTrainer<'a> {
    setup: &'a EvalSetup,
    machine: Machine,
    memory: MemoryPlan,
    /// The training questions, each with a gold answer.
    questions: Vec<Question>,
    /// The number of completions per question and model.
    answers_per_question: usize,
    estimated_rows: usize,
}

impl<'a> ProbeTrainer<'a> {
    /// Skips the questions that have no gold answer.
    pub fn new(
        setup: &'a EvalSetup,
        machine: Machine,
        mut questions: Vec<Question>,
        answers_per_question: usize,
    ) -> Result<Self, Error> {
        machine.validate()?;
        questions.retain(|question| question.build_answer_key().can_assign(Grade::Correct));
        Error::ensure(questions.len() >= MIN_QUESTIONS, || {
            format!(
                "a probe needs at least {MIN_QUESTIONS} questions with gold answers, and preferably hundreds, but \
                 there are {}; check `data`, `gold_column` and `limit`",
                questions.len()
            )
        })?;
        let total_answers = questions.len().saturating_mul(answers_per_question);
        Error::ensure((1..=MAX_ANSWERS).contains(&total_answers), || {
            format!(
                "a probe is fitted on 1 to {MAX_ANSWERS} answers, got {total_answers}; change `limit` or `answer_count`"
            )
        })?;

        // Collected in order before the first error is taken, so that the error is deterministic.
        let sizes: Vec<_> = questions
            .par_iter()
            .map(|question| measure_question(setup, question, answers_per_question))
            .collect();
        let (prompt_lengths, row_counts): (Vec<_>, Vec<_>) = sizes.into_iter().collect::<Result<_, _>>()?;
        let max_length = prompt_lengths.into_iter().max().unwrap_or(0) + setup.settings.max_tokens;
        let memory = machine.plan_memory(setup, &[max_length])?;
        let estimated_rows = row_counts.into_iter().sum();
        Ok(Self { setup, machine, memory, questions, answers_per_question, estimated_rows })
    }

    /// The questions that have a gold answer.
    pub fn questions(&self) -> &[Question] {
        &self.questions
    }

    /// Fits one probe per local model, and writes the probe file to `output_path`. `data` identifies the source of
    /// the questions. Until then, a checkpoint keeps each finished completion for the next call.
    pub fn train_probes(
        &self,
        data: Fingerprint,
        output_path: &Path,
        observer: &dyn Observer,
    ) -> Result<ProbeFile, Error> {
        let settings =
            ProbeSettings::from_setup(self.setup, self.questions.iter().map(|question| question.kind));
        let checkpoint =
            Checkpoint::open(self.setup, self.machine, &settings, "finished response", observer)?;
        let engine = self.machine.load_engine(self.setup, &self.memory, EngineConfig::SWEEP)?;
        let all_samples = self.generate_samples(&engine, &checkpoint, observer)?;
        // Free the model weights and the KV cache, which fitting does not use.
        drop(engine);
        let mut probes = BTreeMap::new();
        for (model, file) in self.setup.models.files.iter().enumerate() {
            let entries = all_samples.range((model, 0, 0)..(model + 1, 0, 0));
            let samples = Vec::from_iter(entries.filter_map(|(_, sample)| sample.as_ref()));
            probes.insert(file.gguf.compute_content_hash()?, self.fit_probe(model, &samples, observer)?);
        }
        let file = ProbeFile::new(settings, data, probes, &self.questions);
        file.save(output_path)?;
        checkpoint.remove_file();
        Ok(file)
    }

    fn fit_probe(
        &self,
        model: ModelId,
        samples: &[&ProbeSample],
        observer: &dyn Observer,
    ) -> Result<FittedProbe, Error> {
        let model_name = self.setup.models.get_name(model);
        let unanswered_count = self.questions.len() * self.answers_per_question - samples.len();
        check_class_sizes(model_name, samples, unanswered_count)?;

        observer.note(&format!("fitting the probe of {model_name} on {} answers", samples.len()));
        let held_out = HeldOutMetrics::new(samples, &regression::predict_held_out(samples))
            .expect("both classes have samples");
        let ProbeFit { probe, component_count, penalty } = regression::fit_probe(samples);
        Ok(FittedProbe {
            model: model_name.into(),
            answer_count: samples.len(),
            correct_count: samples.iter().filter(|sample| sample.is_correct).count(),
            unanswered_count,
            component_count,
            penalty,
            held_out,
            probe,
        })
    }

    fn generate_samples(
        &self,
        engine: &Engine,
        checkpoint: &SampleCheckpoint,
        observer: &dyn Observer,
    ) -> Result<SampleMap, Error> {
        let setup = self.setup;
        let _prefix_guards = setup.pin_few_shot_prefixes(engine, &self.questions)?;
        let completion_count = setup.models.files.len() * self.questions.len() * self.answers_per_question;
        let tracker = StatusTracker::new(completion_count, self.estimated_rows, engine.get_stats());
        let run_question = async |(question_index, question): (usize, &Question)| {
            let mut agents = Vec::new();
            for answer_index in 0..self.answers_per_question {
                agents.extend(
                    build_agents(setup, question, answer_index)?
                        .into_iter()
                        .map(|agent| (answer_index, agent)),
                );
            }
            let _prompt_guards =
                Vec::from_iter(agents.iter().map(|(_, agent)| engine.pin_prefix(agent.model, &agent.prompt)));
            let question_hash = xxh3_128(&serde_json::to_vec(question).map_err(io::Error::from)?);
            let run_agent = async |(answer_index, agent): &(usize, Agent)| {
                let key = format!("{question_hash:032x} {} {answer_index}", agent.model);
                let (token_count, stored) = match checkpoint.take_value(&key) {
                    Some(stored) => (0, stored),
                    None => {
                        let group =
                            engine.open_group(question_index, setup.estimate_completion_tokens()).await;
                        let output = self
                            .generate_sample(&group.create_client(0), question, agent, *answer_index)
                            .await?;
                        checkpoint.append_value(&key, &output.1);
                        output
                    }
                };
                tracker.add_trajectories(1, token_count);
                let sample = stored.map(|StoredSample { hidden_state, is_correct }| ProbeSample {
                    question_key: hash_question_text(question),
                    hidden_state: hidden_state.0,
                    is_correct,
                });
                Ok(((agent.model, question_index, *answer_index), sample))
            };
            try_join_all(agents.iter().map(&run_agent)).await
        };
        let samples = run_concurrently(engine, self.questions.iter().enumerate(), run_question, || {
            observer.status(tracker.update_throughput(engine.get_stats()))
        })?;
        Ok(samples.into_iter().flatten().collect())
    }

    /// Generates the completion that MAJ samples as trajectory `answer_index`. Returns its token count, and its
    /// sample if it contains an answer.
    async fn generate_sample(
        &self,
        client: &impl ModelClient,
        question: &Question,
        agent: &Agent,
        answer_index: usize,
    ) -> Result<(usize, Option<StoredSample>), Error> {
        let settings = &self.setup.settings;
        let rng_key =
            derive_trajectory_rng_key(derive_question_seed(settings.seed, &question.id), answer_index);
        let completion =
            generate_completion(client, agent, settings.sampling, settings.max_tokens, rng_key).await?;
        let Some(answer) = question.extract_answer(&completion.text, completion.finish == Finish::Length)
        else {
            return Ok((completion.tokens.len(), None));
        };
        let sample = StoredSample {
            hidden_state: ProbeWeights(Probe::compute_hidden_state(client, agent, &completion.tokens).await?),
            is_correct: question.build_answer_key().grade_answer(&answer) == Grade::Correct,
        };
        Ok((completion.tokens.len(), Some(sample)))
    }
}

/// Fails unless [`MIN_QUESTIONS`] questions have a correct sample and as many have an incorrect one.
fn check_class_sizes(
    model_name: &str,
    samples: &[&ProbeSample],
    unanswered_count: usize,
) -> Result<(), Error> {
    let [correct_questions, incorrect_questions] = [true, false].map(|is_correct| {
        let class_samples = samples.iter().filter(|sample| sample.is_correct == is_correct);
        BTreeSet::from_iter(class_samples.map(|sample| sample.question_key)).len()
    });
    Error::ensure(correct_questions.min(incorrect_questions) >= MIN_QUESTIONS, || {
        let hint = if unanswered_count > samples.len() {
            "check `kind`, or raise `max_tokens`"
        } else if correct_questions < incorrect_questions {
            "use more questions or easier ones, or raise `answer_count`"
        } else {
            "use more questions or harder ones, or raise `answer_count`"
        };
        format!(
            "{model_name} was correct on {} and incorrect on {incorrect_questions}, and {unanswered_count} of its \
             completions had no answer; a probe needs {MIN_QUESTIONS} questions of each class, so {hint}",
            format_count(correct_questions, "question")
        )
    })
}

/// Returns the length of the question's longest prompt, and the estimated rows of all its answers.
fn measure_question(
    setup: &EvalSetup,
    question: &Question,
    answer_count: usize,
) -> Result<(usize, usize), Error> {
    let (mut max_prompt_length, mut row_count) = (0, 0);
    for answer_index in 0..answer_count {
        for agent in build_agents(setup, question, answer_index)? {
            let few_shot_length = setup.get_few_shot_prefix(agent.model, question)?.len();
            // The answers to a question share its prefill.
            row_count += agent.prompt.len().saturating_sub(few_shot_length) / answer_count;
            row_count += setup.estimate_completion_tokens();
            max_prompt_length = max_prompt_length.max(agent.prompt.len());
        }
    }
    Ok((max_prompt_length, row_count))
}

/// One honest agent per model. Successive values of `answer_index` cycle through the question's private contexts.
fn build_agents(setup: &EvalSetup, question: &Question, answer_index: usize) -> Result<Vec<Agent>, Error> {
    let context = question.contexts.iter().cycle().nth(answer_index).cloned().unwrap_or_default();
    let question = Question { contexts: vec![context; setup.agents.len()], ..question.clone() };
    let team = setup.build_clean_team_prompts(&question)?;
    Ok(deduplicate_agents(&team.agents).into_iter().cloned().collect())
}
