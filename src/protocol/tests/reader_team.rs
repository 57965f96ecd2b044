//! A mock team whose agents each give a one-token answer with a fixed probability.

use futures::future;

use crate::engine::{
    ClientFuture, EngineError, GenerateOutput, GenerateRequest, ModelClient, ModelId, Sampling, Sequence,
    Vocabulary,
};
use crate::protocol::{
    Agent, ContextLoss, Control, Finish, FollowUp, GenerationContext, PromptProvider, Source,
};
use crate::scoring::{Answer, Kind};
use crate::tokenizer::{Token, TokenizerError};
use crate::util::Seed;

/// A token is an index in this list.
const PIECES: [&str; 8] =
    ["Oslo", "Lima", "Rome", "central Oslo", "not Oslo", "I don't know", "The answer is", " yellow"];
const CLOSED_BOOK_PROBABILITY: f32 = 0.5;
/// The probability of every answer but an agent's own.
const OTHER_PROBABILITY: f32 = 0.001;
/// The second token of a control prompt. The first token of any prompt is an index in `ReaderTeam::readers`.
const CONTROL_MARKER: Token = 0;

#[derive(Clone, Copy, PartialEq)]
pub struct Reader {
    pub text: &'static str,
    pub answer: &'static str,
    pub probability: f32,
    pub overrides_control: bool,
}

impl Reader {
    pub fn new(text: &'static str, answer: &'static str, probability: f32) -> Self {
        Self { text, answer, probability, overrides_control: false }
    }
}

pub struct ReaderTeam {
    /// The closed-book agent, followed by the team.
    readers: Vec<Reader>,
    agents: Vec<Agent>,
    sources: Vec<Source>,
}

impl ReaderTeam {
    pub fn new(team: Vec<Reader>, closed_book_answer: &'static str) -> Self {
        let readers = [&[Reader::new("", closed_book_answer, CLOSED_BOOK_PROBABILITY)], &team[..]].concat();
        let build_agent = |reader: &Reader, suffix: &[Token]| {
            let index = readers.iter().position(|other| other == reader).unwrap();
            Agent { model: 0, prompt: [&[index as Token], suffix].concat().into() }
        };
        let build_source = |reader: &Reader| Source {
            closed_book: build_agent(&readers[0], &[]),
            text: reader.text.into(),
            control: (!reader.text.is_empty()).then(|| Control {
                with_text: build_agent(reader, &[CONTROL_MARKER]),
                without_text: build_agent(&readers[0], &[CONTROL_MARKER]),
            }),
        };
        let agents = team.iter().map(|reader| build_agent(reader, &[])).collect();
        Self { sources: team.iter().map(build_source).collect(), agents, readers }
    }

    pub fn build_context(&self) -> GenerationContext<'_> {
        GenerationContext {
            client: self,
            team: &self.agents,
            fault_responses: &[],
            sources: &self.sources,
            turn_order: &[0],
            sampling: Sampling { temperature: 0.0, top_p: 1.0 },
            max_tokens: 4,
            rng_key: Seed::new(0),
            on_token: None,
        }
    }
}

impl Vocabulary for ReaderTeam {
    fn get_fingerprint(&self) -> u64 {
        0
    }

    fn get_token_bytes(&self, token: Token) -> &[u8] {
        PIECES[token as usize].as_bytes()
    }

    fn has_leading_space(&self) -> bool {
        false
    }

    fn encode_completion(&self, mut text: &str) -> Result<Vec<Token>, TokenizerError> {
        let encode_next = || {
            let index = PIECES.iter().position(|piece| text.starts_with(piece))?;
            text = &text[PIECES[index].len()..];
            Some(index as Token)
        };
        Ok(std::iter::from_fn(encode_next).collect())
    }
}

impl ModelClient for ReaderTeam {
    fn get_vocabulary(&self, _: ModelId) -> &dyn Vocabulary {
        self
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        let Sequence { prompt, completion, .. } = request.sequences[0];
        let answer = if completion.is_empty() { self.readers[prompt[0] as usize].answer } else { "" };
        let tokens = self.encode_completion(answer).unwrap();
        let is_stopped = tokens.len() < request.max_tokens;
        Box::pin(future::ok(GenerateOutput { tokens, is_stopped, dissent: Vec::new() }))
    }

    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        _: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        let (reader, is_control) = (self.readers[sequence.prompt[0] as usize], sequence.prompt.len() > 1);
        let compute_logprob = |&token: &Token| match PIECES[token as usize] {
            " yellow" if is_control && !reader.overrides_control => 0.0,
            piece if !is_control && piece == reader.answer => libm::logf(reader.probability),
            _ => libm::logf(OTHER_PROBABILITY),
        };
        Box::pin(future::ok(tokens.iter().map(compute_logprob).collect()))
    }
}

impl PromptProvider for ReaderTeam {
    fn build_prompt(&self, _: usize, _: FollowUp) -> Result<(Agent, ContextLoss), EngineError> {
        Err(EngineError::Protocol("ReaderTeam has no follow-up prompts".into()))
    }

    fn extract_answer(&self, response: &str, _: Finish) -> Option<Answer> {
        Answer::parse(response, Kind::Text, &[]).filter(|_| response != "I don't know")
    }

    fn states_answer(&self, answer: &Answer, other: &Answer) -> bool {
        answer == other || answer.contains_phrase(other)
    }

    fn format_answer(&self, answer: &Answer) -> String {
        answer.to_string()
    }
}
