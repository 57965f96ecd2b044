//! Stop strings for every protocol: a model client that ends a response as if its model had stopped.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, future, stream};

use super::reasoning::find_response_prefix;
use super::{Finish, IncrementalDecoder, OutputFormat, OutputParser, Trajectory};
use crate::engine::{
    ClientFuture, ClientStream, GenerateOutput, GenerateRequest, ModelClient, ModelId, Sequence, Vocabulary,
};
use crate::tokenizer::Token;

/// Stops generation after the token that completes a stop string of `format`.
pub struct StopStringClient<'a, C> {
    client: C,
    /// `None` if there is no stop string.
    format: Option<&'a OutputFormat>,
    /// The last completion by model and response prefix, so that a turn decodes and parses only its new tokens.
    completion_cache: RefCell<BTreeMap<(ModelId, Option<String>), ParsedCompletion<'a>>>,
}

/// The state of the decoder and the parser after `tokens`.
struct ParsedCompletion<'a> {
    tokens: Vec<Token>,
    decoder: IncrementalDecoder,
    parser: OutputParser<'a>,
}

/// The text of one request's completion so far.
struct StopDetector<'a> {
    vocabulary: &'a dyn Vocabulary,
    decoder: IncrementalDecoder,
    parser: OutputParser<'a>,
}

impl StopDetector<'_> {
    /// Appends `token`, and returns whether the text now has a stop string.
    fn push_token(&mut self, token: Token) -> bool {
        self.decoder.push_token(self.vocabulary, token);
        self.parser.parse_text(self.decoder.as_str(), false);
        self.parser.is_stopped()
    }

    fn truncate_output(&mut self, output: &mut GenerateOutput) {
        if let Some(index) = output.tokens.iter().position(|&token| self.push_token(token)) {
            output.dissent.truncate(output.dissent.len() / output.tokens.len() * (index + 1));
            output.tokens.truncate(index + 1);
            output.is_stopped = true;
        }
    }
}

impl<'a, C> StopStringClient<'a, C> {
    pub fn new(client: C, format: Option<&'a OutputFormat>) -> Self {
        let format = format.filter(|format| format.has_stop_strings());
        Self { client, format, completion_cache: RefCell::default() }
    }
}

impl<C: ModelClient> StopStringClient<'_, C> {
    /// A detector that has parsed the completion of `sequence`. `None` if there is no stop string.
    fn create_detector(&self, sequence: Sequence) -> Option<StopDetector<'_>> {
        let format = self.format?;
        let vocabulary = self.get_vocabulary(sequence.model);
        let key = (sequence.model, find_response_prefix(vocabulary, sequence.prompt));
        let mut cache = self.completion_cache.borrow_mut();
        let cached = cache.remove(&key).filter(|parsed| sequence.completion.starts_with(&parsed.tokens));
        let mut parsed = cached.unwrap_or_else(|| {
            let mut decoder = IncrementalDecoder::default();
            decoder.push(key.1.as_deref().unwrap_or_default().as_bytes());
            ParsedCompletion { tokens: Vec::new(), decoder, parser: OutputParser::new(format) }
        });
        let new_tokens = &sequence.completion[parsed.tokens.len()..];
        for &token in new_tokens {
            parsed.decoder.push_token(vocabulary, token);
        }
        parsed.tokens.extend_from_slice(new_tokens);
        parsed.parser.parse_text(parsed.decoder.as_str(), false);
        let detector =
            StopDetector { vocabulary, decoder: parsed.decoder.clone(), parser: parsed.parser.clone() };
        cache.insert(key, parsed);
        Some(detector)
    }
}

impl<C: ModelClient> ModelClient for StopStringClient<'_, C> {
    fn get_vocabulary(&self, model: ModelId) -> &dyn Vocabulary {
        self.client.get_vocabulary(model)
    }

    fn requires_character_boundary(&self, model: ModelId) -> bool {
        self.client.requires_character_boundary(model)
    }

    fn contains_stop_string(&self, sequence: Sequence) -> bool {
        self.create_detector(sequence).is_some_and(|detector| detector.parser.is_stopped())
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        if self.format.is_none() {
            return self.client.generate(request);
        }
        Box::pin(self.generate_stream(request).try_fold(GenerateOutput::default(), |mut whole, part| {
            whole.tokens.extend(part.tokens);
            whole.dissent.extend(part.dissent);
            future::ok(GenerateOutput { is_stopped: part.is_stopped, ..whole })
        }))
    }

    fn generate_stream<'a>(&'a self, request: GenerateRequest<'a>) -> ClientStream<'a, GenerateOutput> {
        let Some(detector) = request.sequences.first().and_then(|&sequence| self.create_detector(sequence))
        else {
            return self.client.generate_stream(request);
        };
        // Dropping `outputs` after a stop string aborts the request.
        stream::try_unfold(Some((self.client.generate_stream(request), detector)), |state| async move {
            let Some((mut outputs, mut detector)) = state else { return Ok(None) };
            let Some(mut output) = outputs.try_next().await? else { return Ok(None) };
            detector.truncate_output(&mut output);
            let next_state = (!output.is_stopped).then_some((outputs, detector));
            Ok(Some((output, next_state)))
        })
        .boxed_local()
    }

    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        include_stop: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        self.client.compute_logprobs(sequence, tokens, include_stop)
    }

    fn compute_mean_hidden_state<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
    ) -> ClientFuture<'a, Vec<f32>> {
        self.client.compute_mean_hidden_state(sequence, tokens)
    }
}

impl Trajectory {
    /// Removes the stop string and the text after it, so that they do not affect the answer.
    pub fn truncate_at_stop_string(&mut self, format: &OutputFormat) {
        let Some(offset) = format.find_stop_offset(&self.text) else { return };
        self.text.truncate(offset);
        self.finish = Finish::Stop;
        let char_count = self.text.chars().count();
        let turn_offsets = self.turns.iter_mut().flat_map(|turn| [&mut turn.start, &mut turn.end]);
        for offset in turn_offsets.chain(self.dissent.iter_mut().flat_map(|dissent| &mut dissent.token_ends))
        {
            *offset = char_count.min(*offset);
        }
    }
}
