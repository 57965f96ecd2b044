//! candle-transformers' single-sequence loop on a Llama-architecture GGUF file, for comparison.
//!
//!     cargo bench --bench candle --config profile.release.package.candle-transformers.opt-level=3 -- FILE

use std::error::Error;
use std::time::Instant;

use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;

const PROMPT_TOKENS: usize = 128;
const COMPLETION_TOKENS: usize = 16;

fn main() -> Result<(), Box<dyn Error>> {
    let path =
        std::env::args().skip(1).find(|argument| argument != "--bench").ok_or("expected a GGUF file")?;
    let mut file = std::fs::File::open(path)?;
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
    // The first round also repacks the weights.
    for round in ["cold", "warm"] {
        let start = Instant::now();
        let mut token = model
            .forward(&Tensor::ones((1, PROMPT_TOKENS), DType::U32, &Device::Cpu)?, 0)?
            .argmax_keepdim(1)?;
        let (prefill_rate, start) = (PROMPT_TOKENS as f64 / start.elapsed().as_secs_f64(), Instant::now());
        for position in PROMPT_TOKENS..PROMPT_TOKENS + COMPLETION_TOKENS {
            token = model.forward(&token, position)?.argmax_keepdim(1)?;
        }
        let decode_rate = COMPLETION_TOKENS as f64 / start.elapsed().as_secs_f64();
        println!("{round}: prefill {prefill_rate:.1} tokens/s, decode {decode_rate:.1} tokens/s");
    }
    Ok(())
}
