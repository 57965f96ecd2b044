//! The throughput of concurrent chats, through the library or through any OpenAI-compatible server.
//!
//!     cargo bench --bench serve -- QUESTIONS.jsonl MODEL
//!     cargo bench --bench serve -- QUESTIONS.jsonl http://127.0.0.1:8000/v1
//!
//! Each client streams a greedy response to one `question` after another. Start `rrmaj serve` with `--agents 1`.

use std::error::Error;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use rrmaj::chat::{ChatEvent, ChatRequest, Message, Role};
use rrmaj::{Lab, Machine, Settings, Team};
use serde_json::{Value, json};

type BenchResult<T> = Result<T, Box<dyn Error>>;

const CLIENT_COUNT: usize = 32;
const REQUEST_COUNT: usize = 64;
const MAX_TOKENS: usize = 64;

#[tokio::main(flavor = "current_thread")]
async fn main() -> BenchResult<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let [path, target] = &arguments[..] else {
        return Err("expected QUESTIONS.jsonl, and a model or a URL".into());
    };
    let read_question =
        |line: &str| Ok(line.parse::<Value>()?["question"].as_str().ok_or("no question")?.to_owned());
    let text = std::fs::read_to_string(path)?;
    let questions: Vec<_> =
        text.lines().take(REQUEST_COUNT).map(read_question).collect::<BenchResult<_>>()?;
    if target.starts_with("http://") {
        // Without connection reuse, because llama-server closes a connection after streaming on it.
        let client = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build()?;
        return measure_throughput(&questions, async |question| {
            request_chat(&client, target, question).await
        })
        .await;
    }
    let lab = Lab::new(Settings::new(Team::plain(1)?).with_models([target]), Machine::default())?;
    measure_throughput(&questions, async |question| generate_chat(&lab, question).await).await
}

/// `run_chat` returns the numbers of prompt and completion tokens.
async fn measure_throughput(
    questions: &[String],
    run_chat: impl AsyncFn(&str) -> BenchResult<[u64; 2]>,
) -> BenchResult<()> {
    run_chat("Warm up.").await?;
    let start_time = Instant::now();
    let chats = stream::iter(questions).map(|question| run_chat(question));
    let counts: Vec<_> = chats.buffer_unordered(CLIENT_COUNT).try_collect().await?;
    let seconds = start_time.elapsed().as_secs_f64();
    let [prompt_tokens, completion_tokens] =
        [0, 1].map(|index| counts.iter().map(|pair| pair[index]).sum::<u64>());
    println!(
        "{:.1} tokens/s: {} requests, {prompt_tokens} prompt and {completion_tokens} completion tokens in {seconds:.1} s",
        completion_tokens as f64 / seconds,
        counts.len()
    );
    Ok(())
}

async fn generate_chat(lab: &Lab, question: &str) -> BenchResult<[u64; 2]> {
    let request = ChatRequest::new(vec![Message::new(Role::User, question)]);
    let mut events = lab.stream_chat(&request.with_temperature(0.0).with_max_tokens(MAX_TOKENS))?;
    loop {
        if let ChatEvent::Finished(response) = events.try_next().await?.ok_or("the stream ended early")? {
            return Ok([response.usage.prompt_tokens as u64, response.usage.completion_tokens as u64]);
        }
    }
}

async fn request_chat(client: &reqwest::Client, base_url: &str, question: &str) -> BenchResult<[u64; 2]> {
    let body = json!({
        "model": "maj", "messages": [{ "role": "user", "content": question }], "temperature": 0,
        "max_tokens": MAX_TOKENS, "stream": true, "stream_options": { "include_usage": true },
    });
    let request =
        client.post(format!("{base_url}/chat/completions")).header("content-type", "application/json");
    let text = request.body(body.to_string()).send().await?.error_for_status()?.text().await?;
    let read_usage = |line: &str| {
        let chunk: Value = line.strip_prefix("data: ")?.parse().ok()?;
        Some([chunk["usage"]["prompt_tokens"].as_u64()?, chunk["usage"]["completion_tokens"].as_u64()?])
    };
    Ok(text.lines().rev().find_map(read_usage).ok_or("the stream has no usage")?)
}
