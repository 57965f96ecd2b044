//! How long sequences stay in the KV cache.

use super::test_engine::{TestEngineOptions, get_cache_usage, run_to_completion, start_default_engine};
use super::workload::{GenerationTask, create_random_tokens};
use crate::backend::PAGE_TOKENS;
use crate::engine::{Engine, EngineConfig, ModelClient, Sequence};
use crate::tokenizer::Token;

fn start_caching_engine(page_count: usize) -> Engine {
    TestEngineOptions { page_count, config: EngineConfig::INTERACTIVE, ..Default::default() }.start()
}

/// Samples one token after `prompt` in a new group, and returns the rows that this computed.
fn count_prefill_rows(engine: &Engine, prompt: &[Token], last_token: Token) -> u64 {
    let initial_rows = engine.get_stats().computed_rows;
    let task = GenerationTask::new([prompt, &[last_token]].concat(), 0, 1);
    assert_eq!(
        run_to_completion(engine, task.run_in_new_group(engine)).unwrap(),
        task.compute_expected_output()
    );
    engine.get_stats().computed_rows - initial_rows
}

#[test]
fn later_request_reuses_cached_prefix() {
    let (engine, prompt) = (start_caching_engine(64), create_random_tokens(2, 100));
    assert_eq!([20, 21].map(|token| count_prefill_rows(&engine, &prompt, token)), [101, 1]);
}

#[test]
fn pages_are_freed_with_their_group_without_prefix_caching() {
    let (engine, prompt) = (start_default_engine(), create_random_tokens(2, 100));
    assert_eq!([20, 21].map(|token| count_prefill_rows(&engine, &prompt, token)), [101, 101]);
    assert_eq!(get_cache_usage(&engine, 0).allocated_pages, 0);
}

#[test]
fn least_recently_used_prefix_is_evicted_first() {
    // Each prompt takes four pages, and each reuse one more.
    let engine = start_caching_engine(9);
    let [first, second, third] = [1, 2, 3].map(|seed| create_random_tokens(seed, 3 * PAGE_TOKENS));
    let uncached_rows = first.len() as u64 + 1;
    let prompts = [(&first, 20), (&second, 20), (&first, 21), (&third, 20), (&first, 22), (&second, 21)];
    let rows = prompts.map(|(prompt, token)| count_prefill_rows(&engine, prompt, token));
    assert_eq!(rows, [uncached_rows, uncached_rows, 1, uncached_rows, 1, uncached_rows]);
}

#[test]
fn prefix_tree_size_is_bounded_by_page_count() {
    let (page_count, shared_prefix) = (12, create_random_tokens(0, 40));
    let engine = start_caching_engine(page_count);
    for seed in 1..200 {
        let prompt = [&shared_prefix[..seed % 40], &create_random_tokens(seed as u64, 30)].concat();
        run_to_completion(&engine, GenerationTask::new(prompt, seed, 8).run_in_new_group(&engine)).unwrap();
    }
    let usage = get_cache_usage(&engine, 0);
    assert_eq!(usage.allocated_pages, page_count);
    assert!(usage.node_count <= page_count * PAGE_TOKENS, "{usage:?}");
}

#[test]
fn pinned_prefix_is_prefilled_once_across_groups() {
    let (engine, prefix) = (start_default_engine(), create_random_tokens(2, 100));
    run_to_completion(&engine, async {
        let _guard = engine.pin_prefix(0, &prefix);
        for token in 20..23 {
            GenerationTask::new([&prefix[..], &[token]].concat(), 0, 1)
                .run_in_new_group(&engine)
                .await
                .unwrap();
        }
    });
    assert_eq!(engine.get_stats().computed_rows, 100 + 3);
}

#[test]
fn transient_client_releases_pages_when_request_ends() {
    let (engine, prompt) = (start_default_engine(), create_random_tokens(2, 3 * PAGE_TOKENS));
    let sequence = Sequence { model: 0, prompt: &prompt, completion: &[] };
    run_to_completion(&engine, async {
        let group = engine.open_group(0, 0).await;
        let logprobs = group.create_transient_client(0).compute_logprobs(sequence, &[], true).await.unwrap();
        assert_eq!(get_cache_usage(&engine, 0).allocated_pages, 0);
        assert_eq!(group.create_client(0).compute_logprobs(sequence, &[], true).await.unwrap(), logprobs);
        assert_eq!(get_cache_usage(&engine, 0).allocated_pages, 3);
    });
}
