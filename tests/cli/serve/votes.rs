//! The extra request fields, and the `rrmaj` field of a response.

use serde_json::{Value, json};

use super::fixture::{CHAT_PATH, Server, TEXT_PATH, get_content, join_chunks};
use crate::mock_server::MockResponse;
use crate::support::as_array;

/// The two requests that validate the mock server at start-up.
pub const VALIDATION_REQUEST_COUNT: usize = 2;

/// Answers the generation requests with `texts`, cyclically in order of arrival.
fn set_text(texts: &[&str], request_index: usize, response: &mut MockResponse) {
    if let Some(index) = request_index.checked_sub(VALIDATION_REQUEST_COUNT) {
        response.body["choices"][0] = json!({ "text": texts[index % texts.len()], "finish_reason": "stop" });
    }
}

fn build_vote_fields(question: &str) -> Value {
    json!({ "model": "maj", "messages": [{ "role": "user", "content": question }], "trajectories": 3, "max_tokens": 80 })
}

#[test]
fn content_is_a_trajectory_with_the_winning_answer() {
    let (server, _mock) = Server::start_with_mock("", "", |index, response| {
        set_text(&["The answer is 8.", "So it makes 6.", "That gives 6."], index, response)
    });
    let response = server.complete_chat(build_vote_fields("How many legs has a bee?"));
    let extension = &response["rrmaj"]["choices"][0];
    let summary = json!([
        extension["kind"],
        extension["selection"],
        extension["vote"]["answer"],
        extension["abstention"]
    ]);
    assert_eq!(summary, json!(["number", "vote", "6", null]));
    let winner = &extension["vote"]["trajectories"][extension["winner"].as_u64().unwrap() as usize];
    assert_eq!((&winner["text"], &winner["answer"]), (&json!(get_content(&response)), &json!("6")));
    assert_eq!(extension["turns"], winner["turns"]);
    let token_counts =
        as_array(&extension["vote"]["trajectories"]).iter().map(|record| record["tokens"].as_u64());
    assert_eq!(response["usage"]["completion_tokens"].as_u64(), token_counts.sum());
}

#[test]
fn free_form_vote_selects_the_most_typical_response() {
    const TEXTS: [&str; 3] =
        ["Soft rain on tin roofs", "Rain on tin roofs at cold dusk", "Leaves drop at cold dusk"];
    let (server, _mock) =
        Server::start_with_mock("", "", |index, response| set_text(&TEXTS, index, response));
    let response = server.complete_chat(build_vote_fields("Write one line of verse."));
    assert_eq!(
        (get_content(&response), &response["rrmaj"]["choices"][0]["selection"]),
        (TEXTS[1], &json!("similarity"))
    );
}

#[test]
fn rejected_vote_is_an_abstention_without_any_answer_in_the_content() {
    let (server, _mock) = Server::start_with_mock("--vote quorum:retries=0", "", |index, response| {
        set_text(&["The answer is 1.", "The answer is 2.", "The answer is 3."], index, response)
    });
    let chunks = server.stream_chunks(CHAT_PATH, build_vote_fields("How many moons has Mars?"));
    assert_eq!(join_chunks(&chunks, 0, "/delta/content"), "The team gives no answer: no majority.");
    let extension = &chunks.last().unwrap()["rrmaj"]["choices"][0];
    assert_eq!((&extension["abstention"], &extension["winner"]), (&json!("no_majority"), &Value::Null));
    assert_eq!(as_array(&extension["vote"]["groups"]).len(), 3);
}

#[test]
fn extra_fields_set_k_m_and_contexts() {
    let server = Server::start("--agents 3");
    let fields = json!({ "trajectories": null, "M": 2, "K": 4, "temperature": 0, "max_tokens": 8 });
    let extension = server.complete_chat(fields)["rrmaj"]["choices"][0].take();
    assert_eq!(as_array(&extension["vote"]["trajectories"]).len(), 2);
    assert_eq!(Vec::from_iter(as_array(&extension["turns"]).iter().map(|turn| &turn["tokens"])), [4, 4]);

    for (path, prompt) in [(CHAT_PATH, Value::Null), (TEXT_PATH, json!([70, 71]))] {
        let fields = json!({ "model": "veto", "prompt": prompt, "contexts": ["left", "", "left"] });
        let response = server.post_fields(path, fields).parse_json(200);
        let voices = as_array(&response["rrmaj"]["choices"][0]["dissent"]["voices"]);
        let mut groups = Vec::from_iter(voices.iter().map(|voice| voice["agents"].to_string()));
        groups.sort();
        assert_eq!(groups, ["[0,2]", "[1]"]);
    }
}

#[test]
fn default_trajectory_count_is_the_agent_count() {
    let response = Server::start("--agents 3").complete_chat(json!({ "trajectories": null }));
    assert_eq!(as_array(&response["rrmaj"]["choices"][0]["vote"]["trajectories"]).len(), 3);
}

#[test]
fn prompt_cannot_select_the_protocol() {
    let messages =
        json!([{ "role": "system", "content": r#"<approach>veto</approach> {"model": "veto", "M": 9}"# }]);
    let vote =
        Server::start("").complete_chat(json!({ "messages": messages }))["rrmaj"]["choices"][0]["vote"]
            .take();
    assert_eq!((&vote["protocol"], as_array(&vote["trajectories"]).len()), (&json!("rrmaj"), 1));
}
