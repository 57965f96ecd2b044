//! LongRoPE: each result equals a forward pass over exactly its own context, on either side of the original
//! context length.

use std::sync::LazyLock;

use super::test_engine::{UNCACHED_DRAFTS, run_to_completion};
use super::workload::create_random_tokens;
use crate::backend::{CacheCapacity, CpuBackend, Isa, SamplerOperation, SamplerOutput, SamplerRequest};
use crate::engine::{
    Engine, EngineConfig, GenerateRequest, KvCacheConfig, LocalRunner, ModelClient, Pooling, Sampling,
    Sequence,
};
use crate::gguf::test_support::get_fixture_directory;
use crate::model::{ModelFile, compute_uncached};
use crate::tokenizer::Token;
use crate::util::Seed;

/// Its original context length is 48.
static PHI: LazyLock<ModelFile> =
    LazyLock::new(|| ModelFile::open(&get_fixture_directory("phi3/model.gguf")).unwrap());
const PROMPT_LENGTH: usize = 44;
const TOKEN_COUNT: usize = 9;

/// Engines with the smallest cache that fits one sequence, and with a large one.
fn start_engines() -> impl Iterator<Item = Engine> {
    let min_page_count = KvCacheConfig::count_required_pages([PROMPT_LENGTH + TOKEN_COUNT]);
    let options = [min_page_count, 64].map(|count| {
        [EngineConfig::SWEEP, EngineConfig::INTERACTIVE, UNCACHED_DRAFTS].map(|config| (count, config))
    });
    options.into_iter().flatten().map(|(page_count, config)| {
        let kv_cache = KvCacheConfig::new(CacheCapacity::from_pages(page_count), [&PHI.config]);
        let runner = LocalRunner::load_on_backend(
            CpuBackend::new(1).unwrap(),
            std::slice::from_ref(&*PHI),
            kv_cache.capacity,
        );
        Engine::start(Box::new(runner.unwrap()), kv_cache, config).unwrap()
    })
}

fn run_reference_sampler(context: &[Token], operation: SamplerOperation) -> SamplerOutput {
    let [mut logits, _] = compute_uncached(&CpuBackend::new(1).unwrap(), &PHI.gguf, &PHI.config, context);
    let rows = vec![logits.pop().unwrap()];
    SamplerRequest { vocab_size: PHI.count_usable_tokens(), rows, operation }
        .compute_on_host(Isa::available()[0])
}

#[test]
fn generated_tokens_are_independent_of_max_tokens() {
    let (prompt, rng_key) = (create_random_tokens(1, PROMPT_LENGTH), Seed::new(1));
    let (pooling, sampling) = (Pooling::default(), Sampling { temperature: 0.0, top_p: 1.0 });
    let mut expected = prompt.clone();
    for _ in 0..TOKEN_COUNT {
        match run_reference_sampler(&expected, SamplerOperation::Sample { pooling, sampling, rng_key }) {
            SamplerOutput::Token(sample) => expected.push(sample.token),
            _ => panic!("the logits are not finite"),
        }
    }
    for engine in start_engines() {
        for max_tokens in [3, TOKEN_COUNT, TOKEN_COUNT] {
            let sequences = &[Sequence { model: 0, prompt: &prompt, completion: &[] }];
            let request =
                GenerateRequest { sequences, pooling, sampling, max_tokens, rng_key, rng_offset: 0 };
            let output = run_to_completion(&engine, async {
                engine.open_group(0, 0).await.create_client(0).generate(request).await.unwrap()
            });
            assert_eq!(output.tokens, expected[PROMPT_LENGTH..][..max_tokens]);
        }
    }
}

#[test]
fn logprobs_are_independent_of_later_tokens() {
    let tokens = create_random_tokens(2, PROMPT_LENGTH + TOKEN_COUNT);
    let compute_expected = |index: usize| match run_reference_sampler(
        &tokens[..index],
        SamplerOperation::Logprob { tokens: &tokens[index..=index] },
    ) {
        SamplerOutput::Logprob(logprob) => logprob,
        _ => panic!("the logits are not finite"),
    };
    let expected = Vec::from_iter((PROMPT_LENGTH..tokens.len()).map(compute_expected));
    let (prompt, scored) = tokens.split_at(PROMPT_LENGTH);
    for engine in start_engines() {
        let logprobs = run_to_completion(&engine, async {
            let client = engine.open_group(0, 0).await.create_client(0);
            client
                .compute_logprobs(Sequence { model: 0, prompt, completion: &[] }, scored, false)
                .await
                .unwrap()
        });
        assert_eq!(logprobs, expected);
    }
}
