//! Every fixture decodes through the engine, with forks and evictions, to the same bits as in one uncached pass. The
//! model's tests compare that pass with transformers.

use super::test_engine::run_to_completion;
use super::workload::create_random_tokens;
use crate::backend::{
    CacheCapacity, CpuBackend, Isa, PAGE_TOKENS, SamplerOperation, SamplerOutput, SamplerRequest,
};
use crate::engine::{Engine, EngineConfig, KvCacheConfig, LocalRunner, ModelClient, Sequence};
use crate::gguf::test_support::{get_fixture_directory, list_fixture_names, open_fixture};
use crate::model::{ModelFile, compute_uncached};
use crate::tokenizer::Token;

/// Exceeds every fixture's window and chunk length.
const TOKEN_COUNT: usize = 48;
/// The tokens that one sequence decodes before the next has its turn.
const TURN_LENGTH: usize = 10;

/// Returns sequences that fork inside a page, at a page boundary, and after the first window.
fn create_forking_sequences() -> [Vec<Token>; 4] {
    let trunk = create_random_tokens(0, TOKEN_COUNT);
    [TOKEN_COUNT, 7, PAGE_TOKENS, 29]
        .map(|length| [&trunk[..length], &create_random_tokens(length as u64, TOKEN_COUNT - length)].concat())
}

/// Returns the log-probability of each token after the first.
fn compute_expected_logprobs(file: &ModelFile, tokens: &[Token]) -> Vec<f32> {
    let [logits, _] = compute_uncached(&CpuBackend::new(1).unwrap(), &file.gguf, &file.config, tokens);
    let compute_logprob = |(row, token): (Vec<f32>, &[Token])| {
        let operation = SamplerOperation::Logprob { tokens: token };
        match (SamplerRequest { vocab_size: file.count_usable_tokens(), rows: vec![row], operation })
            .compute_on_host(Isa::available()[0])
        {
            SamplerOutput::Logprob(logprob) => logprob,
            _ => panic!("the logits are not finite"),
        }
    };
    logits.into_iter().zip(tokens[1..].chunks(1)).map(compute_logprob).collect()
}

/// Scores `sequences` in turns, with one request per token. Returns the log-probabilities and the computed row count.
fn decode_in_turns(
    file: &ModelFile,
    capacity: CacheCapacity,
    sequences: &[Vec<Token>],
) -> (Vec<Vec<f32>>, u64) {
    let runner =
        LocalRunner::load_on_backend(CpuBackend::new(1).unwrap(), std::slice::from_ref(file), capacity)
            .unwrap();
    let kv_cache = KvCacheConfig::new(capacity, [&file.config]);
    let engine = Engine::start(Box::new(runner), kv_cache, EngineConfig::INTERACTIVE).unwrap();
    let mut logprobs = vec![Vec::new(); sequences.len()];
    run_to_completion(&engine, async {
        let client = engine.open_group(0, 0).await.create_client(0);
        for turn_start in (1..TOKEN_COUNT).step_by(TURN_LENGTH) {
            for (tokens, logprobs) in sequences.iter().zip(&mut logprobs) {
                for index in turn_start..TOKEN_COUNT.min(turn_start + TURN_LENGTH) {
                    let sequence = Sequence { model: 0, prompt: &tokens[..index], completion: &[] };
                    logprobs.extend(
                        client.compute_logprobs(sequence, &tokens[index..=index], false).await.unwrap(),
                    );
                }
            }
        }
    });
    (logprobs, engine.get_stats().computed_rows)
}

#[test]
fn every_architecture_matches_uncached_decoder_with_forks_and_evictions() {
    let sequences = create_forking_sequences();
    let min_page_count = KvCacheConfig::count_required_pages([TOKEN_COUNT]);
    for name in list_fixture_names() {
        let file = ModelFile::open(open_fixture(&get_fixture_directory(&name)).path()).unwrap();
        let expected =
            Vec::from_iter(sequences.iter().map(|tokens| compute_expected_logprobs(&file, tokens)));
        let [small_cache_rows, large_cache_rows] =
            [(min_page_count, 3), (64, 64)].map(|(page_count, state_count)| {
                let (logprobs, row_count) =
                    decode_in_turns(&file, CacheCapacity { page_count, state_count }, &sequences);
                assert_eq!(logprobs, expected, "{name} with {page_count} pages");
                row_count
            });
        assert!(small_cache_rows > large_cache_rows, "{name} recomputed no evicted row");
    }
}
