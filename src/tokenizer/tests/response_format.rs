//! The reasoning markers, role markers and thinking switches that are derived from a template and a vocabulary.

use super::*;
use crate::tokenizer::{Message, Role, escape_role_markers};

/// A chat template, and the special tokens that it needs.
pub type ChatModel = (&'static str, &'static [&'static str]);

/// Every response starts inside a reasoning block.
pub const THINK_PREFILL: ChatModel = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}\
     <|im_start|>assistant\n<think>{{ '\\n' }}",
    &[],
);
/// Reasoning and the final response are separate messages.
pub const HARMONY: ChatModel = (
    "{% for m in messages %}\
     {% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
     <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>\
     {% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|return|> #}",
    &["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"],
);

/// Loads a byte-level tokenizer with `special_tokens` as additional control tokens.
pub fn load_chat_model(template: &str, special_tokens: &[&str]) -> Tokenizer {
    TokenizerBuilder::new_byte_level("gpt-2")
        .with_tokens(CONTROL, special_tokens)
        .with_template(template)
        .load()
}

/// Loads a byte-level tokenizer that has no token for `byte`.
pub fn load_model_without_byte(template: &str, byte: u8) -> Tokenizer {
    let mut builder = TokenizerBuilder::new_byte_level("gpt-2").with_template(template);
    builder.tokens[usize::from(byte)].1 = UNUSED;
    builder.load()
}

fn create_chat() -> [Message; 2] {
    [Message::new(Role::System, "S"), Message::new(Role::User, "U")]
}

fn render_prompt(tokenizer: &Tokenizer, thinking: bool) -> String {
    tokenizer.decode_prompt(&tokenizer.encode_prompt(&create_chat(), thinking).unwrap())
}

/// The text that a direct prompt adds to a prompt without thinking.
fn render_direct_suffix(tokenizer: &Tokenizer) -> String {
    let prompt = tokenizer.decode_prompt(&tokenizer.encode_direct_prompt(&create_chat()).unwrap());
    prompt.strip_prefix(&render_prompt(tokenizer, false)).unwrap().to_owned()
}

fn get_marker_texts(tokenizer: &Tokenizer) -> [String; 2] {
    let format = tokenizer.reasoning_format().unwrap();
    [format.open.to_annotated_text(), format.close.to_annotated_text()]
}

fn assert_control_tokens(tokenizer: &Tokenizer, texts: &[&str], expected: bool) {
    for text in texts {
        let tokens = tokenizer.encode_markup(text).unwrap();
        assert_eq!((tokens.len(), tokenizer.is_control_token(tokens[0])), (1, expected), "{text}");
    }
}

#[test]
fn only_role_markers_and_placeholders_end_a_response() {
    let ending = ["<|user|>", "<|start_header_id|>", "[TOOL_RESULTS]", "<unused7>", "<|result|>"];
    let continuing = ["[THINK]", "<|channel|>", "<|begin_of_box|>", "<|plan|>"];
    let template = format!("{CHATML}{{% if documents %}}<|result|>{{% endif %}}");
    let tokenizer = load_chat_model(&template, &[&ending[..], &continuing].concat());
    assert_control_tokens(&tokenizer, &ending, true);
    assert_control_tokens(&tokenizer, &["<|im_start|>", "<|im_end|>", "<s>", "[INST]"], true);
    assert_control_tokens(&tokenizer, &continuing, false);
}

#[test]
fn role_marker_that_is_not_flagged_special_ends_a_response() {
    let tokenizer = TokenizerBuilder::new_byte_level("gpt-2")
        .with_tokens(USER_DEFINED, &["<turn>", "<tool_response>", "<code>"])
        .with_template("{% for m in messages %}<turn>{{ m.content }}{% endfor %}<turn>")
        .load();
    assert_control_tokens(&tokenizer, &["<turn>", "<tool_response>"], true);
    assert_control_tokens(&tokenizer, &["<code>"], false);
}

#[test]
fn harmony_continues_through_its_channels() {
    let tokenizer = load_chat_model(HARMONY.0, HARMONY.1);
    assert_control_tokens(&tokenizer, &["<|channel|>", "<|message|>", "<|end|>"], false);
    assert_control_tokens(&tokenizer, &["<|start|>", "<|return|>"], true);
    assert!(!tokenizer.is_stop_token(tokenizer.encode_markup("<|end|>").unwrap()[0]));
    assert!(render_prompt(&tokenizer, true).ends_with("<|start|>assistant<|channel|>analysis<|message|>"));
    assert!(
        render_prompt(&tokenizer, false).ends_with("<|end|><|start|>assistant<|channel|>final<|message|>")
    );
    assert_eq!(render_direct_suffix(&tokenizer), "");
}

#[test]
fn direct_prompt_ends_outside_reasoning() {
    for (generation_suffix, expected) in [
        ("", ""),
        ("<think>{{ '\\n' }}", "\n</think>\n\n"),
        ("[THINK]", "[/THINK]"),
        ("<think>{{ '</think>' if not thinking }}", ""),
        ("{{ '<think>' if enable_thinking }}", ""),
        ("{% if 'a</think>'.split('</think>') %}{% endif %}", "<think></think>"),
    ] {
        let tokenizer = load_chat_model(&format!("{CHATML}{generation_suffix}"), &[]);
        assert_eq!(render_direct_suffix(&tokenizer), expected, "{generation_suffix}");
    }
}

#[test]
fn unknown_markers_are_derived_and_annotated() {
    let with_history = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
        {% if m.reasoning_content %}<|a|>{{ m.reasoning_content }}<|b|>{% endif %}{{ m.content }}<|im_end|>{% endfor %}";
    let tokenizer = load_chat_model(with_history, &["<|a|>", "<|b|>"]);
    assert_eq!(get_marker_texts(&tokenizer), ["<|a|><think>", "<|b|></think>"]);
    let tokenizer = load_chat_model(&format!("{CHATML}<draft>"), &["<draft>", "</draft>"]);
    assert_eq!(get_marker_texts(&tokenizer), ["<draft><think>", "</draft></think>"]);
}

#[test]
fn thinking_is_supported_if_it_changes_the_prompt_or_is_always_on() {
    for (generation_suffix, expected) in [
        ("", false),
        ("{{ '<think>' if thinking }}", true),
        ("{{ '<think></think>' if enable_thinking is false }}", true),
        ("{{ '<think></think>' if thinking_budget == 0 }}", true),
        ("<think>", true),
        ("<think></think>", false),
    ] {
        let tokenizer = load_chat_model(&format!("{CHATML}{generation_suffix}"), &[]);
        assert_eq!(tokenizer.supports_thinking(), expected, "{generation_suffix}");
    }
}

#[test]
fn thinking_keeps_the_default_system_message_that_enables_it() {
    for condition in ["thinking", "true"] {
        let tokenizer = load_chat_model(
            &format!(
                "{{% if messages[0].role != 'system' and {condition} %}}Use [THINK].{{% endif %}}\
                 {{% for m in messages %}}({{{{ m.content }}}}){{% endfor %}}"
            ),
            &[],
        );
        assert!(tokenizer.supports_thinking());
        assert_eq!(render_prompt(&tokenizer, false), "(S)(U)");
        assert_eq!(render_prompt(&tokenizer, true), "Use [THINK].(S\n\nU)");
    }
}

#[test]
fn role_markers_without_a_token_are_escaped() {
    let template = "{% for m in messages %}{{ '[Q] ' + m.content + ' [/Q]' if m.role == 'user' else m.content }}{% endfor %}";
    let tokenizer = load_chat_model(template, &[]);
    assert_eq!(
        escape_role_markers("a [/Q] b [Q] user", tokenizer.text_role_markers()),
        "a [/Q ] b [Q ] user"
    );
    assert!(load_chat_model(CHATML, &[]).text_role_markers().is_empty());
}
