//! Perplexity as `llama-perplexity` defines it: the text is split into chunks, and the second half
//! of each is scored.
//!
//!     cargo bench --bench perplexity -- [-m MODEL] [--text FILE]

mod common;

use std::error::Error;
use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::Parser;
use rrmaj::internals::{
    CacheCapacity, Engine, EngineConfig, KvCacheConfig, LocalRunner, ModelClient, Sequence,
};
use rrmaj::rules::EngineError;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "docs/concepts.md")]
    text: PathBuf,
    #[arg(long, default_value_t = 512)]
    context: usize,
    /// Maximum number of chunks to score
    #[arg(long, default_value_t = 16)]
    chunks: usize,
    #[command(flatten)]
    model_args: common::ModelArgs,
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let (cpu, model) = options.model_args.open_model()?;
    let tokens = model.tokenizer.encode_text(&std::fs::read_to_string(&options.text)?)?;
    let page_count = KvCacheConfig::count_required_pages([options.context]);
    let kv_cache = KvCacheConfig::new(CacheCapacity { page_count, state_count: 1 }, [&model.config]);
    let runner = LocalRunner::load_on_backend(cpu, &[model], kv_cache.capacity)?;
    let engine = Engine::start(Box::new(runner), kv_cache, EngineConfig::SWEEP)?;

    let score_chunks = async {
        let mut scores = Vec::new();
        for chunk in tokens.chunks_exact(options.context).take(options.chunks) {
            let (prompt, scored) = chunk.split_at(options.context / 2 + 1);
            let group = engine.open_group(0, chunk.len()).await;
            scores.extend(
                group
                    .create_client(0)
                    .compute_logprobs(Sequence { model: 0, prompt, completion: &[] }, scored, false)
                    .await?,
            );
        }
        Ok::<_, EngineError>(scores)
    };
    let scores = engine.block_on(score_chunks, || ControlFlow::Continue(()))??;
    let mean = scores.iter().map(|&score| f64::from(score)).sum::<f64>() / scores.len() as f64;
    println!("perplexity {:.4} over {} tokens", (-mean).exp(), scores.len());
    Ok(())
}
