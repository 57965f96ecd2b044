//! The rows that a hybrid model replays in large workloads, on a runner whose states and keys are sequence hashes.

use std::collections::VecDeque;

use futures::future::join_all;
use futures::{StreamExt, stream};

use super::test_engine::{HYBRID_MODEL, MODEL_FILES, run_to_completion};
use super::workload::create_random_tokens;
use crate::backend::{
    Batch, BatchLimits, CacheCapacity, DeviceError, PAGE_TOKENS, SampledToken, StateSource,
};
use crate::engine::{
    Engine, EngineConfig, GenerateRequest, GroupClient, KvCacheConfig, ModelClient, ModelInfo, ModelRunner,
    Pooling, SamplerOutput, SamplerTask, Sampling, Sequence, StepOutput,
};
use crate::tokenizer::Token;
use crate::util::Seed;

const MAX_TOKENS: usize = 300;
const MEAN_COMPLETION_TOKENS: usize = 150;
/// The honest and the injected prompt give different tokens in one sample out of this many.
const DIVERGENCE_INTERVAL: usize = 20;
const CHUNK_SIZES: [usize; 6] = [1, 3, 10, 30, 100, MAX_TOKENS];
/// By agent, 0 for the honest prompt and 1 for the injected one.
const AGENT_PROMPTS: [usize; 5] = [1, 0, 1, 0, 1];
const STOP_TOKEN: Token = 0;
const LARGE_PAGE_COUNT: usize = 20_000;

/// Samples tokens that depend only on the RNG key and the position, so a hybrid and an ordinary model get the same.
struct HashRunner {
    models: [ModelInfo; 1],
    max_steps_in_flight: usize,
    /// By page and position, the hash of the sequence that ends there.
    pages: Vec<[Seed; PAGE_TOKENS]>,
    states: Vec<Seed>,
    outputs: VecDeque<StepOutput>,
}

impl HashRunner {
    /// Asserts that each row's input state belongs to the sequence in its page table, and that no row overwrites
    /// another's keys.
    fn run_state_chains(&mut self, batch: &Batch) {
        batch.check_state_chains(self.states.len());
        let (mut state, mut inputs) = (Seed::new(0), vec![Seed::new(0); batch.rows.len()]);
        let locate =
            |row: usize, position| (batch.rows[row].pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
        for run in batch.state_chains.iter().flatten() {
            state = match run.source {
                StateSource::Zero => Seed::new(0),
                StateSource::Slot(slot) => self.states[slot],
                StateSource::PreviousRun => state,
            };
            for row in run.rows.clone() {
                let (page, offset) = locate(row, batch.rows[row].position);
                (inputs[row], state) = (state, state.at(batch.tokens[row] as usize));
                self.pages[page][offset] = state;
            }
            run.destination.into_iter().for_each(|slot| self.states[slot] = state);
        }
        for copy in &batch.copies {
            let source = self.pages[copy.source];
            self.pages[copy.destination][..copy.token_count].copy_from_slice(&source[..copy.token_count]);
        }
        for (row, input) in inputs.into_iter().enumerate() {
            let read_hash = |position| {
                let (page, offset) = locate(row, position);
                self.pages[page][offset]
            };
            let position = batch.rows[row].position;
            assert_eq!(input, position.checked_sub(1).map_or(Seed::new(0), read_hash));
            assert_eq!(input.at(batch.tokens[row] as usize), read_hash(position));
        }
    }
}

impl ModelRunner for HashRunner {
    fn get_models(&self) -> &[ModelInfo] {
        &self.models
    }

    fn get_max_steps_in_flight(&self) -> usize {
        self.max_steps_in_flight
    }

    fn launch_step(&mut self, batches: &[Batch], tasks: &[SamplerTask]) -> Result<(), DeviceError> {
        let batch = &batches[0];
        if self.models[0].is_hybrid() {
            self.run_state_chains(batch);
        }
        let sample_task = |task: &SamplerTask| {
            let SamplerTask::Sample { rows, rng_key, .. } = task else { panic!("{task:?}") };
            let position = batch.rows[batch.logit_rows[rows[0].index]].position;
            let is_divergent = rng_key.at(1).below(DIVERGENCE_INTERVAL) == 0;
            let token = match rng_key.at(0).below(MEAN_COMPLETION_TOKENS) {
                0 => STOP_TOKEN,
                _ => 10 + rng_key.at(if is_divergent { position } else { 2 }).below(240) as Token,
            };
            SamplerOutput::Token(SampledToken { token, dissent: Vec::new() })
        };
        self.outputs.push_back(StepOutput {
            samples: tasks.iter().map(sample_task).collect(),
            ..StepOutput::default()
        });
        Ok(())
    }

    fn wait_for_step(&mut self) -> Result<StepOutput, DeviceError> {
        Ok(self.outputs.pop_front().expect("a step is in flight"))
    }
}

/// Without states, the model is an ordinary one. The limits are the CPU's.
fn start_engine(capacity: CacheCapacity, max_steps_in_flight: usize, config: EngineConfig) -> Engine {
    let file = &MODEL_FILES[if capacity.state_count > 0 { HYBRID_MODEL } else { 0 }];
    let model = ModelInfo {
        config: file.config.clone(),
        tokenizer: file.tokenizer.clone(),
        usable_token_count: file.count_usable_tokens(),
        stop_tokens: vec![STOP_TOKEN],
        limits: BatchLimits { target_rows: 96, max_rows: 252, max_logits: 16 << 20, max_draft_step_rows: 8 },
    };
    let runner = HashRunner {
        models: [model],
        max_steps_in_flight,
        pages: vec![[Seed::new(1); PAGE_TOKENS]; capacity.page_count],
        states: vec![Seed::new(1); capacity.state_count],
        outputs: VecDeque::new(),
    };
    Engine::start(Box::new(runner), KvCacheConfig::new(capacity, [&file.config]), config).unwrap()
}

async fn run_round_robin(
    client: GroupClient,
    prompts: &[Vec<Token>; 2],
    first_agent: usize,
    chunk_size: usize,
    rng_key: Seed,
) {
    let mut completion = Vec::new();
    for &prompt_index in AGENT_PROMPTS.iter().cycle().skip(first_agent) {
        let request = GenerateRequest {
            sequences: &[Sequence { model: 0, prompt: &prompts[prompt_index], completion: &completion }],
            pooling: Pooling::default(),
            sampling: Sampling::default(),
            max_tokens: chunk_size.min(MAX_TOKENS - completion.len()),
            rng_key,
            rng_offset: completion.len(),
        };
        let output = client.generate(request).await.unwrap();
        completion.extend(output.tokens);
        if output.is_stopped || completion.len() == MAX_TOKENS {
            break;
        }
    }
}

/// Runs a K sweep with a shared few-shot prefix and five trajectories per question. Returns the computed rows.
fn count_sweep_rows(engine: &Engine, questions: std::ops::Range<usize>) -> u64 {
    let few_shot_prefix = create_random_tokens(0, 600);
    let run_question = async |rank: usize| {
        let honest_prompt = [&few_shot_prefix[..], &create_random_tokens(2 * rank as u64 + 1, 70)].concat();
        let injected_prompt =
            [&honest_prompt[..660], &create_random_tokens(2 * rank as u64 + 2, 40)].concat();
        let prompts = [honest_prompt, injected_prompt];
        let _guards = prompts.each_ref().map(|prompt| engine.pin_prefix(0, prompt));
        let trajectories = (0..AGENT_PROMPTS.len()).map(async |trajectory| {
            let (group, rng_key) = (engine.open_group(rank, 700).await, Seed::new(0).at(rank).at(trajectory));
            let cells = CHUNK_SIZES.iter().enumerate().map(|(cell, &chunk_size)| {
                run_round_robin(group.create_client(cell), &prompts, trajectory, chunk_size, rng_key)
            });
            join_all(cells).await;
        });
        join_all(trajectories).await;
    };
    run_to_completion(engine, async {
        let _guard = engine.pin_prefix(0, &few_shot_prefix);
        let ranks = stream::iter(questions).then(async |rank| {
            engine.wait_for_capacity().await;
            rank
        });
        ranks.for_each_concurrent(None, run_question).await;
    });
    engine.get_stats().computed_rows
}

#[test]
fn states_match_their_sequences_under_page_and_state_eviction() {
    for (seed, config) in [EngineConfig::SWEEP, EngineConfig::INTERACTIVE].into_iter().enumerate() {
        for (page_count, state_count, max_steps_in_flight) in [(70, 20, 1), (90, 4, 2), (150, 9, 2)] {
            let engine = start_engine(CacheCapacity { page_count, state_count }, max_steps_in_flight, config);
            assert!(count_sweep_rows(&engine, seed..seed + 1) > 700);
        }
    }
}

#[test]
fn sweep_keeps_most_of_its_reuse() {
    let count_rows = |state_count| {
        let capacity = CacheCapacity { page_count: LARGE_PAGE_COUNT, state_count };
        count_sweep_rows(&start_engine(capacity, 1, EngineConfig::SWEEP), 0..6)
    };
    let ordinary_rows = count_rows(0);
    for state_count in [1000, 32] {
        let rows = count_rows(state_count);
        assert!(100 * rows <= 106 * ordinary_rows, "{state_count} states: {rows} / {ordinary_rows} rows");
    }
}
