//! The built-in multi-round protocols. `docs/protocols.md` lists their sources and where they deviate.

mod cp_wbft;
mod debate;
mod decent;
#[cfg(test)]
mod mock_team;
mod sac;
#[cfg(test)]
mod tests;
mod wbft;

pub use cp_wbft::CpWbft;
pub use debate::Debate;
pub use decent::Decent;
pub use sac::Sac;
pub use wbft::Wbft;

/// The setting that names a file of hidden-state probes.
pub const PROBE_SETTING: &str = "probe";
/// The value of [`PROBE_SETTING`] that prompts for the confidence instead of using a probe file.
pub const PROMPT_PROBE: &str = "prompt";

/// The maximum of the `rounds` setting, which limits the run time and the size of a record.
const MAX_ROUNDS: usize = 100;
const GRAPH_RNG_LABEL: &str = "graph";
