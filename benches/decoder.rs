//! Prefill and decode speed of the CPU decoder, measured as `llama-batched-bench -npp 128 -ntg 16 -pps` does.
//!
//!     cargo bench --bench decoder -- [-m MODEL] [--threads N] [--sequences 1,5,32]

mod common;

use std::error::Error;
use std::time::Instant;

use clap::Parser;
use rrmaj::internals::{
    AttentionRow, Batch, CacheCapacity, Decoder, LoadMonitor, PAGE_TOKENS, PageId, StateRun, StateSource,
    Token,
};
use rrmaj::rules::Seed;

#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "1,5,32")]
    sequences: Vec<usize>,
    /// Pages of 16 tokens in the prompt that the sequences share
    #[arg(long, default_value_t = 8)]
    prompt_pages: usize,
    /// Number of runs per measurement; the median is reported
    #[arg(long, default_value_t = 3)]
    runs: usize,
    #[command(flatten)]
    model_args: common::ModelArgs,
}

/// Random tokens for `rows`, with logits for the last `logit_row_count` of them. The rows are that many
/// sequences of equal length, each with its own recurrent state.
fn build_batch(rows: Vec<AttentionRow>, logit_row_count: usize, vocab_size: usize) -> Batch {
    let tokens = rows
        .iter()
        .enumerate()
        .map(|(index, row)| Seed::new(0).at(index).at(row.position).below(vocab_size) as Token);
    let run_length = rows.len() / logit_row_count;
    let create_chain = |slot: usize| {
        let rows = slot * run_length..(slot + 1) * run_length;
        vec![StateRun { rows, source: StateSource::Slot(slot), destination: Some(slot) }]
    };
    Batch {
        state_chains: (0..logit_row_count).map(create_chain).collect(),
        tokens: tokens.collect(),
        logit_rows: (rows.len() - logit_row_count..rows.len()).collect(),
        rows,
        ..Batch::default()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let Options { sequences, prompt_pages, runs, model_args } = Options::parse();
    let ((cpu, file), max_sequences) =
        (model_args.open_model()?, sequences.iter().copied().max().unwrap_or(0));
    let (config, start) = (&file.config, Instant::now());
    let capacity =
        CacheCapacity { page_count: prompt_pages + max_sequences, state_count: max_sequences.max(1) };
    let mut decoder =
        Decoder::load(&cpu, &file.gguf, config, config.get_all_layers(), capacity, &LoadMonitor::default())?;
    println!("loaded in {:.2} s", start.elapsed().as_secs_f64());

    // The median rate of running all `batches`, in tokens per second.
    let mut measure_rate = |batches: &[Batch]| {
        let (token_count, mut rates) =
            (batches.iter().map(|batch| batch.rows.len()).sum::<usize>(), Vec::new());
        for _ in 0..runs.max(1) {
            let start = Instant::now();
            batches.iter().try_for_each(|batch| decoder.forward(&cpu, batch))?;
            rates.push(token_count as f64 / start.elapsed().as_secs_f64());
        }
        rates.sort_by(f64::total_cmp);
        Ok::<_, Box<dyn Error>>(rates[rates.len() / 2])
    };

    let (prompt, prompt_tokens): (Vec<PageId>, _) = ((0..prompt_pages).collect(), prompt_pages * PAGE_TOKENS);
    let prompt_rows = (0..prompt_tokens).map(|position| AttentionRow { position, pages: &prompt });
    println!(
        "prefill      {:8.1} tokens/s",
        measure_rate(&[build_batch(prompt_rows.collect(), 1, config.vocab_size)])?
    );

    let page_tables =
        Vec::from_iter((0..max_sequences).map(|index| [&prompt[..], &[prompt_pages + index]].concat()));
    for sequence_count in sequences {
        let batches = (prompt_tokens..prompt_tokens + PAGE_TOKENS).map(|position| {
            let rows = page_tables[..sequence_count].iter().map(|pages| AttentionRow { position, pages });
            build_batch(rows.collect(), sequence_count, config.vocab_size)
        });
        println!("decode × {sequence_count:<3} {:8.1} tokens/s", measure_rate(&Vec::from_iter(batches))?);
    }
    Ok(())
}
