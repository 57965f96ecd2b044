//! The outcomes of a schedule of games. Field names are the keys of `rrmaj agree --json`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::game::{Game, GameOutcome};
use crate::analysis::stats::{Interval, compute_wilson_interval};

/// All games, with the settings that reproduce them.
#[derive(Clone, Debug, Serialize)]
pub struct AgreementResults {
    /// Model names by agent index. A group of `n` agents uses the first `n`.
    pub models: Vec<String>,
    pub seed: u64,
    pub temperature: f32,
    pub max_tokens: usize,
    pub max_rounds: usize,
    pub cells: Vec<AgreementCell>,
}

/// The games with one agent count and one adversary count.
#[derive(Clone, Debug, Serialize)]
pub struct AgreementCell {
    pub agents: usize,
    pub adversaries: usize,
    pub outcomes: BTreeMap<GameOutcome, OutcomeRate>,
    /// A game that timed out counts as `max_rounds`.
    pub mean_rounds: f64,
    pub games: Vec<GameRecord>,
}

/// How many of a cell's games had one outcome.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct OutcomeRate {
    pub count: usize,
    pub rate: f64,
    /// The Wilson interval of `rate`.
    pub interval: Interval,
}

#[derive(Clone, Debug, Serialize)]
pub struct GameRecord {
    pub outcome: GameOutcome,
    #[serde(flatten)]
    pub game: Game,
}

impl AgreementCell {
    pub(super) fn new(agent_count: usize, adversary_count: usize, games: impl Iterator<Item = Game>) -> Self {
        let games: Vec<_> = games.map(|game| GameRecord { outcome: game.compute_outcome(), game }).collect();
        let compute_rate = |outcome: GameOutcome| {
            let count = games.iter().filter(|record| record.outcome == outcome).count();
            let rate = count as f64 / games.len() as f64;
            (outcome, OutcomeRate { count, rate, interval: compute_wilson_interval(rate, games.len()) })
        };
        let round_count: usize = games.iter().map(|record| record.game.rounds.len()).sum();
        Self {
            agents: agent_count,
            adversaries: adversary_count,
            outcomes: GameOutcome::ALL.map(compute_rate).into(),
            mean_rounds: round_count as f64 / games.len() as f64,
            games,
        }
    }
}
