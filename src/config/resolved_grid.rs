//! A grid with its defaults filled in, and its range checks and warnings.

use super::{Grid, Protocol};
use crate::error::Error;
use crate::prompt::Attack;
use crate::protocol::{Capabilities, MAX_AGENT_COUNT, PoolRule};
use crate::voting::{EarlyStop, VoteRule};

const MAX_TRAJECTORY_COUNT: usize = 10_000;

/// The axes of a [`Grid`] for one team and its questions. Only `votes` and `warnings` may be empty.
#[derive(Clone, Debug)]
pub struct ResolvedGrid {
    pub(super) corrupt: Vec<usize>,
    pub(super) attacks: Vec<Attack>,
    pub(super) protocols: Vec<Protocol>,
    pub(super) chunks: Vec<usize>,
    pub(super) pools: Vec<PoolRule>,
    pub(super) early_stops: Vec<EarlyStop>,
    pub(super) votes: Vec<VoteRule>,
    pub trajectories: usize,
    /// Axes that have no effect, omitted cells, and defaults that could not be applied.
    pub warnings: Vec<String>,
}

impl ResolvedGrid {
    /// Warnings about the axes of `requested` that affect no cell, and about omitted cells.
    pub(super) fn collect_warnings(&self, requested: &Grid) -> Vec<String> {
        let has_pooling = self.iter_capabilities().any(|capabilities| capabilities.pools_logits);
        let uses_chunk = self.iter_capabilities().any(|capabilities| capabilities.uses_chunk);
        let conditions = [
            (
                !requested.chunks.is_empty() && !uses_chunk,
                "`chunks` has no effect unless `protocols` includes rrmaj",
            ),
            (
                !requested.pools.is_empty()
                    && !self.iter_capabilities().any(|capabilities| capabilities.uses_pool),
                "`pools` has no effect unless `protocols` includes veto",
            ),
            (
                self.has_early_stopping() && self.has_multi_round_protocol(),
                "`early_stops` has no effect on a multi-round protocol",
            ),
            (
                !requested.attacks.is_empty() && !self.has_corrupt_agents(),
                "`attacks` has no effect unless `corrupt` is above 0",
            ),
            (
                has_pooling && self.attacks.iter().any(|attack| attack.fault().is_some()),
                "veto and robustrag have no cell under a scripted fault, whose agents have no probabilities to pool",
            ),
        ];
        conditions.into_iter().filter(|&(applies, _)| applies).map(|(_, warning)| warning.into()).collect()
    }

    /// The checks that need no expansion into cells.
    pub(super) fn validate_axes(&self, agent_count: usize) -> Result<(), Error> {
        Error::ensure(!self.chunks.contains(&0), || "`chunks` must be at least 1, got K = 0".into())?;
        Error::ensure((1..=MAX_TRAJECTORY_COUNT).contains(&self.trajectories), || {
            format!("`trajectories` must be from 1 to {MAX_TRAJECTORY_COUNT}, got {}", self.trajectories)
        })?;
        let corrupt_count = self.corrupt.iter().copied().max().unwrap_or(0);
        Error::ensure(corrupt_count <= agent_count || self.attacks.iter().all(Attack::adds_agents), || {
            format!(
                "{corrupt_count} corrupt agents exceed the team's {agent_count}; lower `corrupt` or raise \
                 `agent_count`"
            )
        })?;
        Error::ensure(self.count_max_agents(agent_count) <= MAX_AGENT_COUNT, || {
            format!(
                "{agent_count} agents and {corrupt_count} poisoned passages exceed the maximum of {MAX_AGENT_COUNT} \
                 agents; lower `corrupt` or `agent_count`"
            )
        })?;
        for pool in &self.pools {
            Error::ensure(!matches!(*pool, PoolRule::Lowest(rank) if rank > agent_count), || {
                format!("{pool} needs more agents than the team's {agent_count}; lower the rank in `pools`")
            })?;
        }
        Error::ensure(self.votes.is_empty() || !self.has_early_stopping(), || {
            "a vote rule needs all M ballots; drop `early_stops` or `votes`".into()
        })
    }

    /// The size of the largest team in any cell, for a team of `member_count`.
    pub(super) fn count_max_agents(&self, member_count: usize) -> usize {
        let corrupt_count = self.corrupt.iter().copied().max().unwrap_or(0);
        self.attacks
            .iter()
            .map(|attack| attack.count_agents(member_count, corrupt_count))
            .fold(member_count, usize::max)
    }

    pub(super) fn has_corrupt_agents(&self) -> bool {
        self.corrupt.iter().any(|&count| count > 0)
    }

    pub(super) fn has_multi_round_protocol(&self) -> bool {
        self.iter_capabilities().any(|capabilities| capabilities.has_rounds)
    }

    fn iter_capabilities(&self) -> impl Iterator<Item = Capabilities> {
        self.protocols.iter().map(|protocol| protocol.get_definition().capabilities)
    }

    fn has_early_stopping(&self) -> bool {
        self.early_stops.iter().any(|&rule| rule != EarlyStop::Off)
    }
}
