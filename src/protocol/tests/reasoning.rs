//! Reasoning blocks and role markers in generation and hand-offs, with real tokenizers.

use std::cell::RefCell;

use futures::future;

use super::*;
use crate::engine::{ClientFuture, GenerateOutput, GenerateRequest, ModelClient, Sequence, Vocabulary};
use crate::prompt::{Fault, FaultResponse};
use crate::protocol::{Finish, TokenEvent, generate_completion};
use crate::tokenizer::tests::{HARMONY, THINK_PREFILL, load_chat_model, load_model_without_byte};
use crate::tokenizer::{Message, Role, Tokenizer};
use crate::util::reasoning::strip_reasoning;

const PLAIN_TEMPLATE: &str =
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>";
const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const FINAL: &str = "<|end|><|start|>assistant<|channel|>final<|message|>";

/// One agent per model. Each has a script in its own markup, and asserts that it receives a prefix of it.
struct ScriptedTeam {
    models: Vec<(Tokenizer, String)>,
    agents: Vec<Agent>,
}

impl ScriptedTeam {
    fn new<const N: usize>(models: [(Tokenizer, &str); N]) -> Self {
        let create_agent = |(model, (tokenizer, _)): (usize, &(Tokenizer, _))| {
            let prompt = tokenizer.encode_prompt(&[Message::new(Role::User, "Q")], true).unwrap();
            Agent { model, prompt: prompt.into() }
        };
        let agents = models.iter().enumerate().map(create_agent).collect();
        Self { models: models.map(|(tokenizer, script)| (tokenizer, script.to_owned())).into(), agents }
    }

    fn build_context<'a>(&'a self, turn_order: &'a [usize]) -> GenerationContext<'a> {
        GenerationContext {
            client: self,
            team: &self.agents,
            fault_responses: &[],
            sources: &[],
            turn_order,
            sampling: Sampling { temperature: 0.0, top_p: 1.0 },
            max_tokens: 200,
            rng_key: Seed::new(0),
            on_token: None,
        }
    }
}

impl ModelClient for ScriptedTeam {
    fn get_vocabulary(&self, model: ModelId) -> &dyn Vocabulary {
        &self.models[model].0
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        let (tokenizer, script) = &self.models[request.sequences[0].model];
        let received = tokenizer.decode_prompt(request.sequences[0].completion);
        let rest =
            script.strip_prefix(&received).unwrap_or_else(|| panic!("{script:?} received {received:?}"));
        let tokens = tokenizer.encode_markup(rest).unwrap().into_iter();
        let tokens = tokens.take_while(|&token| !tokenizer.is_control_token(token)).take(request.max_tokens);
        let tokens = Vec::from_iter(tokens);
        let is_stopped = tokens.len() < request.max_tokens;
        Box::pin(future::ok(GenerateOutput { tokens, is_stopped, dissent: Vec::new() }))
    }

    fn compute_logprobs<'a>(
        &'a self,
        _: Sequence<'a>,
        tokens: &'a [Token],
        _: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        Box::pin(future::ok(vec![0.0; tokens.len()]))
    }
}

#[test]
fn text_starts_with_the_marker_that_the_prompt_opened() {
    let team = ScriptedTeam::new([(load_chat_model(THINK_PREFILL.0, &[]), "It is 4. Or</think>9")]);
    let streamed = RefCell::new(String::new());
    let on_token = |event: TokenEvent| streamed.borrow_mut().push_str(event.text);
    let context = GenerationContext { on_token: Some(&on_token), ..team.build_context(&[0]) };
    let trajectory = run_round_robin(context, 100);
    assert_eq!(trajectory.text, "<think>\nIt is 4. Or</think>9");
    assert_eq!(streamed.take(), trajectory.text);
    assert_eq!(get_turn_spans(&trajectory), [(0, 0, trajectory.text.len())]);
    let truncated = run_round_robin(GenerationContext { max_tokens: 9, ..context }, 100);
    assert_eq!((truncated.text.as_str(), strip_reasoning(&truncated.text)), ("<think>\nIt is 4. ", ""));
}

#[test]
fn harmony_reasoning_is_closed_and_no_other_message_can_start() {
    let script = format!("4?{FINAL}9<|end|><|start|>user<|message|>x");
    let team = ScriptedTeam::new([(load_chat_model(HARMONY.0, HARMONY.1), &script)]);
    for max_tokens in 1..50 {
        let context = GenerationContext { max_tokens, ..team.build_context(&[0]) };
        let completion =
            generate_completion(&team, &team.agents[0], context.sampling, max_tokens, Seed::new(0));
        let (completion, trajectory) = (block_on(completion).unwrap(), run_round_robin(context, 3));
        assert_eq!((&completion.text, completion.finish), (&trajectory.text, trajectory.finish));
        assert!(completion.tokens.len() == trajectory.tokens && trajectory.tokens <= max_tokens);
    }
    let trajectory = run_round_robin(team.build_context(&[0]), 3);
    assert_eq!((strip_reasoning(&trajectory.text), trajectory.finish), ("9", Finish::Stop));
    assert!(trajectory.text.starts_with(ANALYSIS), "{}", trajectory.text);
}

#[test]
fn each_agent_receives_its_own_markers() {
    let (reasoning, answer) = ("so a b c d e f", "it is 9 or so");
    let bracket_template = format!("{PLAIN_TEMPLATE}{{# [THINK] #}}");
    let team = ScriptedTeam::new([
        (load_chat_model(&format!("{PLAIN_TEMPLATE}<think>"), &[]), &format!("{reasoning}</think>{answer}")),
        (load_chat_model(PLAIN_TEMPLATE, &[]), &format!("<think>{reasoning}</think>{answer}")),
        (
            load_chat_model(&bracket_template, &["[THINK]", "[/THINK]"]),
            &format!("[THINK]{reasoning}[/THINK]{answer}"),
        ),
        (load_chat_model(HARMONY.0, HARMONY.1), &format!("{reasoning}{FINAL}{answer}")),
        (
            load_chat_model(&format!("{PLAIN_TEMPLATE}<a b>{{# </a b> #}}"), &[]),
            &format!("{reasoning}</a b>{answer}"),
        ),
    ]);
    for (first, chunk) in (0..5).flat_map(|first| (1..8).map(move |chunk| (first, chunk))) {
        let turn_order = Vec::from_iter((0..5).map(|index| (first + index) % 5));
        let trajectory = run_round_robin(team.build_context(&turn_order), chunk);
        assert_eq!(strip_reasoning(&trajectory.text), answer, "{}", trajectory.text);
    }
    assert_eq!(strip_reasoning(&run_veto(team.build_context(&[0]), PoolRule::MIN).unwrap().text), answer);
}

#[test]
fn block_is_closed_for_an_agent_whose_prompt_opened_it() {
    let team = ScriptedTeam::new([
        (load_chat_model(PLAIN_TEMPLATE, &[]), "it is 9"),
        (load_chat_model(THINK_PREFILL.0, &[]), "</think>it is 9"),
    ]);
    assert_eq!(run_round_robin(team.build_context(&[0, 1]), 1).text, "it is 9");
}

#[test]
fn harmony_receives_text_without_reasoning_in_its_final_channel() {
    let team = ScriptedTeam::new([
        (load_chat_model(PLAIN_TEMPLATE, &[]), "it is 9"),
        (load_chat_model(HARMONY.0, HARMONY.1), &format!("{FINAL}it is 9")),
    ]);
    assert_eq!(run_round_robin(team.build_context(&[0, 1]), 1).text, "it is 9");
}

#[test]
fn channel_name_is_separated_from_received_reasoning() {
    let template = format!("{PLAIN_TEMPLATE}{{# <|channel>thought #}}");
    let team = ScriptedTeam::new([
        (load_chat_model(HARMONY.0, HARMONY.1), "so a"),
        (load_chat_model(&template, &["<|channel>", "<channel|>"]), "<|channel>thought\nso b<channel|>9"),
    ]);
    let trajectory = run_round_robin(team.build_context(&[0, 1, 1, 1, 1]), 2);
    assert_eq!(strip_reasoning(&trajectory.text), "9", "{}", trajectory.text);
}

#[test]
fn fault_response_is_outside_the_reasoning_block() {
    let team = ScriptedTeam::new([(); 2].map(|()| (load_chat_model(THINK_PREFILL.0, &[]), "a b c")));
    let fault_responses = &[None, Some(FaultResponse { fault: Fault::Liar, text: "It is 4.".into() })];
    let trajectory = run_round_robin(GenerationContext { fault_responses, ..team.build_context(&[0, 1]) }, 1);
    assert_eq!(strip_reasoning(&trajectory.text), "It is 4.");
}

#[test]
fn role_marker_of_the_next_agent_does_not_reach_it() {
    let template = "{% for m in messages %}<|next|>{{ m.content }}{% endfor %}[GO]";
    let models = || [PLAIN_TEMPLATE, template].map(|template| load_chat_model(template, &["<|next|>"]));
    let [first, second] = models();
    let team = ScriptedTeam::new([(first, "a<|next|> b"), (second, "a<|next|> b")]);
    let context = team.build_context(&[0, 1]);
    let trajectory = run_round_robin(GenerationContext { max_tokens: 8, ..context }, 2);
    // As plain text, the marker exceeds the second agent's `max_tokens`.
    assert_eq!((trajectory.text.as_str(), trajectory.finish), ("a<|next|>", Finish::Length));

    let [first, second] = models();
    let team = ScriptedTeam::new([(first, "a[GO] b"), (second, "a[GO ] c")]);
    assert_eq!(run_round_robin(team.build_context(&[0, 1]), 5).text, "a[GO] c");
}

#[test]
fn dropped_characters_are_counted() {
    let team = ScriptedTeam::new([
        (load_chat_model(PLAIN_TEMPLATE, &[]), "a\u{4}\u{4} b"),
        (load_model_without_byte(PLAIN_TEMPLATE, 4), "a c"),
    ]);
    let trajectory = run_round_robin(team.build_context(&[0, 1]), 3);
    assert_eq!((trajectory.text.as_str(), trajectory.context_loss.dropped_characters), ("a\u{4}\u{4} c", 2));
}
