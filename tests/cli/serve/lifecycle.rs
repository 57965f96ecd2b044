//! Disconnects, stalled clients, the queue limit, shutdown, and long use.

use std::io::Read;
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::fixture::{CHAT_PATH, Response, Server, TEXT_PATH, build_body, join_chunks, wait_until};
use super::votes::VALIDATION_REQUEST_COUNT;
use crate::mock_server::{COMPLETION_TEXT, MockResponse};

const CLIENT_COUNT: usize = 8;

/// Delays the first generation request for longer than the keep-alive interval.
fn delay_response(request_index: usize, _: &mut MockResponse) {
    if request_index == VALIDATION_REQUEST_COUNT {
        thread::sleep(Duration::from_millis(2500));
    }
}

#[test]
fn disconnect_cancels_generation() {
    let server = Server::start("");
    for (index, is_streamed) in [true, false].into_iter().enumerate() {
        let previous_count = server.read_metric("sampled_tokens_total");
        let fields =
            json!({ "trajectories": 1024, "max_tokens": 2000, "stream": is_streamed, "seed": index });
        let stream = server.send_json(CHAT_PATH, &build_body(fields));
        wait_until(|| server.read_metric("sampled_tokens_total") > previous_count);
        drop(stream);
        server.wait_until_idle();
        assert_eq!(server.read_metric("cancelled_requests_total"), index + 1);
        // The complete vote has tens of tokens per trajectory.
        assert!(server.read_metric("sampled_tokens_total") - previous_count < 1024 * 10);
    }
}

#[test]
fn concurrent_requests_share_steps() {
    let server = Server::start("");
    let fields = |index: usize| json!({ "prompt": format!("{index}"), "temperature": 1, "max_tokens": 200, "seed": index });
    let streams =
        Vec::from_iter((0..32).map(|index| server.send_json(TEXT_PATH, &build_body(fields(index)))));
    streams.into_iter().for_each(|stream| drop(Response::read(stream).parse_json(200)));
    assert!(2 * server.read_metric("steps_total") < server.read_metric("sampled_tokens_total"));
}

#[test]
fn stalled_clients_time_out_without_delaying_others() {
    let server = Server::start("--client-timeout 1 --max-requests 2");
    let mut stalled_header = server.send_bytes(b"POST /v1/completions HTTP/1.1\r\nHost: loc");
    let stalled_body = server.send_bytes(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 9\r\n\r\n{");
    let unread = server.send_json(CHAT_PATH, &build_body(json!({ "stream": true, "n": 8 })));
    server.complete_chat(json!({}));
    Response::read(stalled_body).parse_error(408);
    assert_eq!(stalled_header.read(&mut [0]).unwrap(), 0);
    Response::read(unread).parse_chunks();
}

#[test]
fn full_queue_gets_429_while_a_vote_sends_keep_alives() {
    let (server, _mock) = Server::start_with_mock("--max-requests 1", "", delay_response);
    let fields = json!({ "model": "maj", "trajectories": 2, "max_tokens": 80, "stream": true });
    let stream = server.send_json(CHAT_PATH, &build_body(fields));
    wait_until(|| server.read_metric("active_requests") == 1);
    let rejected = server.post_fields(CHAT_PATH, json!({}));
    rejected.parse_error(429);
    assert!(rejected.head.contains("retry-after: 1"));

    let response = Response::read(stream);
    let (before_keep_alive, _) = response.body.split_once("\n:\n").unwrap();
    assert_eq!(before_keep_alive.matches("data: ").count(), 1);
    assert_eq!(join_chunks(&response.parse_chunks(), 0, "/delta/content"), COMPLETION_TEXT);
    server.wait_until_idle();
}

#[test]
fn generation_failure_is_a_server_error_or_an_error_event() {
    let (server, _mock) = Server::start_with_mock("", "", |index, response| {
        if index >= VALIDATION_REQUEST_COUNT {
            *response = MockResponse::from_error(401, "revoked");
        }
    });
    assert_eq!(server.post_fields(CHAT_PATH, json!({})).parse_error(502)["type"], "server_error");
    assert_eq!(server.stream_chunks(CHAT_PATH, json!({})).pop().unwrap()["error"]["type"], "server_error");
    assert_eq!(server.read_metric("failed_requests_total"), 2);
}

#[cfg(unix)]
#[test]
fn signal_drains_requests_and_the_log_has_no_prompt() {
    for signal in ["-TERM", "-INT"] {
        let (mut server, _mock) = Server::start_with_mock("", "", delay_response);
        let _idle_connection = server.send_bytes(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n");
        let stream = server.send_json(CHAT_PATH, &build_body(json!({ "model": "maj", "max_tokens": 80 })));
        wait_until(|| server.read_metric("active_requests") == 1);
        crate::support::assert_success(
            std::process::Command::new("kill").args([signal, &server.process.id().to_string()]),
        );
        assert_eq!(super::fixture::get_content(&Response::read(stream).parse_json(200)), COMPLETION_TEXT);
        assert_eq!(server.process.wait().unwrap().code(), Some(0));
        let mut log = String::new();
        server.stderr.read_to_string(&mut log).unwrap();
        assert_eq!(log, "stopping: finishing the requests in progress\n");
    }
}

/// Sends valid, malformed and abandoned requests with distinct prompts, and waits until every page is returned.
fn send_mixed_requests(server: &Server, indices: std::ops::Range<usize>) {
    let send_request = |index: usize| {
        let body = build_body(json!({
            "model": (["rrmaj", "maj", "veto"][index % 3]), "seed": index, "k": 3, "max_tokens": 8,
            "messages": [{ "role": "user", "content": format!("{index} plus one") }], "contexts": ["a"],
            "trajectories": 1 + index % 2, "stream": index % 5 < 2,
        }));
        let post_bytes = |bytes: &[u8]| server.send_request(&format!("POST {CHAT_PATH}"), "", bytes);
        match index % 7 {
            0 => {
                drop(Response::read(post_bytes(&body.to_string().as_bytes()[..index % 100])).parse_error(400))
            }
            1 => drop(server.send_json(CHAT_PATH, &body)),
            2 => drop(server.send_json(CHAT_PATH, &body).read(&mut [0; 600])),
            3 => drop(server.send_bytes(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")),
            _ => assert_eq!(Response::read(server.send_json(CHAT_PATH, &body)).status, 200),
        }
    };
    thread::scope(|scope| {
        for client_index in 0..CLIENT_COUNT {
            let indices = indices.clone().skip(client_index).step_by(CLIENT_COUNT);
            scope.spawn(|| indices.for_each(send_request));
        }
    });
    server.wait_until_idle();
    assert_eq!(server.read_metric("failed_requests_total"), 0);
}

#[test]
fn mixed_requests_return_every_page() {
    send_mixed_requests(&Server::start("--cache-mb 1"), 0..210);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "sends 10,000 requests"]
fn memory_is_flat_over_ten_thousand_requests() {
    let server = Server::start("--cache-mb 4");
    let [warm_kb, final_kb] = [0..3000, 3000..10_000].map(|indices| {
        send_mixed_requests(&server, indices);
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap()
    });
    // The n-gram table may still double, to its limit of a few megabytes.
    assert!(final_kb < warm_kb + 8192, "{warm_kb} kB, then {final_kb} kB");
}
