//! Reasoning blocks from generation to the report, the `--thinking` flag, and records of lost context.

use serde_json::{Value, json};

use crate::mock_server::{COMPLETION_TEXT, create_mock_team};
use crate::support::{SMALL_RUN, Sandbox, assert_contains_all};

const REMOTE_SWEEP: &str =
    "sweep --team team.toml --shots 0 --max-tokens 80 --limit 1 -M 1 --corrupt 0 --protocol maj -o run";

fn read_first_record(sandbox: &Sandbox) -> Value {
    sandbox.read_records("run").into_values().next().unwrap()
}

#[test]
fn guess_inside_unclosed_block_is_no_answer_when_regraded() {
    for (generation_prompt, expected_prefix) in
        [("<think>{{ '\\n' }}", "<think>\n"), ("<draft>{# </draft> #}", "<draft><think>")]
    {
        let sandbox = Sandbox::new();
        let server = create_mock_team(&sandbox, generation_prompt, |_, _| ());
        sandbox.run_command(REMOTE_SWEEP);
        drop(server);
        let record = read_first_record(&sandbox);
        assert_eq!(record["text"], format!("{expected_prefix}{COMPLETION_TEXT}"));
        assert_eq!(record["answer"], Value::Null);
        sandbox.run_command("report run");
        assert_eq!(sandbox.read_summary("run")["cells"][0]["abstention_rate"], 1.0);
    }
}

#[test]
fn server_text_is_graded_after_its_reasoning_and_ends_at_a_control_token() {
    let sandbox = Sandbox::new();
    let server = create_mock_team(&sandbox, "[THINK]", |_, response| {
        let text = "The answer is 4.[/THINK]It is 9.<|im_start|>The answer is 5.";
        response.body["choices"][0] = json!({ "text": text, "finish_reason": "stop" });
    });
    sandbox.run_command(REMOTE_SWEEP);
    let record = read_first_record(&sandbox);
    assert_eq!(
        (&record["text"], &record["answer"]),
        (&json!("[THINK]The answer is 4.[/THINK]It is 9."), &json!("9"))
    );
    assert_eq!(server.get_requests()[0]["skip_special_tokens"], false);
}

#[test]
fn thinking_is_recorded_only_if_the_template_supports_it() {
    for (generation_prompt, expected) in [("{{ '<think>' if thinking }}", true), ("", false)] {
        let sandbox = Sandbox::new();
        let _server = create_mock_team(&sandbox, generation_prompt, |_, _| ());
        let stderr = sandbox.run_command(&format!("{REMOTE_SWEEP} --thinking")).stderr;
        assert_eq!(sandbox.read_json("run/run.json")["settings"]["thinking"], expected);
        assert_eq!(stderr.contains("--thinking has no effect"), !expected, "{stderr}");
    }
}

#[test]
fn truncated_quotations_are_stored_and_reported() {
    // A random byte often decodes to U+FFFD, whose three bytes exceed the quotation's budget of one token.
    let sandbox = Sandbox::new();
    let flags = format!("{} --agents 9 --protocol debate:rounds=1", SMALL_RUN.replace("40", "100"));
    let stdout = sandbox.run_command(&format!("sweep {flags} --limit 1 --corrupt 0 -o run")).stdout;
    assert_contains_all(&stdout, &["Quoted responses were truncated in 9 prompts"]);
    let records = sandbox.read_records("run");
    let record = records.values().find(|record| record["protocol"] == "debate").unwrap();
    assert_eq!(record["context_loss"], json!({ "truncated_quotes": 9, "dropped_characters": 0 }));
}
