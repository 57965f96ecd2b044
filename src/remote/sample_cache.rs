//! Memoizes the tokens that a server sampled for one request group.
//!
//! A server's output is not reproducible. With this cache, requests that have the same sequence, sampling
//! parameters and RNG key get the same token, as they do from a local model.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::lock::{Mutex as AsyncMutex, OwnedMutexGuard};
use rustc_hash::FxHashMap;

use crate::engine::{GenerateOutput, GenerateRequest, Sampling, Sequence};
use crate::tokenizer::Token;
use crate::util::Seed;

/// The result of one sampling step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sample {
    Token(Token),
    Stop,
}

/// Identifies one sampling step.
#[derive(Clone, Copy)]
pub(super) struct SampleCursor {
    /// A rolling hash of the sampling parameters and all preceding tokens.
    sequence_hash: Seed,
    rng_key: Seed,
    rng_offset: usize,
}

impl SampleCursor {
    /// The first step of `request`, which continues `sequence`.
    pub fn new(request: &GenerateRequest, sequence: Sequence) -> Self {
        let Sampling { temperature, top_p } = request.sampling;
        let sampling_hash = Seed::new(u64::from(temperature.to_bits()) << 32 | u64::from(top_p.to_bits()));
        let tokens = sequence.prompt.iter().chain(sequence.completion);
        let sequence_hash = tokens.fold(sampling_hash, |hash, &token| hash.at(token as usize));
        Self { sequence_hash, rng_key: request.rng_key, rng_offset: request.rng_offset }
    }

    /// Moves to the step that follows `token`.
    pub fn advance_past_token(&mut self, token: Token) {
        self.sequence_hash = self.sequence_hash.at(token as usize);
        self.rng_offset += 1;
    }

    pub fn derive_step_rng_key(self) -> Seed {
        self.rng_key.at(self.rng_offset)
    }

    fn derive_cache_key(self) -> Seed {
        self.sequence_hash.at(self.derive_step_rng_key().bits() as usize)
    }
}

#[derive(Default)]
pub(super) struct SampleCache(Mutex<CacheState>);

/// Both maps are keyed by [`SampleCursor::derive_cache_key`].
#[derive(Default)]
struct CacheState {
    samples: FxHashMap<Seed, Sample>,
    fetch_locks: FxHashMap<Seed, Arc<AsyncMutex<()>>>,
}

impl SampleCache {
    pub fn get(&self, cursor: SampleCursor) -> Option<Sample> {
        self.lock_state().samples.get(&cursor.derive_cache_key()).copied()
    }

    /// Stores the steps of `output`, starting at `cursor`. Existing samples are kept, since callers may have used them.
    pub fn insert(&self, mut cursor: SampleCursor, output: &GenerateOutput) {
        let samples = &mut self.lock_state().samples;
        for &token in &output.tokens {
            samples.entry(cursor.derive_cache_key()).or_insert(Sample::Token(token));
            cursor.advance_past_token(token);
        }
        if output.is_stopped {
            samples.entry(cursor.derive_cache_key()).or_insert(Sample::Stop);
        }
    }

    /// Acquires the exclusive right to fetch the sample at `cursor`, so that concurrent misses send one request.
    pub async fn lock_for_fetch(&self, cursor: SampleCursor) -> OwnedMutexGuard<()> {
        let fetch_lock =
            Arc::clone(self.lock_state().fetch_locks.entry(cursor.derive_cache_key()).or_default());
        fetch_lock.lock_owned().await
    }

    fn lock_state(&self) -> MutexGuard<'_, CacheState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
