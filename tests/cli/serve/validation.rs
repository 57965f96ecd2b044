//! Invalid requests and the limits on valid ones.

use serde_json::{Value, json};

use super::fixture::{CHAT_PATH, Response, Server, TEXT_PATH};
use crate::support::Sandbox;

#[test]
fn invalid_field_gets_400_with_its_name() {
    let server = Server::start("");
    let image = json!({ "type": "image_url", "image_url": { "url": "file:///a.png" } });
    for (field, value) in [
        ("model", Value::Null),
        ("messages", json!([])),
        ("messages", json!("hello")),
        ("messages", json!([{ "role": "tool", "content": "4" }])),
        ("messages", json!([{ "role": "user" }])),
        ("messages", json!([{ "role": "user", "content": [image] }])),
        ("messages", json!([{ "role": "assistant", "content": null, "tool_calls": [{}] }])),
        ("tools", json!([{ "type": "function" }])),
        ("response_format", json!({ "type": "json_object" })),
        ("logprobs", json!(true)),
        ("frequency_penalty", json!(0.1)),
        ("chat_template", json!("{{ 1 }}")),
        ("chat_template_kwargs", json!({ "tools": [] })),
        ("stream", json!("yes")),
        ("temperature", json!(-1)),
        ("temperature", json!(1e300)),
        ("top_p", json!(0)),
        ("max_tokens", json!(0)),
        ("max_tokens", json!(-1)),
        ("seed", json!(1.5)),
        ("stop", json!([1])),
        ("stop", json!(vec!["a"; 65])),
        ("n", json!(0)),
        ("n", json!(129)),
        ("trajectories", json!(1025)),
        ("chunk", json!(0)),
        ("chunk", json!(u64::MAX)),
        ("contexts", json!(vec!["a"; 6])),
        ("planted", json!("a".repeat(4097))),
        ("pool", json!("q9")),
        ("vote", json!("dictator")),
        ("kind", json!("poem")),
    ] {
        let error = server.post_fields(CHAT_PATH, json!({ field: value })).parse_error(400);
        assert_eq!(
            (&error["param"], &error["type"]),
            (&json!(field), &json!("invalid_request_error")),
            "{error}"
        );
    }
    assert_eq!(server.read_metric("computed_rows_total"), 0);
}

#[test]
fn invalid_completion_prompt_gets_400_before_any_prompt_runs() {
    let server = Server::start("");
    for fields in [
        json!({ "prompt": [] }),
        json!({ "prompt": ["a", ""] }),
        json!({ "prompt": ["a", 1] }),
        json!({ "prompt": [[1], [4_000_000]] }),
        json!({ "prompt": vec!["a"; 65], "n": 2 }),
        json!({ "prompt": ["a", "b"], "trajectories": 513 }),
        json!({ "prompt": "a", "logprobs": 0 }),
        json!({ "prompt": "a", "model": "debate" }),
    ] {
        server.post_fields(TEXT_PATH, fields).parse_error(400);
    }
    assert_eq!(server.read_metric("computed_rows_total"), 0);
}

#[test]
fn malformed_body_gets_400() {
    let (server, nested) =
        (Server::start(""), format!(r#"{{"model":"maj","messages":{}"#, "[".repeat(100_000)));
    for body in
        [&b""[..], b"{", b"[]", b"null", b"{\"model\":\"\xff\"}", br#"{"model":"\ud800"}"#, nested.as_bytes()]
    {
        Response::read(server.send_request(&format!("POST {CHAT_PATH}"), "", body)).parse_error(400);
    }
}

#[test]
fn neutral_and_unknown_fields_change_nothing() {
    let server = Server::start("");
    let fields = json!({
        "logprobs": false, "frequency_penalty": 0.0, "presence_penalty": 0, "tools": [], "tool_choice": "none",
        "response_format": { "type": "text" }, "logit_bias": {}, "stop": null, "n": 1, "user": "ada",
        "metadata": { "run": 1 }, "future_field": [1],
    });
    assert_eq!(server.complete_chat(fields)["choices"], server.complete_chat(json!({}))["choices"]);
}

#[test]
fn unknown_model_path_and_method_are_rejected() {
    let server = Server::start("--protocol maj,cp-wbft");
    for model in ["gpt-4", "rrmaj", "tiny.gguf", "cp-wbft:probe=tiny.gguf"] {
        assert_eq!(
            server.post_fields(CHAT_PATH, json!({ "model": model })).parse_error(404)["code"],
            "model_not_found"
        );
    }
    server.get_path("/v1/models/veto", "").parse_error(404);
    server.get_path("/v1/embeddings", "").parse_error(404);
    server.get_path(CHAT_PATH, "").parse_error(405);
}

#[test]
fn request_beyond_context_or_cache_gets_400_and_never_resizes_the_cache() {
    let server = Server::start("--cache-mb 1 --agents 40");
    let page_count = server.read_metric("kv_pages");
    let contexts = Vec::from_iter((0..40).map(|index| index.to_string()));
    for fields in [
        json!({ "max_tokens": u64::MAX }),
        json!({ "messages": [{ "role": "user", "content": "a".repeat(4090) }], "max_tokens": null }),
        json!({ "contexts": ["a".repeat(3 << 20)], "stream": true }),
        json!({ "model": "veto", "contexts": contexts, "max_tokens": 3000 }),
    ] {
        assert_eq!(server.post_fields(CHAT_PATH, fields).parse_error(400)["code"], "context_length_exceeded");
    }
    server.complete_chat(json!({}));
    assert_eq!(server.read_metric("kv_pages"), page_count);
}

#[test]
fn context_error_reports_the_exact_sequence_length() {
    let server = Server::start("");
    let prompt_tokens = server.complete_chat(json!({}))["usage"]["prompt_tokens"].as_u64().unwrap();
    let error = server.post_fields(CHAT_PATH, json!({ "max_tokens": 5000 })).parse_error(400);
    let expected = format!("a sequence of {} tokens", prompt_tokens + 5000);
    assert!(error["message"].as_str().unwrap().contains(&expected), "{error}");
}

#[test]
fn default_token_limit_is_lowered_to_fit_the_context() {
    let server = Server::start("--max-tokens 100000");
    let response = server.complete_chat(json!({ "max_tokens": null, "temperature": 5 }));
    assert_eq!(response["choices"][0]["finish_reason"], "stop");
    let fields = json!({ "model": "debate", "max_tokens": null, "temperature": 5, "stop": ["a", "e", "i"] });
    assert_eq!(server.complete_chat(fields)["choices"][0]["finish_reason"], "stop");
}

#[test]
fn oversized_body_gets_413_whether_or_not_it_is_sent() {
    let server = Server::start("");
    let head = format!("POST {CHAT_PATH} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", (4 << 20) + 1);
    Response::read(server.send_bytes(head.as_bytes())).parse_error(413);
    Response::read(server.send_request(&format!("POST {CHAT_PATH}"), "", &vec![b' '; 16 << 20]))
        .parse_error(413);
}

#[test]
fn invalid_flag_is_rejected_at_start_up() {
    let sandbox = Sandbox::new();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let used_port = format!("--port {}", listener.local_addr().unwrap().port());
    for (flags, expected) in [
        (used_port.as_str(), "--port"),
        ("--port 0 --max-requests 0", "--max-requests"),
        ("--port 0 --client-timeout 0", "--client-timeout"),
        ("--port 0 --allow-host http://name", "--allow-host"),
        ("--port 0 -k 0", "--chunk"),
        ("--port 0 --protocol debate,debate:rounds=1", "--protocol"),
    ] {
        sandbox.assert_input_error(&format!("serve -m tiny.gguf {flags}"), &[expected]);
    }
}
