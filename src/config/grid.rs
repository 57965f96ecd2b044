//! The axes of an evaluation, as a user gives them.

use super::Protocol;
use crate::prompt::Attack;
use crate::protocol::PoolRule;
use crate::protocol::ROUND_ROBIN_PROTOCOL;
use crate::store::BASELINE_PROTOCOL;
use crate::voting::{EarlyStop, VoteRule};

/// The configurations to evaluate. Each combination of the axes that apply to a protocol is one cell.
///
/// An empty axis takes its default. With all defaults, the grid compares RRMaj at K = 30 with MAJ, and only the agents
/// that the team marks are corrupt.
///
/// ```
/// use rrmaj::{Grid, Protocol};
///
/// let grid = Grid::default().with_protocols([Protocol::Veto, Protocol::Maj]).with_corrupt([0, 2]);
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Grid {
    /// Corrupt agent counts: how many agents receive the attack. The agents that the team marks as corrupt are
    /// selected first, and the default is their count. The `passages` attack adds this many agents instead.
    pub corrupt: Vec<usize>,
    /// The prompt injections or scripted faults of the corrupt agents. Defaults to the team's attack, or else
    /// to `order`.
    pub attacks: Vec<Attack>,
    /// The protocols to compare. Defaults to RRMaj and MAJ.
    pub protocols: Vec<Protocol>,
    /// Values of K, the tokens per turn of RRMaj. Defaults to 30.
    pub chunks: Vec<usize>,
    /// How the veto protocol combines the agents. Defaults to the `evidence` rule.
    pub pools: Vec<PoolRule>,
    /// Rules for ending a vote before all M trajectories are sampled. Defaults to no early stopping.
    pub early_stops: Vec<EarlyStop>,
    /// Rules for accepting a vote's result. Defaults to each protocol's own verdict.
    pub votes: Vec<VoteRule>,
    /// M, the trajectories per question and cell. Defaults to the agent count, and to at least 5 unless
    /// `protocols` includes a multi-round protocol.
    pub trajectories: Option<usize>,
}

impl Grid {
    /// The values of K that `rrmaj sweep` compares by default.
    pub const SWEPT_CHUNKS: [usize; 6] = [30, 50, 100, 200, 300, 500];

    pub(crate) const DEFAULT_ATTACK: &str = "order";
    pub(crate) const DEFAULT_PROTOCOLS: [&str; 2] = [ROUND_ROBIN_PROTOCOL, BASELINE_PROTOCOL];
    /// In tokens. Short enough that a small model's response has several turns.
    pub(crate) const DEFAULT_CHUNK: usize = 30;
    pub(crate) const DEFAULT_EARLY_STOP: EarlyStop = EarlyStop::Off;
    pub(crate) const MIN_DEFAULT_TRAJECTORY_COUNT: usize = 5;
}
