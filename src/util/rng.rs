//! A counter-based RNG: every random value in a run is a hash of the run's seed and a path of labels and
//! indices.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Hashed into every trajectory's RNG key, so changing it changes all sampled tokens.
const TOKENS_RNG_LABEL: &str = "tokens";

/// The key of a splittable, counter-based RNG: a node in a tree of independent random values.
///
/// There is no generator state, so a value does not depend on the order of sampling. Run directories depend
/// on these values: changing the derivation changes their format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seed(u64);

impl Seed {
    /// Creates the root key from a run's `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Derives the child key for `label`, which may be a constant or an id.
    pub fn with(self, label: &str) -> Self {
        Self(xxh3_64_with_seed(label.as_bytes(), self.0))
    }

    /// Derives the child key for `index`.
    pub fn at(self, index: usize) -> Self {
        Self(xxh3_64_with_seed(&(index as u64).to_le_bytes(), !self.0))
    }

    /// Returns 64 uniformly distributed bits. For a root key, they are the seed itself.
    pub fn bits(self) -> u64 {
        self.0
    }

    /// Returns a uniformly distributed integer in `0..bound`.
    pub fn below(self, bound: usize) -> usize {
        ((u128::from(self.0) * bound as u128) >> 64) as usize
    }

    /// Returns a uniformly distributed value in `(0, 1]`, as a multiple of 2^-24.
    pub fn fraction(self) -> f32 {
        (self.below(1 << 24) + 1) as f32 / (1 << 24) as f32
    }

    /// Returns a uniformly random permutation of `0..len`.
    pub fn permutation(self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        order.sort_by_cached_key(|&item| self.at(item).0);
        order
    }
}

/// Derives the parent key of every random value for one question.
pub fn derive_question_seed(run_seed: u64, question_id: &str) -> Seed {
    Seed::new(run_seed).with(question_id)
}

/// Derives the key from which a trajectory's tokens are sampled. It is the same in every grid cell, so
/// cells are compared with common random numbers.
pub fn derive_trajectory_rng_key(question_seed: Seed, trajectory_index: usize) -> Seed {
    question_seed.with(TOKENS_RNG_LABEL).at(trajectory_index)
}
