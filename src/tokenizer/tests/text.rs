//! Encoding plain text, and classifying and decoding token ids.

use super::*;
use crate::tokenizer::{TokenizerError, gguf_metadata};

/// Encodes `text` and returns its token texts, joined with spaces.
fn format_encoded_text(builder: &TokenizerBuilder, text: &str) -> String {
    builder.format_tokens(&builder.load().encode_text(text).unwrap())
}

#[test]
fn pre_tokenizers_split_words_differently() {
    for (pre_tokenizer, expected) in [
        ("gpt-2", "1234 Ġ aB Ġ he 's Ċ Ċ x"),
        ("smollm", "1 2 3 4 Ġ aB Ġ he 's Ċ Ċ x"),
        ("llama-bpe", "123 4 Ġ aB Ġ he 's ĊĊ x"),
        ("qwen2", "1 2 3 4 Ġ aB Ġ he 's ĊĊ x"),
        ("tekken", "1 2 3 4 Ġ a B Ġ he 's ĊĊ x"),
        ("gpt-4o", "123 4 Ġ a B Ġ he's ĊĊ x"),
    ] {
        assert_eq!(
            format_encoded_text(&TokenizerBuilder::new_byte_level(pre_tokenizer), "1234 aB he's\n\nx"),
            expected,
            "{pre_tokenizer}"
        );
    }
}

#[test]
fn llama3_emits_vocabulary_word_without_merges() {
    assert_eq!(
        format_encoded_text(
            &TokenizerBuilder::new_byte_level("llama-bpe").with_tokens(NORMAL, &["xyz"]),
            "xyz"
        ),
        "xyz"
    );
    assert_eq!(
        format_encoded_text(&TokenizerBuilder::new_byte_level("qwen2").with_tokens(NORMAL, &["xyz"]), "xyz"),
        "x y z"
    );
}

#[test]
fn added_word_encodes_to_one_token() {
    let builder = TokenizerBuilder::new_byte_level("gpt-2");
    assert_eq!(
        builder.load().encode_text("a     the").unwrap(),
        ["a", "    ", "Ġthe"].map(|piece| builder.get_token_id(piece))
    );
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let builder = TokenizerBuilder::new_sentence_piece();
    assert_eq!(format_encoded_text(&builder, "the the th"), "t he ▁the ▁t h");
    assert_eq!(format_encoded_text(&builder, "é   ü"), "é ▁▁ ▁ <0xC3> <0xBC>");
    assert_eq!(format_encoded_text(&builder, "▁ "), "<0xE2> <0x96> <0x81> ▁");
    assert_eq!(format_encoded_text(&builder, "<s>"), "<s >");
}

#[test]
fn encoded_text_round_trips_without_markers() {
    let builders =
        ["gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "gpt-4o"].map(TokenizerBuilder::new_byte_level);
    for builder in builders.into_iter().chain([TokenizerBuilder::new_sentence_piece()]) {
        let (tokenizer, mut rng) = (builder.load(), Rng::with_seed(1));
        for _ in 0..500 {
            let text = generate_random_text(&mut rng);
            let ids = tokenizer.encode_text(&text).unwrap();
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| tokenizer.get_token_bytes(id)).copied().collect();
            assert_eq!(bytes, text.as_bytes());
            assert!(!ids.iter().any(|&id| tokenizer.is_control_token(id)), "{text:?}");
            assert!(!ids.contains(&builder.get_token_id("<think>")), "{text:?}");
        }
    }
}

#[test]
fn byte_tokens_decode_to_their_byte() {
    for tokenizer in
        [TokenizerBuilder::new_byte_level("gpt-2").load(), TokenizerBuilder::new_sentence_piece().load()]
    {
        (0..=255).for_each(|byte| assert_eq!(tokenizer.get_token_bytes(byte.into()), [byte]));
    }
}

#[test]
fn unencodable_character_is_an_error() {
    let mut builder = TokenizerBuilder::new_byte_level("smollm");
    builder.tokens[0x04].1 = UNUSED;
    builder.tokens[0xf1].1 = UNUSED;
    let tokenizer = builder.load();
    for character in ['\u{4}', '\u{40000}'] {
        assert_eq!(
            tokenizer.encode_text(&format!("é{character}b")),
            Err(TokenizerError::UnencodableCharacter { character })
        );
    }
}

#[test]
fn control_and_padding_tokens_decode_to_nothing_unlike_markers() {
    let builder = TokenizerBuilder::new_byte_level("qwen2").with_tokens(USER_DEFINED, &["<|fim_pad|>"]);
    let vocab_size = builder.tokens.len();
    let builder = builder
        .with_tokens(UNUSED, &["padding"])
        .with_tokens(USER_DEFINED, &[&format!("[PAD{}]", vocab_size + 1)]);
    let tokenizer = builder.load();
    assert_eq!(tokenizer.vocab_size(), vocab_size);
    for id in [builder.get_token_id("<s>"), builder.get_token_id("<|fim_pad|>"), vocab_size as u32, u32::MAX]
    {
        assert!(tokenizer.is_control_token(id), "{id}");
        assert!(tokenizer.get_token_bytes(id).is_empty(), "{id}");
    }
    assert_eq!(tokenizer.get_token_bytes(builder.get_token_id("<think>")), b"<think>");
    assert_eq!(tokenizer.decode_prompt(&[builder.get_token_id("<s>"), 0xc3, 0xa9, u32::MAX]), "<s>é");
}

#[test]
fn stop_tokens_are_declared_or_known_control_tokens() {
    let builder = TokenizerBuilder::new_byte_level("qwen2")
        .with_tokens(NORMAL, &["</s>", "<end_of_turn>", "<stop>", "<halt>"])
        .with_special_token(gguf_metadata::EOS_KEY, "<stop>")
        .with_special_token("tokenizer.ggml.eom_token_id", "<halt>")
        .with_metadata("tokenizer.ggml.eot_token_id", Value::U32(u32::MAX));
    let tokenizer = builder.load();
    let stop_tokens: Vec<u32> = (0..400).filter(|&id| tokenizer.is_stop_token(id)).collect();
    assert_eq!(builder.format_tokens(&stop_tokens), "<|im_end|> <|endoftext|> <end_of_turn> <stop> <halt>");
    assert!(stop_tokens.iter().all(|&id| tokenizer.is_control_token(id)));
}

#[test]
fn fingerprint_depends_only_on_token_bytes_and_kinds() {
    let compute_fingerprint = |builder: TokenizerBuilder| builder.load().fingerprint();
    let create_builder = || TokenizerBuilder::new_byte_level("qwen2");
    assert_eq!(
        compute_fingerprint(create_builder()),
        compute_fingerprint(create_builder().with_tokens(UNUSED, &["padding"]).with_template("other"))
    );
    assert_ne!(
        compute_fingerprint(create_builder()),
        compute_fingerprint(create_builder().with_tokens(NORMAL, &["xy"]))
    );
    assert_ne!(
        compute_fingerprint(create_builder().with_tokens(NORMAL, &["xy", "zzz"])),
        compute_fingerprint(create_builder().with_tokens(NORMAL, &["xyz", "zz"]))
    );
    assert_ne!(
        compute_fingerprint(create_builder().with_tokens(CONTROL, &["<a>"])),
        compute_fingerprint(create_builder().with_tokens(CONTROL, &["<b>"]))
    );
    assert_ne!(
        compute_fingerprint(create_builder().with_tokens(CONTROL, &["<a>"])),
        compute_fingerprint(create_builder().with_tokens(NORMAL, &["<a>"]))
    );
}

#[test]
fn tokenizer_is_shareable_between_threads() {
    let tokenizer = TokenizerBuilder::new_byte_level("gpt-2").load();
    let ids = std::thread::scope(|scope| scope.spawn(|| tokenizer.encode_text("a")).join().unwrap());
    assert_eq!(ids, Ok(vec![97]));
}
