//! A model client with scripted outputs, for testing token-level protocols.

use std::cell::RefCell;
use std::collections::BTreeSet;

use futures::{future, stream};

use crate::engine::{
    ClientFuture, ClientStream, GenerateOutput, GenerateRequest, ModelClient, ModelId, Sequence, Vocabulary,
};
use crate::tokenizer::{Token, TokenizerError};

/// The number of tokens per increment of `generate_stream`.
const STREAM_INCREMENT_TOKENS: usize = 3;

/// Splits each word, including its leading space, into pieces of `piece_size` bytes.
struct MockVocabulary {
    piece_size: usize,
    /// Sorted. A token is an index in this list.
    pieces: Vec<Vec<u8>>,
}

impl Vocabulary for MockVocabulary {
    fn get_fingerprint(&self) -> u64 {
        self.piece_size as u64
    }

    fn get_token_bytes(&self, token: Token) -> &[u8] {
        &self.pieces[token as usize]
    }

    fn has_leading_space(&self) -> bool {
        false
    }

    fn encode_completion(&self, text: &str) -> Result<Vec<Token>, TokenizerError> {
        let encode_piece = |piece: &[u8]| match self.find_token(piece) {
            Some(token) => vec![token],
            None => piece.chunks(1).filter_map(|byte| self.find_token(byte)).collect(),
        };
        Ok(self.split_pieces(text.as_bytes()).flat_map(encode_piece).collect())
    }
}

impl MockVocabulary {
    fn split_pieces<'a>(&self, text: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        text.chunk_by(|_, &next| next != b' ').flat_map(|word| word.chunks(self.piece_size))
    }

    fn find_token(&self, piece: &[u8]) -> Option<Token> {
        self.pieces.binary_search_by(|existing| existing[..].cmp(piece)).ok().map(|index| index as Token)
    }

    fn decode_tokens(&self, tokens: &[Token]) -> Vec<u8> {
        tokens.iter().flat_map(|&token| self.get_token_bytes(token)).copied().collect()
    }
}

#[derive(Debug, PartialEq)]
pub struct RecordedRequest {
    /// One per sequence.
    pub script_indices: Vec<Token>,
    /// The decoded completion of the first sequence.
    pub completion: Vec<u8>,
}

/// An agent's one-token prompt is an index in `scripts`. The agent continues that script from the byte
/// offset that the shared text has reached.
pub struct MockClient {
    scripts: Vec<String>,
    vocabularies: Vec<MockVocabulary>,
    pub requests: RefCell<Vec<RecordedRequest>>,
}

impl MockClient {
    /// Model `i` has pieces of `piece_sizes[i]` bytes. All `scripts` must have the same length in bytes.
    pub fn new(scripts: &[&str], piece_sizes: &[usize]) -> Self {
        let build_vocabulary = |&piece_size: &usize| {
            let substrings = scripts
                .iter()
                .flat_map(|script| (1..=piece_size).flat_map(|len| script.as_bytes().windows(len)));
            let pieces: BTreeSet<_> = substrings.map(<[u8]>::to_vec).collect();
            MockVocabulary { piece_size, pieces: pieces.into_iter().collect() }
        };
        Self {
            scripts: scripts.iter().map(|&script| script.to_owned()).collect(),
            vocabularies: piece_sizes.iter().map(build_vocabulary).collect(),
            requests: RefCell::default(),
        }
    }

    fn get_script(&self, sequence: &Sequence) -> &[u8] {
        self.scripts[sequence.prompt[0] as usize].as_bytes()
    }

    /// The first sequence determines the tokens. Another has distance 100 wherever its script differs.
    fn continue_script(&self, request: GenerateRequest) -> GenerateOutput {
        let (sequences, vocabulary) = (request.sequences, &self.vocabularies[request.sequences[0].model]);
        let completion = vocabulary.decode_tokens(sequences[0].completion);
        let mut offset = completion.len();
        let script_indices = sequences.iter().map(|sequence| sequence.prompt[0]).collect();
        self.requests.borrow_mut().push(RecordedRequest { script_indices, completion });

        let mut output = GenerateOutput::default();
        for piece in
            vocabulary.split_pieces(&self.get_script(&sequences[0])[offset..]).take(request.max_tokens)
        {
            output.tokens.extend(vocabulary.find_token(piece));
            if sequences.len() > 1 {
                let matches =
                    sequences.iter().map(|sequence| self.get_script(sequence)[offset..].starts_with(piece));
                output.dissent.extend(matches.map(|is_match| if is_match { 0 } else { 100 }));
            }
            offset += piece.len();
        }
        GenerateOutput { is_stopped: output.tokens.len() < request.max_tokens, ..output }
    }
}

impl ModelClient for MockClient {
    fn get_vocabulary(&self, model: ModelId) -> &dyn Vocabulary {
        &self.vocabularies[model]
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        Box::pin(future::ok(self.continue_script(request)))
    }

    fn generate_stream<'a>(&'a self, request: GenerateRequest<'a>) -> ClientStream<'a, GenerateOutput> {
        let GenerateOutput { tokens, is_stopped, dissent } = self.continue_script(request);
        let mut dissent_chunks = dissent.chunks(STREAM_INCREMENT_TOKENS * request.sequences.len());
        let build_increment = |tokens: &[Token]| GenerateOutput {
            tokens: tokens.to_vec(),
            is_stopped: false,
            dissent: dissent_chunks.next().unwrap_or_default().to_vec(),
        };
        let mut increments: Vec<_> = tokens.chunks(STREAM_INCREMENT_TOKENS).map(build_increment).collect();
        increments.extend(is_stopped.then(|| GenerateOutput { is_stopped, ..GenerateOutput::default() }));
        Box::pin(stream::iter(increments.into_iter().map(Ok)))
    }

    /// A token that matches the script has log-probability 0. Any other has -30, or -3 if the script
    /// contains an uppercase letter, which marks an agent that rarely vetoes.
    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        include_stop: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        let (vocabulary, script) = (&self.vocabularies[sequence.model], self.get_script(&sequence));
        let penalty = if script.iter().any(u8::is_ascii_uppercase) { -3.0 } else { -30.0 };
        let mut offset = vocabulary.decode_tokens(sequence.completion).len();
        let mut logprobs = Vec::new();
        for piece in tokens.iter().map(|&token| vocabulary.get_token_bytes(token)) {
            logprobs.push(if script[offset..].starts_with(piece) { 0.0 } else { penalty });
            offset += piece.len();
        }
        logprobs.extend(include_stop.then_some(if offset == script.len() { 0.0 } else { penalty }));
        Box::pin(future::ok(logprobs))
    }
}
