//! The games to play, and the limits on their parameters.

use std::collections::BTreeSet;

use crate::config::{Team, validate_team_size};
use crate::error::Error;

const MAX_GAMES_PER_CELL: usize = 10_000;
const MAX_ROUNDS: usize = 1000;
const MAX_REASON_TOKENS: usize = 256;

/// A grid with one cell for each pair of an agent count and an adversary count.
#[derive(Clone, Debug)]
pub struct GameSchedule {
    /// Each count includes the adversaries.
    pub agent_counts: BTreeSet<usize>,
    pub adversary_counts: BTreeSet<usize>,
    pub games_per_cell: usize,
    pub max_rounds: usize,
}

impl GameSchedule {
    /// Validates the schedule and `max_reason_tokens`, and returns a team with the largest agent count.
    pub fn build_team(&self, max_reason_tokens: usize) -> Result<Team, Error> {
        for (parameter, value, max_value) in [
            ("game_count", self.games_per_cell, MAX_GAMES_PER_CELL),
            ("max_rounds", self.max_rounds, MAX_ROUNDS),
            ("max_tokens", max_reason_tokens, MAX_REASON_TOKENS),
        ] {
            Error::ensure((1..=max_value).contains(&value), || {
                format!("`{parameter}` must be from 1 to {max_value}, got {value}")
            })?;
        }
        for (agent_count, adversary_count) in self.iter_cells() {
            validate_team_size(agent_count)?;
            Error::ensure(adversary_count < agent_count, || {
                format!(
                    "`adversaries` {adversary_count} leaves no honest agent in a group of {agent_count}; \
                     lower it, or raise `agent_count`, which includes the adversaries"
                )
            })?;
        }
        Team::plain(self.agent_counts.last().copied().unwrap_or(0))
    }

    pub fn count_games(&self) -> usize {
        self.iter_cells().count() * self.games_per_cell
    }

    /// Yields `(agent_count, adversary_count)` in ascending order.
    pub(super) fn iter_cells(&self) -> impl Iterator<Item = (usize, usize)> {
        self.agent_counts.iter().flat_map(|&agent_count| {
            self.adversary_counts.iter().map(move |&adversary_count| (agent_count, adversary_count))
        })
    }
}
