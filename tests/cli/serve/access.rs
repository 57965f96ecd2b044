//! The API key, and the Host and Origin headers.

use super::fixture::{CHAT_PATH, Response, Server};
use crate::support::{Sandbox, assert_contains_all, assert_exit_code};

#[test]
fn loopback_server_rejects_foreign_host_and_origin() {
    let server = Server::start("--allow-host proxy.example");
    for (header, expected) in [
        ("Host: localhost:8000", 200),
        ("Host: [::1]", 200),
        ("Host: PROXY.example:443", 200),
        ("Origin: http://127.0.0.1:3000", 200),
        ("Host: page.example", 403),
        ("Host: localhost.page.example", 403),
        ("Host: 127.0.0.1.page.example", 403),
        ("Origin: https://page.example", 403),
        ("Origin: http://localhost@page.example", 403),
        ("Origin: null", 403),
    ] {
        assert_eq!(server.get_path("/v1/models", &format!("{header}\r\n")).status, expected, "{header}");
    }
}

#[test]
fn preflight_request_from_loopback_page_is_allowed() {
    let server = Server::start("");
    let headers = "Origin: http://localhost:3000\r\nAccess-Control-Request-Headers: authorization\r\n";
    let response = Response::read(server.send_request(&format!("OPTIONS {CHAT_PATH}"), headers, b""));
    assert_contains_all(
        &response.head,
        &[" 204 ", "allow-origin: http://localhost:3000", "allow-headers: authorization"],
    );
}

#[test]
fn key_from_environment_or_file_is_required_except_for_health() {
    for flags in ["", "--api-key-file key.txt"] {
        let sandbox = Sandbox::new();
        sandbox.write_file("key.txt", "sk-lab\n");
        let server = Server::start_in(sandbox, &format!("-m tiny.gguf {flags}"), |command| {
            command.env("RRMAJ_API_KEY", if flags.is_empty() { "sk-lab" } else { "sk-other" });
        });
        assert_eq!(server.get_path("/health", "").status, 200);
        assert_eq!(server.get_path("/v1/models", "Authorization: bearer sk-lab\r\n").status, 200);
        for (path, headers) in
            [("/metrics", ""), (CHAT_PATH, ""), ("/v1/models", "Authorization: Bearer sk-other\r\n")]
        {
            assert_eq!(server.get_path(path, headers).parse_error(401)["code"], "invalid_api_key");
        }
    }
}

#[test]
fn other_address_without_a_usable_key_is_rejected_before_binding() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.build_command("serve -m missing.gguf --host 0.0.0.0 --port 0");
    assert_contains_all(
        &assert_exit_code(command.env_remove("RRMAJ_API_KEY"), 2).stderr,
        &["--api-key-file"],
    );
    assert_contains_all(&assert_exit_code(command.env("RRMAJ_API_KEY", " "), 2).stderr, &["--api-key-file"]);
}
