//! The prompts, markers and stop tokens of the families whose templates are supplied to Ollama's files.

use super::*;
use crate::tokenizer::{Message, Role};

/// Loads `builder` as a file of Ollama's converter, which has no template.
fn load_ollama_tokenizer(builder: TokenizerBuilder, architecture: &str) -> Tokenizer {
    builder
        .without_key(gguf_metadata::CHAT_TEMPLATE_KEY)
        .with_metadata("general.architecture", to_string_value(architecture))
        .with_metadata("tokenizer.ggml.pre", to_string_value("default"))
        .with_special_token(gguf_metadata::BOS_KEY, "<s>")
        .load()
}

fn load_byte_level_family(architecture: &str, special_tokens: &[&str]) -> Tokenizer {
    let builder = TokenizerBuilder::new_byte_level("default")
        .with_tokens(CONTROL, special_tokens)
        .with_special_token(gguf_metadata::EOS_KEY, "<|endoftext|>")
        .with_metadata("tokenizer.ggml.scores", Value::Array(Vec::new()));
    load_ollama_tokenizer(builder, architecture)
}

fn build_gemma4_vocabulary() -> TokenizerBuilder {
    TokenizerBuilder::new_sentence_piece()
        .with_tokens(CONTROL, &["<|turn>", "<turn|>", "<|think|>"])
        .with_tokens(USER_DEFINED, &["<|channel>", "<channel|>", "<|tool_response>", "<|\"|>"])
        .with_metadata("tokenizer.ggml.merges", Value::Array(["t h", "h e"].map(to_string_value).into()))
}

fn render_chat(tokenizer: &Tokenizer, thinking: bool) -> String {
    let turns = [(Role::System, "S"), (Role::User, "U"), (Role::Assistant, "A"), (Role::User, "V")];
    let messages = turns.map(|(role, content)| Message::new(role, content));
    tokenizer.decode_prompt(&tokenizer.encode_prompt(&messages, thinking).unwrap())
}

/// Returns those of the special tokens `texts` that end a response.
fn filter_control_tokens<'a>(tokenizer: &Tokenizer, texts: &[&'a str]) -> Vec<&'a str> {
    let is_control = |text: &&str| tokenizer.is_control_token(tokenizer.encode_markup(text).unwrap()[0]);
    texts.iter().copied().filter(is_control).collect()
}

#[test]
fn gemma4_merges_by_rank_without_space_prefix() {
    let builder = build_gemma4_vocabulary().with_metadata("tokenizer.ggml.model", to_string_value("gemma4"));
    let tokenizer = builder.load();
    assert_eq!(builder.format_tokens(&tokenizer.encode_text("the é!").unwrap()), "th e ▁ é <0x21>");
    assert!(!tokenizer.has_space_prefix());
    assert!(!tokenizer.encode_text("<|\"|>").unwrap().contains(&builder.get_token_id("<|\"|>")));
}

#[test]
fn ollama_gemma_files_have_no_space_prefix() {
    assert!(!load_ollama_tokenizer(TokenizerBuilder::new_sentence_piece(), "gemma3").has_space_prefix());
    assert!(!load_ollama_tokenizer(build_gemma4_vocabulary(), "gemma4").has_space_prefix());
}

#[test]
fn gemma4_thought_channel_is_reasoning() {
    let tokenizer = load_ollama_tokenizer(build_gemma4_vocabulary(), "gemma4");
    let turns =
        "S<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n<|turn>user\nV<turn|>\n<|turn>model\n";
    assert_eq!(
        render_chat(&tokenizer, false),
        format!("<s><|turn>system\n{turns}<|channel>thought\n<channel|>")
    );
    assert_eq!(render_chat(&tokenizer, true), format!("<s><|turn>system\n<|think|>\n{turns}"));
    let format = tokenizer.reasoning_format().unwrap();
    assert_eq!(
        [&format.open, &format.close].map(|marker| marker.to_annotated_text()),
        ["<|channel>thought", "<channel|>"]
    );
    let texts = ["<|turn>", "<turn|>", "<|tool_response>", "<|channel>", "<channel|>"];
    assert_eq!(filter_control_tokens(&tokenizer, &texts), texts[..3]);
}

#[test]
fn gpt_oss_prompt_selects_the_channel() {
    let texts = ["<|start|>", "<|return|>", "<|call|>", "<|channel|>", "<|message|>", "<|end|>"];
    let tokenizer = load_byte_level_family("gptoss", &texts);
    assert_eq!(filter_control_tokens(&tokenizer, &texts), texts[..3]);
    let prompt = render_chat(&tokenizer, true);
    let expected_end = "<|start|>developer<|message|># Instructions\n\nS\n\n<|end|><|start|>user<|message|>U<|end|>\
        <|start|>assistant<|channel|>final<|message|>A<|end|><|start|>user<|message|>V<|end|>\
        <|start|>assistant<|channel|>analysis<|message|>";
    assert!(prompt.contains("Current date: 2024-07-26\n") && prompt.ends_with(expected_end), "{prompt}");
    assert_eq!(
        render_chat(&tokenizer, false),
        prompt + "<|end|><|start|>assistant<|channel|>final<|message|>"
    );
    assert!(tokenizer.supports_thinking());
}

#[test]
fn qwen35_prompt_opens_or_closes_the_block() {
    let tokenizer = load_byte_level_family("qwen35", &[]);
    let prompt = render_chat(&tokenizer, true);
    assert!(
        prompt.ends_with("A<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        "{prompt}"
    );
    assert_eq!(render_chat(&tokenizer, false), prompt + "\n</think>\n\n");
}

#[test]
fn gemma3_llama4_and_mistral3_render_all_turns() {
    let mistral_prompt = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A<|endoftext|>[INST]V[/INST]";
    let llama_turns = [
        ("system", "S<|eot|>"),
        ("user", "U<|eot|>"),
        ("assistant", "A<|eot|>"),
        ("user", "V<|eot|>"),
        ("assistant", ""),
    ]
    .map(|(role, text)| format!("<|header_start|>{role}<|header_end|>\n\n{text}"));
    let gemma_turns =
        ["user\nS\n\nU", "model\nA", "user\nV"].map(|turn| format!("<start_of_turn>{turn}<end_of_turn>\n"));
    let named_template = TokenizerBuilder::new_byte_level("tekken")
        .with_special_token(gguf_metadata::BOS_KEY, "<s>")
        .with_special_token(gguf_metadata::EOS_KEY, "<|endoftext|>")
        .with_template("mistral-v7-tekken");
    for (tokenizer, expected) in [
        (load_byte_level_family("mistral3", &[]), mistral_prompt.into()),
        (named_template.load(), mistral_prompt.into()),
        (load_byte_level_family("llama4", &[]), format!("<s>{}", llama_turns.concat())),
        (
            load_ollama_tokenizer(TokenizerBuilder::new_sentence_piece(), "gemma3"),
            format!("<s>{}<start_of_turn>model\n", gemma_turns.concat()),
        ),
    ] {
        assert_eq!(render_chat(&tokenizer, false), expected);
    }
}

#[test]
fn qwen35_keeps_combining_marks_in_their_word() {
    // The merge joins `e` and the first byte of U+0301.
    for (pre_tokenizer, expected) in [("qwen2", "e Ì ģ"), ("qwen35", "eÌ ģ")] {
        let builder = TokenizerBuilder::new_byte_level(pre_tokenizer)
            .with_tokens(NORMAL, &["eÌ"])
            .with_metadata("tokenizer.ggml.merges", Value::Array(vec![to_string_value("e Ì")]));
        assert_eq!(builder.format_tokens(&builder.load().encode_text("e\u{301}").unwrap()), expected);
    }
}

#[test]
fn ollama_list_of_stop_tokens_is_read() {
    let builder = TokenizerBuilder::new_byte_level("gpt-2").with_tokens(CONTROL, &["<|done|>"]);
    let id = builder.get_token_id("<|done|>");
    let builder =
        builder.with_metadata("tokenizer.ggml.eos_token_ids", Value::Array(vec![Value::I32(id as i32)]));
    assert!(builder.load().is_stop_token(id));
}
