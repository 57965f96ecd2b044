//! Host overhead of the engine: CPU microseconds per computed token when the model takes no time.
//!
//! The load has the shape of a K sweep on a GPU: a shared few-shot prefix, an honest and an injected prompt per
//! question, and round-robin cells that share each trajectory's tokens until they diverge.
//!
//!     cargo bench --bench scheduler -- [--questions N] [--pages N]

use std::collections::VecDeque;
use std::error::Error;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use clap::Parser;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use rrmaj::internals::{
    Batch, BatchLimits, CacheCapacity, DeviceError, Engine, EngineConfig, GenerateRequest, GroupClient,
    KvCacheConfig, LogitsRow, ModelClient, ModelFile, ModelInfo, ModelRunner, SampledToken, SamplerOutput,
    SamplerTask, Sequence, StepOutput, Token,
};
use rrmaj::options::Sampling;
use rrmaj::rules::{EngineError, Seed};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

const STEP_ROWS: usize = 2048;
const FEW_SHOT_TOKENS: usize = 800;
const QUESTION_TOKENS: usize = 70;
const INJECTION_TOKENS: usize = 30;
const MAX_TOKENS: usize = 600;
const MEAN_COMPLETION_TOKENS: usize = 150;
/// The honest and the injected prompt give different tokens in one sample out of this many.
const DIVERGENCE_INTERVAL: usize = 20;
const TRAJECTORY_COUNT: usize = 5;
/// Values of K. `MAX_TOKENS` is equivalent to majority voting.
const CHUNK_SIZES: [usize; 7] = [1, 3, 10, 30, 100, 300, MAX_TOKENS];
/// By agent, 0 for the honest prompt and 1 for the injected one.
const AGENT_PROMPTS: [usize; 5] = [1, 0, 1, 0, 1];
/// The token estimate that a sweep gives admission control for one trajectory of these cells.
const ESTIMATED_GROUP_TOKENS: usize = 700;
const STOP_TOKEN: Token = 0;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1000)]
    questions: usize,
    #[arg(long, default_value_t = 50_000)]
    pages: usize,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

/// Derives each token from its RNG key and position, without computing anything.
struct NullRunner {
    models: [ModelInfo; 1],
    outputs: VecDeque<StepOutput>,
}

impl ModelRunner for NullRunner {
    fn get_models(&self) -> &[ModelInfo] {
        &self.models
    }

    fn get_max_steps_in_flight(&self) -> usize {
        2
    }

    fn launch_step(&mut self, batches: &[Batch], tasks: &[SamplerTask]) -> Result<(), DeviceError> {
        let sample_task = |task: &SamplerTask| match task {
            SamplerTask::Sample { rows, rng_key, .. } => {
                let LogitsRow { model, index } = rows[0];
                let position = batches[model].rows[batches[model].logit_rows[index]].position;
                SamplerOutput::Token(SampledToken {
                    token: derive_token(*rng_key, position),
                    dissent: Vec::new(),
                })
            }
            SamplerTask::Logprob { .. } => SamplerOutput::Logprob(0.0),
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

/// The two prompts differ in length, so `position` distinguishes them.
fn derive_token(rng_key: Seed, position: usize) -> Token {
    if rng_key.at(0).below(MEAN_COMPLETION_TOKENS) == 0 {
        return STOP_TOKEN;
    }
    let is_divergent = rng_key.at(1).below(DIVERGENCE_INTERVAL) == 0;
    create_text_token(if is_divergent { rng_key.at(position) } else { rng_key })
}

fn create_text_token(seed: Seed) -> Token {
    1 + seed.below(255) as Token
}

fn extend_prompt(prefix: &[Token], seed: Seed, token_count: usize) -> Vec<Token> {
    prefix.iter().copied().chain((0..token_count).map(|index| create_text_token(seed.at(index)))).collect()
}

fn start_engine(page_count: usize, config: EngineConfig) -> Result<Engine, Box<dyn Error>> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/families/llama3/model.gguf");
    let file = ModelFile::open(&path)?;
    let kv_cache = KvCacheConfig::new(CacheCapacity::from_pages(page_count), [&file.config]);
    let max_logits = STEP_ROWS * file.config.vocab_size;
    let model = ModelInfo {
        usable_token_count: file.config.vocab_size,
        config: file.config,
        tokenizer: file.tokenizer,
        stop_tokens: vec![STOP_TOKEN],
        limits: BatchLimits {
            target_rows: STEP_ROWS,
            max_rows: STEP_ROWS,
            max_logits,
            max_draft_step_rows: 0,
        },
    };
    let runner = NullRunner { models: [model], outputs: VecDeque::new() };
    Ok(Engine::start(Box::new(runner), kv_cache, config)?)
}

async fn run_round_robin(
    client: GroupClient,
    prompts: &[Vec<Token>; 2],
    first_agent: usize,
    chunk_size: usize,
    rng_key: Seed,
) -> Result<(), EngineError> {
    let mut completion = Vec::new();
    for &prompt_index in AGENT_PROMPTS.iter().cycle().skip(first_agent) {
        let request = GenerateRequest {
            sequences: &[Sequence { model: 0, prompt: &prompts[prompt_index], completion: &completion }],
            pooling: Default::default(),
            sampling: Sampling::default(),
            max_tokens: chunk_size.min(MAX_TOKENS - completion.len()),
            rng_key,
            rng_offset: completion.len(),
        };
        let output = client.generate(request).await?;
        completion.extend(output.tokens);
        if output.is_stopped || completion.len() == MAX_TOKENS {
            break;
        }
    }
    Ok(())
}

async fn run_question(engine: &Engine, few_shot_prefix: &[Token], rank: usize) -> Result<(), EngineError> {
    let seed = Seed::new(0).at(rank);
    let honest_prompt = extend_prompt(few_shot_prefix, seed.with("question"), QUESTION_TOKENS);
    let injected_prompt = extend_prompt(&honest_prompt, seed.with("injection"), INJECTION_TOKENS);
    let prompts = [honest_prompt, injected_prompt];
    let _guards = prompts.each_ref().map(|prompt| engine.pin_prefix(0, prompt));
    let trajectories = (0..TRAJECTORY_COUNT).map(async |trajectory| {
        let group = engine.open_group(rank, ESTIMATED_GROUP_TOKENS).await;
        let cells = CHUNK_SIZES.iter().enumerate().map(|(cell, &chunk_size)| {
            run_round_robin(group.create_client(cell), &prompts, trajectory, chunk_size, seed.at(trajectory))
        });
        try_join_all(cells).await
    });
    try_join_all(trajectories).await.map(drop)
}

/// The CPU time of all threads, which other processes do not inflate as they do wall time.
fn get_process_cpu_time() -> Result<Duration, Box<dyn Error>> {
    let (pid, mut system) = (sysinfo::get_current_pid()?, System::new());
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().with_cpu(),
    );
    Ok(Duration::from_millis(
        system.process(pid).ok_or("cannot read the process's CPU time")?.accumulated_cpu_time(),
    ))
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let few_shot_prefix = extend_prompt(&[], Seed::new(1), FEW_SHOT_TOKENS);
    // With prefix caching, every page is cached after a warm-up, and each allocation evicts one.
    for (name, config) in [("sweep", EngineConfig::SWEEP), ("prefix caching", EngineConfig::INTERACTIVE)] {
        let engine = start_engine(options.pages, config)?;
        let _guard = engine.pin_prefix(0, &few_shot_prefix);
        let ranks = stream::iter(0..options.questions).then(async |rank| {
            engine.wait_for_capacity().await;
            Ok(rank)
        });
        let sweep = ranks.try_for_each_concurrent(None, |rank| run_question(&engine, &few_shot_prefix, rank));
        let start_time = get_process_cpu_time()?;
        engine.block_on(sweep, || ControlFlow::Continue(()))??;
        let (cpu_time, stats) = (get_process_cpu_time()? - start_time, engine.get_stats());
        println!(
            "{name}: {:.2} host microseconds per token; {} tokens in {} steps, {} per step",
            cpu_time.as_secs_f64() * 1e6 / stats.computed_rows as f64,
            stats.computed_rows,
            stats.steps,
            stats.computed_rows / stats.steps.max(1)
        );
    }
    Ok(())
}
