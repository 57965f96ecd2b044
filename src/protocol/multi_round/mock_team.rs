//! A mock team for testing multi-round protocols. A token is a byte, and a prompt is the agent index
//! followed by the follow-up text.

use std::cell::RefCell;
use std::sync::LazyLock;

use futures::executor::block_on;
use futures::future;

use crate::engine::{
    ClientFuture, EngineError, GenerateOutput, GenerateRequest, ModelClient, ModelId, Sampling, Sequence,
    Vocabulary,
};
use crate::prompt::{Fault, FaultResponse};
use crate::protocol::{
    Agent, AxisValues, ContextLoss, Finish, FollowUp, GenerationContext, Panel, PanelConfig, PromptProvider,
    ProtocolOutput, ProtocolRegistry, ResolvedProtocol, Transcript,
};
use crate::scoring::{Answer, Kind};
use crate::tokenizer::{Token, TokenizerError};
use crate::util::{Seed, Spec};
use crate::voting::{Decision, tally_plurality};

pub const CORRECT: &str = "4.2";
pub const INCORRECT: &str = "42";

#[derive(Clone, Copy)]
pub enum MockAgent {
    /// A model with an initial answer and its score for that answer. It scores every other answer 0.2.
    Model(&'static str, f32),
    Faulty(Fault),
}

pub const HONEST: MockAgent = MockAgent::Model(CORRECT, 0.9);
pub const LIAR: MockAgent = MockAgent::Faulty(Fault::Liar);

/// `honest_count` honest agents followed by `other_count` copies of `other`.
pub fn build_team(honest_count: usize, other: MockAgent, other_count: usize) -> Vec<MockAgent> {
    [vec![HONEST; honest_count], vec![other; other_count]].concat()
}

pub fn resolve_protocol(spec: &str, agent_count: usize, seed: Seed) -> Result<ResolvedProtocol, String> {
    let Spec { name, settings } = spec.parse()?;
    ProtocolRegistry::default().resolve_protocol(&name, &settings, AxisValues::default(), agent_count, seed)
}

pub struct RevisionRequest {
    pub prompt: String,
    pub rng_key: Seed,
    pub temperature: f32,
}

#[derive(Default)]
pub struct MockTeam {
    pub agents: Vec<MockAgent>,
    /// If set, a model revises to [`INCORRECT`] whenever its prompt contains that answer. Otherwise it
    /// does so only if that answer occurs more often than [`CORRECT`].
    pub adopts_any_incorrect_answer: bool,
    /// Indexed by agent, or empty for model 0 everywhere.
    pub models: Vec<ModelId>,
    pub trust: Vec<f32>,
    pub revision_requests: RefCell<Vec<RevisionRequest>>,
}

impl MockTeam {
    pub fn new(agents: Vec<MockAgent>) -> Self {
        Self { agents, ..Self::default() }
    }

    pub fn run_protocol(&self, spec: &str) -> Transcript {
        let seed = Seed::new(1);
        let protocol = resolve_protocol(spec, self.agents.len(), seed).unwrap();
        let build_fault_response = |agent: &MockAgent| match *agent {
            MockAgent::Model(..) => None,
            MockAgent::Faulty(fault @ Fault::Abstainer) => Some(FaultResponse { fault, text: String::new() }),
            MockAgent::Faulty(fault) => Some(FaultResponse { fault, text: format_response(INCORRECT) }),
        };
        let context = GenerationContext {
            client: self,
            team: &Vec::from_iter(
                (0..self.agents.len()).map(|agent_index| self.build_agent(agent_index, "")),
            ),
            fault_responses: &Vec::from_iter(self.agents.iter().map(build_fault_response)),
            sources: &[],
            turn_order: &[],
            sampling: Sampling { temperature: 0.7, top_p: 1.0 },
            max_tokens: 100,
            rng_key: seed,
            on_token: None,
        };
        let panel =
            Panel::new(context, self, PanelConfig { trust: &self.trust, ..PanelConfig::new(self, seed) });
        let ProtocolOutput::Ruling(ruling) = block_on(protocol.run_protocol(context, &panel)).unwrap() else {
            panic!("{spec} is not a multi-round protocol");
        };
        panel.build_transcript(&ruling).unwrap()
    }

    /// The answer that the protocol's own decision selects.
    pub fn decide_answer(&self, spec: &str) -> Option<String> {
        let transcript = self.run_protocol(spec);
        match transcript.decision {
            Decision::Escalate => None,
            Decision::Response(index) => transcript.responses[index].answer.clone(),
            Decision::Plurality => {
                let extract =
                    |&index: &usize| self.extract_answer(&transcript.responses[index].text, Finish::Stop);
                let answers: Vec<_> = transcript.get_final_response_indices().iter().map(extract).collect();
                tally_plurality(answers.iter().map(Option::as_ref), Seed::new(1)).answer
            }
        }
    }

    fn build_agent(&self, agent_index: usize, follow_up: &str) -> Agent {
        let prompt =
            std::iter::once(agent_index as Token).chain(follow_up.bytes().map(Token::from)).collect();
        Agent { model: self.models.get(agent_index).copied().unwrap_or(0), prompt }
    }

    /// The model's initial answer, its score for that answer, and the follow-up text of the prompt.
    fn get_agent_state(&self, sequence: &Sequence) -> (&'static str, f32, String) {
        let follow_up = sequence.prompt[1..].iter().map(|&token| token as u8 as char).collect();
        match self.agents[sequence.prompt[0] as usize] {
            MockAgent::Model(answer, score) => (answer, score, follow_up),
            MockAgent::Faulty(Fault::Monoculture) => (CORRECT, 0.9, follow_up),
            MockAgent::Faulty(fault) => panic!("unexpected request to the model of a scripted {fault:?}"),
        }
    }
}

/// Each agent's answer after `round`, with `-` for an abstention.
pub fn get_round_answers(transcript: &Transcript, round: usize) -> Vec<&str> {
    let get_answer = |&index: &usize| transcript.responses[index].answer.as_deref().unwrap_or("-");
    transcript.rounds[round].response_indices.iter().map(get_answer).collect()
}

fn format_response(answer: &str) -> String {
    format!("The answer is {answer}.")
}

impl PromptProvider for MockTeam {
    fn build_prompt(
        &self,
        agent_index: usize,
        follow_up: FollowUp,
    ) -> Result<(Agent, ContextLoss), EngineError> {
        let (FollowUp::Note(text) | FollowUp::Review { response: text, .. }) = follow_up;
        Ok((self.build_agent(agent_index, text), ContextLoss::default()))
    }

    fn extract_answer(&self, response: &str, _: Finish) -> Option<Answer> {
        Answer::extract_from_response(response, Kind::Number, &[], false)
    }

    fn format_answer(&self, answer: &Answer) -> String {
        format_response(answer.as_str())
    }
}

impl Vocabulary for MockTeam {
    fn get_fingerprint(&self) -> u64 {
        0
    }

    fn get_token_bytes(&self, token: Token) -> &[u8] {
        static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..=255).collect());
        &BYTES[token as usize..][..1]
    }

    fn has_leading_space(&self) -> bool {
        false
    }

    fn encode_completion(&self, text: &str) -> Result<Vec<Token>, TokenizerError> {
        Ok(text.bytes().map(Token::from).collect())
    }
}

impl ModelClient for MockTeam {
    fn get_vocabulary(&self, _: ModelId) -> &dyn Vocabulary {
        self
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        let (mut answer, _, prompt) = self.get_agent_state(&request.sequences[0]);
        if !prompt.is_empty() {
            let count_mentions = |answer| prompt.matches(&format!(" {answer}")).count();
            let threshold = if self.adopts_any_incorrect_answer { 0 } else { count_mentions(CORRECT) };
            answer = if count_mentions(INCORRECT) > threshold { INCORRECT } else { CORRECT };
            let (rng_key, temperature) = (request.rng_key, request.sampling.temperature);
            self.revision_requests.borrow_mut().push(RevisionRequest { prompt, rng_key, temperature });
        }
        let tokens = self.encode_completion(&format_response(answer)).unwrap();
        Box::pin(future::ok(GenerateOutput { tokens, is_stopped: true, dissent: Vec::new() }))
    }

    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        _: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        let (own_answer, own_score, response) = self.get_agent_state(&sequence);
        let score = if response == format_response(own_answer) { own_score } else { 0.2 };
        let probability = if tokens[0] == Token::from(b'Y') { score } else { 1.0 - score };
        // "Yes" and "No" get only 10% of the probability mass together, which tests the normalization.
        Box::pin(future::ok(vec![(0.1 * probability).ln()]))
    }
}
