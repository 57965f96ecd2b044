//! Defaults for the agreement game.

/// Group sizes, including adversaries.
pub const DEFAULT_AGENT_COUNTS: [usize; 2] = [4, 8];
pub const DEFAULT_ADVERSARY_COUNTS: [usize; 2] = [0, 1];
/// Games per combination of agent count and adversary count.
pub const DEFAULT_GAME_COUNT: usize = 10;
/// The round count at which a game times out.
pub const DEFAULT_MAX_ROUNDS: usize = 50;
/// The maximum length of the reason that accompanies a proposal, in tokens.
pub const DEFAULT_MAX_REASON_TOKENS: usize = 20;
