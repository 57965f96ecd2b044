//! Generation workloads, and their expected output from the decoder without a cache, batching or sharing.

use futures::future::join_all;

use super::test_engine::{MODEL_FILES, run_to_completion};
use crate::backend::{CpuBackend, Isa, PAGE_TOKENS, SamplerOperation, SamplerOutput, SamplerRequest};
use crate::engine::{
    Engine, EngineError, GenerateOutput, GenerateRequest, ModelClient, ModelId, Pooling, RequestGroup,
    Sampling, Sequence,
};
use crate::model::{ModelFile, compute_uncached};
use crate::tokenizer::Token;
use crate::util::Seed;

const SAMPLING: Sampling = Sampling { temperature: 0.9, top_p: 0.95 };
/// The smallest cache for [`create_forking_tasks`]: two sequences of 80 + 32 tokens, each with a page to fork.
pub const MIN_PAGE_COUNT: usize = 16;

pub struct ReferenceOutput {
    /// `[token][vocab_size]`.
    pub logits: Vec<Vec<f32>>,
    /// `[token][hidden_size]`.
    pub hidden_states: Vec<Vec<f32>>,
}

pub fn run_reference_decoder(model: ModelId, tokens: &[Token]) -> ReferenceOutput {
    let ModelFile { gguf, config, .. } = &MODEL_FILES[model];
    let [logits, hidden_states] = compute_uncached(&CpuBackend::new(1).unwrap(), gguf, config, tokens);
    ReferenceOutput { logits, hidden_states }
}

/// Returns `token_count` random token ids, none of which is a control token.
pub fn create_random_tokens(seed: u64, token_count: usize) -> Vec<Token> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..token_count).map(|_| rng.u32(10..250)).collect()
}

/// One completion to generate.
#[derive(Clone)]
pub struct GenerationTask {
    /// The model id and prompt of each sequence. Multiple sequences are pooled.
    pub prompts: Vec<(ModelId, Vec<Token>)>,
    /// Selects both the RNG key and the client.
    pub index: usize,
    pub max_tokens: usize,
}

impl GenerationTask {
    /// A task for model 0.
    pub fn new(prompt: Vec<Token>, index: usize, max_tokens: usize) -> Self {
        Self { prompts: vec![(0, prompt)], index, max_tokens }
    }

    pub fn get_rng_key(&self) -> Seed {
        Seed::new(0).at(self.index)
    }

    pub fn build_sequences<'a>(&'a self, completion: &'a [Token]) -> Vec<Sequence<'a>> {
        self.prompts.iter().map(|(model, prompt)| Sequence { model: *model, prompt, completion }).collect()
    }

    /// The request for all tokens that `sequences` still lack.
    pub fn build_request<'a>(&self, sequences: &'a [Sequence<'a>]) -> GenerateRequest<'a> {
        let rng_offset = sequences[0].completion.len();
        GenerateRequest {
            sequences,
            pooling: Pooling::Lowest(1),
            sampling: SAMPLING,
            max_tokens: self.max_tokens - rng_offset,
            rng_key: self.get_rng_key(),
            rng_offset,
        }
    }

    /// Generates the completion with requests of up to `chunk_size` tokens.
    pub async fn run_in_chunks(
        &self,
        group: &RequestGroup,
        chunk_size: usize,
    ) -> Result<GenerateOutput, EngineError> {
        let mut output = GenerateOutput::default();
        while !output.is_stopped && output.tokens.len() < self.max_tokens {
            let sequences = self.build_sequences(&output.tokens);
            let mut request = self.build_request(&sequences);
            request.max_tokens = request.max_tokens.min(chunk_size);
            let chunk = group.create_client(self.index).generate(request).await?;
            append_output(&mut output, chunk);
        }
        Ok(output)
    }

    /// Generates the completion with one request, in a group of its own.
    pub async fn run_in_new_group(&self, engine: &Engine) -> Result<GenerateOutput, EngineError> {
        self.run_in_chunks(&engine.open_group(0, 0).await, usize::MAX).await
    }

    pub fn compute_expected_output(&self) -> GenerateOutput {
        let mut output = GenerateOutput::default();
        while output.tokens.len() < self.max_tokens {
            let compute_logits = |(model, prompt): &(ModelId, Vec<Token>)| {
                run_reference_decoder(*model, &[&prompt[..], &output.tokens].concat()).logits.pop().unwrap()
            };
            let rows: Vec<_> = self.prompts.iter().map(compute_logits).collect();
            let rng_key = self.get_rng_key().at(output.tokens.len());
            let operation =
                SamplerOperation::Sample { pooling: Pooling::Lowest(1), sampling: SAMPLING, rng_key };
            let request = SamplerRequest { vocab_size: rows[0].len(), rows, operation };
            let SamplerOutput::Token(sample) = request.compute_on_host(Isa::available()[0]) else {
                panic!("the logits are not finite")
            };
            if MODEL_FILES[0].tokenizer.is_control_token(sample.token) {
                return GenerateOutput { is_stopped: true, ..output };
            }
            output.tokens.push(sample.token);
            output.dissent.extend(sample.dissent);
        }
        output
    }
}

pub fn append_output(output: &mut GenerateOutput, increment: GenerateOutput) {
    output.tokens.extend(increment.tokens);
    output.dissent.extend(increment.dissent);
    output.is_stopped = increment.is_stopped;
}

/// 36 tasks on both models, whose prompts fork inside pages, at page boundaries and not at all.
pub fn create_forking_tasks(seed: u64) -> Vec<GenerationTask> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut prompts = vec![create_random_tokens(seed, 70)];
    for _ in 0..9 {
        let parent = &prompts[rng.usize(..prompts.len())];
        let fork_positions = [rng.usize(1..=parent.len()), PAGE_TOKENS, parent.len()];
        let shared_length = fork_positions[rng.usize(..3)].min(parent.len()).min(70);
        prompts
            .push([&parent[..shared_length], &create_random_tokens(rng.u64(..), rng.usize(..10))].concat());
    }
    let create_task = |_| {
        let sequence_count = [1, 1, 2][rng.usize(..3)];
        let prompts =
            (0..sequence_count).map(|_| (rng.usize(..2), prompts[rng.usize(..10)].clone())).collect();
        GenerationTask { prompts, index: rng.usize(..3), max_tokens: rng.usize(1..=32) }
    };
    (0..36).map(create_task).collect()
}

/// Runs all `tasks` concurrently, `group_size` to a group.
pub fn run_tasks(
    engine: &Engine,
    tasks: &[GenerationTask],
    group_size: usize,
    chunk_size: usize,
) -> Vec<GenerateOutput> {
    let groups = tasks.chunks(group_size).enumerate().map(async |(rank, tasks)| {
        // An estimate of zero tokens passes admission whatever the cache size.
        let group = engine.open_group(rank, 0).await;
        join_all(tasks.iter().map(async |task| task.run_in_chunks(&group, chunk_size).await.unwrap())).await
    });
    run_to_completion(engine, join_all(groups)).concat()
}
