//! The size of the cache, and its division between KV pages and recurrent states.

use std::ops::{Add, Range};

use crate::backend::{CacheCapacity, PAGE_TOKENS};
use crate::engine::EngineError;
use crate::model::ModelConfig;

pub const MEGABYTE: usize = 1 << 20;

/// The states beyond one per sequence in the smallest cache: for the few-shot examples, a prompt, and the agent
/// whose turn is next.
const SPARE_STATE_COUNT: usize = 3;
/// More states save no rows, and the scheduler visits each in every step.
const MAX_EXTRA_STATE_COUNT: usize = 4096;
/// The cache has at least this many pages for each further state, or enough for a quarter of the longest sequence.
const MIN_PAGES_PER_STATE: usize = 16;
const STATES_PER_SEQUENCE: usize = 4;
/// The longest sequence that the proportions assume if none is known.
const ASSUMED_SEQUENCE_LENGTH: usize = 4096;

/// The sizes of one page and of one recurrent state, summed over layers of any models.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheFootprint {
    pub page_bytes: usize,
    pub state_bytes: usize,
}

/// The smallest cache for some sequences, and the proportions in which a larger one grows.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheRequirement {
    pub minimum: CacheCapacity,
    pages_per_state: usize,
}

/// The cache of all models. Every model gets the same capacity, because all process the same completions.
#[derive(Clone, Copy, Debug, Default)]
pub struct KvCacheConfig {
    pub footprint: CacheFootprint,
    pub requirement: CacheRequirement,
    pub capacity: CacheCapacity,
}

impl CacheFootprint {
    pub fn from_layers(config: &ModelConfig, layers: &Range<usize>) -> Self {
        let state_bytes = config.get_recurrent_shape(layers).map_or(0, |shape| shape.state_bytes());
        Self { page_bytes: config.count_page_bytes(layers), state_bytes }
    }

    pub fn from_models<'a>(models: impl IntoIterator<Item = &'a ModelConfig>) -> Self {
        let footprints = models.into_iter().map(|config| Self::from_layers(config, &config.get_all_layers()));
        footprints.fold(Self::default(), Self::add)
    }

    pub fn count_bytes(self, CacheCapacity { page_count, state_count }: CacheCapacity) -> usize {
        page_count
            .saturating_mul(self.page_bytes)
            .saturating_add(state_count.saturating_mul(self.state_bytes))
    }
}

impl Add for CacheFootprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            page_bytes: self.page_bytes + other.page_bytes,
            state_bytes: self.state_bytes + other.state_bytes,
        }
    }
}

impl CacheRequirement {
    /// For sequences of these `lengths` at the same time. A length of 1 stands for requests that are not yet known.
    pub fn new(lengths: &[usize]) -> Self {
        let max_length = lengths.iter().copied().max().filter(|&length| length > 1);
        let max_pages = max_length.unwrap_or(ASSUMED_SEQUENCE_LENGTH).div_ceil(PAGE_TOKENS);
        Self {
            minimum: CacheCapacity {
                page_count: KvCacheConfig::count_required_pages(lengths.iter().copied()),
                state_count: lengths.len() + SPARE_STATE_COUNT,
            },
            pages_per_state: MIN_PAGES_PER_STATE.max(max_pages / STATES_PER_SEQUENCE),
        }
    }

    /// The largest capacity within `byte_count`, or else the minimum. What takes no memory is not limited by it.
    pub fn fit_capacity(self, footprint: CacheFootprint, byte_count: usize) -> CacheCapacity {
        let extra_bytes = byte_count.saturating_sub(footprint.count_bytes(self.minimum));
        let extra_states = match footprint.state_bytes {
            0 => MAX_EXTRA_STATE_COUNT,
            _ => MAX_EXTRA_STATE_COUNT.min(extra_bytes / footprint.count_bytes(self.get_increment())),
        };
        let extra_pages =
            (extra_bytes - extra_states * footprint.state_bytes).checked_div(footprint.page_bytes);
        CacheCapacity {
            page_count: self.minimum.page_count.saturating_add(extra_pages.unwrap_or(usize::MAX)),
            state_count: self.minimum.state_count + extra_states,
        }
    }

    /// The fewest bytes for which [`Self::fit_capacity`] gives at least `capacity`, within one increment.
    fn count_required_bytes(self, footprint: CacheFootprint, capacity: CacheCapacity) -> usize {
        if footprint.state_bytes == 0 {
            return footprint.count_bytes(capacity);
        }
        let extra_pages = capacity.page_count.saturating_sub(self.minimum.page_count);
        let extra_states = capacity.state_count.saturating_sub(self.minimum.state_count);
        let increment_count = extra_states.max(extra_pages.div_ceil(self.pages_per_state));
        let extra_bytes = increment_count.saturating_mul(footprint.count_bytes(self.get_increment()));
        footprint.count_bytes(self.minimum).saturating_add(extra_bytes)
    }

    fn get_increment(self) -> CacheCapacity {
        CacheCapacity { page_count: self.pages_per_state, state_count: 1 }
    }

    /// Fails if the minimum needs more than `byte_count`.
    pub fn check_budget(self, footprint: CacheFootprint, byte_count: usize) -> Result<(), EngineError> {
        let required_bytes = footprint.count_bytes(self.minimum);
        if required_bytes > byte_count { Err(create_size_error(byte_count, required_bytes)) } else { Ok(()) }
    }
}

impl KvCacheConfig {
    /// A cache of a given `capacity`, rather than one that is planned for a workload.
    #[cfg(any(test, feature = "internals"))]
    pub fn new<'a>(capacity: CacheCapacity, models: impl IntoIterator<Item = &'a ModelConfig>) -> Self {
        Self {
            footprint: CacheFootprint::from_models(models),
            requirement: CacheRequirement::new(&[]),
            capacity,
        }
    }

    pub fn count_bytes(self) -> usize {
        self.footprint.count_bytes(self.capacity)
    }

    /// The pages that sequences of these `lengths` need at the same time, including one each for a page fork.
    pub fn count_required_pages(lengths: impl IntoIterator<Item = usize>) -> usize {
        lengths.into_iter().map(|length| length.div_ceil(PAGE_TOKENS) + usize::from(length > 0)).sum()
    }

    /// Fails if sequences of these `lengths` cannot be cached at the same time.
    pub fn check_capacity(self, lengths: &[usize]) -> Result<(), EngineError> {
        let page_count = Self::count_required_pages(lengths.iter().copied());
        let state_count = if self.footprint.state_bytes > 0 { lengths.len() } else { 0 };
        if page_count <= self.capacity.page_count && state_count <= self.capacity.state_count {
            return Ok(());
        }
        let required_bytes =
            self.requirement.count_required_bytes(self.footprint, CacheCapacity { page_count, state_count });
        Err(create_size_error(self.count_bytes(), required_bytes))
    }
}

fn create_size_error(given_bytes: usize, required_bytes: usize) -> EngineError {
    EngineError::CacheTooSmall {
        given_mb: given_bytes / MEGABYTE,
        needed_mb: required_bytes.div_ceil(MEGABYTE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// About those of Qwen3.5-35B-A3B.
    const FOOTPRINT: CacheFootprint = CacheFootprint { page_bytes: 330_000, state_bytes: 66_000_000 };

    fn create_config(lengths: &[usize], megabytes: usize) -> KvCacheConfig {
        let requirement = CacheRequirement::new(lengths);
        let capacity = requirement.fit_capacity(FOOTPRINT, megabytes * MEGABYTE);
        KvCacheConfig { footprint: FOOTPRINT, requirement, capacity }
    }

    #[test]
    fn accepted_budget_contains_the_sequences_and_is_not_exceeded() {
        for lengths in [&[100][..], &[2000, 2100, 30], &[200_000]] {
            let min_bytes = FOOTPRINT.count_bytes(CacheRequirement::new(lengths).minimum);
            assert!(CacheRequirement::new(lengths).check_budget(FOOTPRINT, min_bytes - 1).is_err());
            for megabytes in [0, 70, 5000].map(|extra| min_bytes.div_ceil(MEGABYTE) + extra) {
                let config = create_config(lengths, megabytes);
                config.check_capacity(lengths).unwrap();
                assert!(megabytes * MEGABYTE - config.count_bytes() < FOOTPRINT.page_bytes);
            }
        }
    }

    #[test]
    fn longer_sequences_shift_the_budget_to_pages() {
        let [short, long] = [1000, 64_000].map(|length| create_config(&[length], 8000).capacity);
        assert_eq!([short.state_count, long.state_count], [117, 21]);
        assert!(long.page_count > 10 * short.page_count);
    }

    #[test]
    fn cache_for_unknown_requests_fits_a_long_conversation() {
        create_config(&[1], 8000).check_capacity(&[65_536]).unwrap();
    }

    #[test]
    fn size_in_the_error_suffices_for_an_unplanned_request() {
        for lengths in [&[30_000][..], &[10; 40]] {
            let Err(EngineError::CacheTooSmall { needed_mb, .. }) =
                create_config(&[500], 1000).check_capacity(lengths)
            else {
                panic!("{lengths:?} should not fit");
            };
            create_config(&[500], needed_mb).check_capacity(lengths).unwrap();
        }
    }
}
