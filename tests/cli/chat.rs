//! `rrmaj chat` with piped input, and the library's chat API.

use std::cell::RefCell;
use std::fs::File;
use std::ops::ControlFlow;

use futures::executor::block_on_stream;
use rrmaj::chat::{ChatEvent, ChatRequest, Delta, Message, Role};
use rrmaj::internals::ModelFile;
use rrmaj::options::PromptStyle;
use rrmaj::results::{Observer, Status};
use rrmaj::{ErrorKind, Grid, Lab, Machine, Protocol, Question, Settings, Team};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::mock_server::{COMPLETION_TEXT, create_mock_team};
use crate::support::{CommandOutput, Sandbox, assert_contains_all, assert_exit_code, get_fixture_path};

fn run_chat(sandbox: &Sandbox, flags: &str, input: &str, expected_code: i32) -> CommandOutput {
    sandbox.write_file("input.txt", input);
    let mut command = sandbox.build_command(&format!("chat --threads 1 {flags}"));
    assert_exit_code(command.stdin(File::open(sandbox.get_path("input.txt")).unwrap()), expected_code)
}

fn create_lab(prompt: PromptStyle) -> Lab {
    let model = get_fixture_path("families/llama3/model.gguf").display().to_string();
    let settings = Settings::new(Team::plain(3).unwrap()).with_models([model]).with_max_tokens(16);
    Lab::new(settings.with_prompt(prompt), Machine::default().with_threads(1)).unwrap()
}

fn create_request(text: &str) -> ChatRequest {
    ChatRequest::new(vec![Message::new(Role::User, text)])
}

#[test]
fn each_line_is_a_turn_with_the_history_until_it_is_cleared() {
    let sandbox = Sandbox::new();
    let mock = create_mock_team(&sandbox, "", |_, _| ());
    let flags = "--team team.toml --protocol maj --max-tokens 80 --system S";
    let stdout = run_chat(&sandbox, flags, "one\r\n\ntwo\n/clear\nsix", 0).stdout;
    assert_eq!(
        Vec::from_iter(stdout.lines().map(|line| line.split_once('›').unwrap().1)),
        [COMPLETION_TEXT; 3]
    );
    let tokenizer = ModelFile::open(&sandbox.get_path("tiny.gguf")).unwrap().tokenizer;
    let decode_prompt =
        |request: Value| Some(tokenizer.decode_prompt(&Vec::deserialize(&request["prompt"]).ok()?));
    let prompts = mock.get_requests().into_iter().filter_map(decode_prompt);
    // The other requests continue a response.
    let turn_prompts =
        prompts.filter_map(|prompt| Some(prompt.strip_suffix("<|im_end|>")?.replace("<|im_end|>", "|")));
    assert_eq!(Vec::from_iter(turn_prompts), ["S|one", &format!("S|one|{COMPLETION_TEXT}|two"), "S|six"]);
}

#[test]
fn turns_have_their_agents_colors() {
    let sandbox = Sandbox::new();
    let _mock = create_mock_team(&sandbox, "", |_, _| ());
    sandbox.write_file("input.txt", "one\n");
    let mut command = sandbox.build_command("chat --team team.toml --max-tokens 80 -k 5");
    command
        .env("CLICOLOR_FORCE", "1")
        .env_remove("NO_COLOR")
        .stdin(File::open(sandbox.get_path("input.txt")).unwrap());
    assert_contains_all(&assert_exit_code(&mut command, 0).stdout, &["‹0›", "‹1›", "\x1b[36m", "\x1b[33m"]);
}

#[test]
fn escape_sequences_are_sanitized_and_reasoning_goes_to_standard_error() {
    let sandbox = Sandbox::new();
    let _mock = create_mock_team(&sandbox, "[THINK]", |_, response| {
        response.body["choices"][0] =
            json!({ "text": "a\x1b[2J[/THINK]b\x1b]0;c\x07", "finish_reason": "stop" });
    });
    let output = run_chat(&sandbox, "--team team.toml --protocol maj -M 2 --max-tokens 80", "one\n", 0);
    assert_eq!(output.stdout.split_once('›').unwrap().1, "b\u{fffd}]0;c\u{fffd}\n");
    assert_contains_all(&output.stderr, &["a\u{fffd}[2J\n", "vote: "]);
}

#[test]
fn full_context_is_reported_with_a_hint() {
    let stderr = run_chat(&Sandbox::new(), "-m tiny.gguf", &"a".repeat(5000), 2).stderr;
    assert_contains_all(&stderr, &["context is full", "4096", "/clear"]);
}

#[cfg(unix)]
#[test]
fn sigint_stops_the_response_and_the_session_continues() {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    let sandbox = Sandbox::new();
    // The second turn of the first response never arrives.
    let mock = create_mock_team(&sandbox, "", |index, response| match index {
        2 => response.body["choices"][0] = json!({ "text": "ab", "finish_reason": "length" }),
        3 => std::thread::sleep(std::time::Duration::from_secs(600)),
        _ => {}
    });
    let mut command = sandbox.build_command("chat --team team.toml --max-tokens 80 -k 2");
    let mut process =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    process.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    process.stdout.as_mut().unwrap().read_exact(&mut [0; "‹0›ab".len()]).unwrap();
    crate::serve::wait_until(|| mock.get_requests().len() == 4);
    assert_exit_code(Command::new("kill").args(["-INT", &process.id().to_string()]), 0);
    let output = process.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(0));
    assert_eq!(String::from_utf8(output.stdout).unwrap().matches('\n').count(), 2);
    assert_contains_all(&String::from_utf8(output.stderr).unwrap(), &["interrupted: "]);
}

#[test]
fn chat_has_the_trajectories_of_ask_without_its_prompt_text() {
    let (text, grid) = ("What is 3 + 4?", Grid::default().with_protocols([Protocol::Rrmaj]).with_chunks([3]));
    let request = create_request(text).with_grid(grid.clone()).with_contexts(["It is 7."]);
    let response = create_lab(PromptStyle::Brief).chat(&request).unwrap();

    let mut question = Question::new(text, None, None).unwrap();
    (question.id, question.contexts) = ("chat/1/0".into(), request.contexts);
    let lab = create_lab(PromptStyle::Template("{{ question }}".into()));
    let outcome = lab.ask(question, &grid.with_trajectories(3)).unwrap();
    let [actual, expected] = [&response.choices[0].verdict, &outcome.verdicts[0]].map(|verdict| {
        Vec::from_iter(verdict.trajectories.iter().map(|record| (&record.text, &record.turns)))
    });
    assert_eq!(actual, expected);
}

#[test]
fn single_trajectory_streams_its_turns_before_it_finishes() {
    let grid = Grid::default().with_trajectories(1).with_chunks([4]);
    let lab = create_lab(PromptStyle::Brief);
    let stream = lab.stream_chat(&create_request("Hi").with_grid(grid).with_temperature(0.0)).unwrap();
    let events = Vec::from_iter(block_on_stream(stream).map(Result::unwrap));
    let [deltas @ .., ChatEvent::TrajectoryFinished { .. }, ChatEvent::Finished(response)] = &events[..]
    else {
        panic!("{events:?}")
    };
    let deltas = deltas
        .iter()
        .map(|event| if let ChatEvent::Delta(delta) = event { delta } else { panic!("{event:?}") });
    assert_eq!(
        String::from_iter(deltas.clone().map(|delta| delta.text.as_str())),
        response.choices[0].content
    );
    assert_eq!(std::collections::BTreeSet::from_iter(deltas.map(|delta| delta.agent)).len(), 3);
}

#[test]
fn observer_receives_deltas_and_can_interrupt() {
    struct Collector(RefCell<String>, ControlFlow<()>);

    impl Observer for Collector {
        fn delta(&self, delta: &Delta) {
            self.0.borrow_mut().push_str(&delta.text);
        }

        fn status(&self, status: Status) -> ControlFlow<()> {
            if status.throughput.computed_rows > 0 { self.1 } else { ControlFlow::Continue(()) }
        }
    }

    let (lab, collector) =
        (create_lab(PromptStyle::Brief), Collector(RefCell::default(), ControlFlow::Continue(())));
    let response = lab.chat_observed(&create_request("Hi"), &collector).unwrap();
    assert_eq!(collector.0.take(), response.choices[0].content);
    let long_request = create_request("Bye").with_choice_count(128).with_max_tokens(2000);
    let error =
        lab.chat_observed(&long_request, &Collector(collector.0, ControlFlow::Break(()))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
}

#[test]
fn dropping_the_lab_interrupts_its_streams() {
    let lab = create_lab(PromptStyle::Brief);
    let stream = lab.stream_chat(&create_request("Hi").with_choice_count(128).with_max_tokens(2000)).unwrap();
    drop(lab);
    assert_eq!(block_on_stream(stream).last().unwrap().unwrap_err().kind(), ErrorKind::Interrupted);
}

#[test]
fn grid_with_several_cells_is_rejected() {
    let request = create_request("Hi").with_grid(Grid::default().with_chunks([2, 3]));
    assert_eq!(create_lab(PromptStyle::Brief).chat(&request).unwrap_err().kind(), ErrorKind::InvalidArgument);
}
