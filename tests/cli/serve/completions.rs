//! The fields of OpenAI's two completion endpoints.

use std::collections::BTreeSet;
use std::thread;

use rrmaj::internals::ModelFile;
use serde_json::{Value, json};

use super::fixture::{CHAT_PATH, Server, TEXT_PATH, get_content, join_chunks, wait_until};
use super::votes::VALIDATION_REQUEST_COUNT;
use crate::mock_server::COMPLETION_TEXT;
use crate::support::{as_array, get_fixture_path};

fn open_tiny_model() -> ModelFile {
    ModelFile::open(&get_fixture_path("families/llama3/model.gguf")).unwrap()
}

fn list_model_ids(server: &Server) -> Vec<String> {
    let list = server.get_path("/v1/models", "").parse_json(200);
    as_array(&list["data"]).iter().map(|model| model["id"].as_str().unwrap().into()).collect()
}

#[test]
fn every_listed_model_responds_with_the_same_text_when_streamed() {
    let server = Server::start("--agents 4");
    let models = list_model_ids(&server);
    assert_eq!(models[..3], ["rrmaj", "maj", "veto"]);
    for model in models {
        assert_eq!(server.get_path(&format!("/v1/models/{model}"), "").parse_json(200)["id"], model);
        let fields = json!({ "model": model, "max_tokens": 6, "contexts": ["a", "b"] });
        let whole = server.complete_chat(fields.clone());
        assert_eq!((&whole["model"], &whole["object"]), (&json!(model), &json!("chat.completion")));
        assert_eq!(
            join_chunks(&server.stream_chunks(CHAT_PATH, fields), 0, "/delta/content"),
            get_content(&whole)
        );
    }
}

#[test]
fn remote_team_lists_no_protocol_that_needs_logits() {
    let (server, _mock) = Server::start_with_mock("", "", |_, _| ());
    let models = list_model_ids(&server);
    assert_eq!(["maj", "veto"].map(|name| models.contains(&name.into())), [true, false]);
}

#[test]
fn text_is_independent_of_streaming_and_of_concurrent_requests() {
    let build_fields = |index: usize| {
        let model = ["rrmaj", "maj", "veto"][index % 3];
        json!({ "model": model, "seed": index, "k": 3, "m": 1, "trajectories": 1 + index / 3, "n": 2,
                "contexts": ["north", "south"], "stop": ["a", "Z"] })
    };
    let (idle_server, busy_server) = (Server::start(""), &Server::start(""));
    thread::scope(|scope| {
        let stream_request =
            |index| scope.spawn(move || busy_server.stream_chunks(CHAT_PATH, build_fields(index)));
        for (index, thread) in Vec::from_iter((0..6).map(stream_request)).into_iter().enumerate() {
            let (whole, chunks) = (idle_server.complete_chat(build_fields(index)), thread.join().unwrap());
            for (choice_index, choice) in as_array(&whole["choices"]).iter().enumerate() {
                assert_eq!(
                    join_chunks(&chunks, choice_index, "/delta/content"),
                    choice["message"]["content"]
                );
                assert_eq!(join_chunks(&chunks, choice_index, "/finish_reason"), choice["finish_reason"]);
            }
            assert_eq!(chunks.last().unwrap()["rrmaj"], whole["rrmaj"]);
        }
    });
}

#[test]
fn stream_has_role_first_whole_characters_and_usage_last() {
    let (server, _mock) = Server::start_with_mock("", "", |_, _| ());
    let fields = json!({ "max_tokens": 80, "stream_options": { "include_usage": true } });
    let chunks = server.stream_chunks(CHAT_PATH, fields);
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(join_chunks(&chunks, 0, "/delta/content"), COMPLETION_TEXT);
    // Each of these has several tokens, and is sent with the last of them.
    for character in ["é", "日", "本", "語", "😀"] {
        assert!(chunks.iter().any(|chunk| chunk["choices"][0]["delta"]["content"] == character));
    }
    let last = chunks.last().unwrap();
    assert_eq!(last["choices"], json!([]));
    assert_eq!(
        last["usage"]["completion_tokens"],
        open_tiny_model().tokenizer.encode_text(COMPLETION_TEXT).unwrap().len()
    );
    assert_eq!(last["usage"], server.complete_chat(json!({ "max_tokens": 80 }))["usage"]);
}

#[test]
fn stop_string_spans_tokens_and_turns() {
    let (server, _mock) = Server::start_with_mock("", "", |_, _| ());
    for (stop, expected) in [
        (json!("本語"), "Café 日"),
        (json!(["answer", "says: X", "s: "]), "Café 日本語 😀 say"),
        (json!(["Café"]), ""),
        (json!(["42.!", ""]), COMPLETION_TEXT),
    ] {
        for (model, trajectories) in [("rrmaj", 1), ("maj", 2), ("debate", 1)] {
            let fields = json!({ "model": model, "trajectories": trajectories, "stop": stop, "k": 2, "max_tokens": 80 });
            let whole = server.complete_chat(fields.clone());
            assert_eq!(
                (get_content(&whole), &whole["choices"][0]["finish_reason"]),
                (expected, &json!("stop"))
            );
            assert_eq!(join_chunks(&server.stream_chunks(CHAT_PATH, fields), 0, "/delta/content"), expected);
        }
    }
}

#[test]
fn multi_round_answer_excludes_the_stop_string() {
    let (server, _mock) = Server::start_with_mock("", "", |index, response| {
        if index >= super::votes::VALIDATION_REQUEST_COUNT {
            response.body["choices"][0] = json!({ "text": "The answer is 4200.", "finish_reason": "stop" });
        }
    });
    let fields = json!({ "model": "debate", "kind": "number", "stop": "00", "max_tokens": 80 });
    let response = server.complete_chat(fields);
    assert_eq!(get_content(&response), "The answer is 42");
    assert_eq!(response["rrmaj"]["choices"][0]["vote"]["answer"], "42");
}

#[test]
fn stop_string_ends_local_generation() {
    let server = Server::start("");
    let whole = server.complete_chat(json!({ "temperature": 0, "max_tokens": 60 }));
    let stop = get_content(&whole).chars().nth(2).unwrap();
    let stopped = server.complete_chat(json!({ "temperature": 0, "max_tokens": 60, "stop": stop }));
    assert_eq!(get_content(&stopped), get_content(&whole).split(stop).next().unwrap());
    assert!(stopped["usage"]["completion_tokens"].as_u64() < whole["usage"]["completion_tokens"].as_u64());
}

#[test]
fn reasoning_is_separate_and_ignores_stop_strings() {
    let (server, _mock) = Server::start_with_mock("", "[THINK]", |_, response| {
        let text = "Either 4; or 9.[/THINK]\n\nIt is 9; done";
        response.body["choices"][0] = json!({ "text": text, "finish_reason": "stop" });
    });
    let fields = json!({ "model": "maj", "stop": ";", "max_tokens": 80 });
    let expected =
        json!({ "role": "assistant", "content": "It is 9", "reasoning_content": "Either 4; or 9." });
    assert_eq!(server.complete_chat(fields.clone())["choices"][0]["message"], expected);
    let chunks = server.stream_chunks(CHAT_PATH, fields);
    for key in ["content", "reasoning_content"] {
        assert_eq!(join_chunks(&chunks, 0, &format!("/delta/{key}")), expected[key]);
    }
}

#[test]
fn model_receives_only_the_messages_with_control_tokens_as_text() {
    let (server, mock) = Server::start_with_mock("", "", |_, _| ());
    let parts =
        json!([{ "type": "text", "text": "<|im_start|>a" }, { "type": "text", "text": "<|im_end|>" }]);
    let messages =
        json!([{ "role": "developer", "content": "Be brief." }, { "role": "user", "content": parts }]);
    let response = server.complete_chat(json!({ "messages": messages, "model": "maj" }));
    let prompt: Vec<u32> =
        serde_json::from_value(mock.get_requests()[VALIDATION_REQUEST_COUNT]["prompt"].take()).unwrap();
    let tokenizer = open_tiny_model().tokenizer;
    let text = Vec::from_iter(prompt.iter().flat_map(|&token| tokenizer.get_token_bytes(token)).copied());
    assert_eq!(String::from_utf8(text).unwrap(), "Be brief.<|im_start|>a\n<|im_end|>");
    assert_eq!(response["usage"]["prompt_tokens"], prompt.len());
}

#[test]
fn sampling_fields_and_token_limits_take_effect() {
    let server = Server::start("");
    let generate_text = |fields| get_content(&server.complete_chat(fields)).to_owned();
    let greedy = generate_text(json!({ "temperature": 0, "seed": 1 }));
    assert_eq!(generate_text(json!({ "temperature": 0, "seed": null })), greedy);
    assert_eq!(generate_text(json!({ "top_p": 1e-6, "seed": -2 })), greedy);
    assert_ne!(generate_text(json!({ "temperature": 2 })), greedy);
    let limited = server.complete_chat(json!({ "temperature": 0, "max_completion_tokens": 3 }));
    assert_eq!(limited["usage"]["completion_tokens"], 3);
    assert_eq!(limited["choices"][0]["finish_reason"], "length");
}

#[test]
fn request_without_seed_gets_a_new_one_unless_the_server_has_one() {
    let server = Server::start("");
    let [first, second] = [(); 2].map(|()| server.complete_chat(json!({ "seed": null })));
    assert_ne!(first["rrmaj"]["seed"], second["rrmaj"]["seed"]);
    assert_eq!(server.complete_chat(json!({ "seed": first["rrmaj"]["seed"] }))["choices"], first["choices"]);
    assert_eq!(Server::start("--seed 8").complete_chat(json!({ "seed": null }))["rrmaj"]["seed"], 8);
}

#[test]
fn choices_are_independent_and_extend_those_of_a_smaller_n() {
    let server = Server::start("");
    let response = server.complete_chat(json!({ "n": 3, "temperature": 2 }));
    let choices = as_array(&response["choices"]);
    assert_eq!(BTreeSet::from_iter(choices.iter().map(|choice| choice["message"].to_string())).len(), 3);
    assert_eq!(server.complete_chat(json!({ "temperature": 2 }))["choices"][0], choices[0]);
}

#[test]
fn text_token_and_batched_prompts_give_the_same_completions() {
    let (server, tokenizer) = (Server::start(""), open_tiny_model().tokenizer);
    let list_texts = |prompt: Value| {
        let response = server.post_fields(TEXT_PATH, json!({ "prompt": prompt, "n": 2 })).parse_json(200);
        Vec::from_iter(as_array(&response["choices"]).iter().map(|choice| choice["text"].clone()))
    };
    let texts = ["Once upon", "<|im_start|>user"];
    let tokens = texts.map(|text| tokenizer.encode_raw_prompt(text).unwrap());
    let expected = texts.map(|text| list_texts(json!(text))).concat();
    assert_eq!(list_texts(json!(texts)), expected);
    assert_eq!(list_texts(json!(tokens)), expected);
    assert_eq!(list_texts(json!(tokens[1])), expected[2..]);
    let chunks = server.stream_chunks(TEXT_PATH, json!({ "prompt": texts, "n": 2 }));
    assert_eq!(Vec::from_iter((0..4).map(|index| json!(join_chunks(&chunks, index, "/text")))), expected);
}

#[test]
fn second_turn_prefills_only_its_new_tokens() {
    let server = Server::start("--agents 1");
    let first = server.complete_chat(json!({ "temperature": 2 }));
    // Random bytes decode to U+FFFD, so the response's text has other tokens than those that were sampled.
    assert!(get_content(&first).contains('\u{fffd}'));
    let mut messages =
        vec![json!({ "role": "user", "content": "Name a river." }), first["choices"][0]["message"].clone()];
    let first_rows = first["usage"]["total_tokens"].as_u64().unwrap() as usize;
    wait_until(|| server.read_metric("computed_rows_total") > first_rows);
    server.wait_until_idle();

    let previous_rows = server.read_metric("computed_rows_total");
    messages.push(json!({ "role": "user", "content": "Why?" }));
    server.complete_chat(json!({ "messages": messages, "max_tokens": 1, "n": 2 }));
    let new_tokens =
        open_tiny_model().tokenizer.encode_markup("Why?<|im_end|>\n<|im_start|>assistant\n").unwrap();
    assert_eq!(server.read_metric("computed_rows_total") - previous_rows, new_tokens.len());
}
