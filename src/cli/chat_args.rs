//! The flags that `serve` and `chat` share.

use clap::Args;

use super::eval_args::TeamArgs;
use super::generation_args::SamplingArgs;
use super::help::append_default;
use super::machine_args::MachineArgs;
use super::progress::TransferProgress;
use crate::api::Lab;
use crate::config::{ChatRequest, Grid, Settings};
use crate::error::Error;
use crate::protocol::PoolRule;
use crate::voting::VoteRule;

#[derive(Args)]
pub struct ChatArgs {
    #[arg(short = 'k', long, value_name = "K")]
    #[arg(help = append_default("K, the tokens per turn of rrmaj", Grid::DEFAULT_CHUNK))]
    chunk: Option<usize>,
    #[arg(long, value_name = "RULE")]
    #[arg(help = append_default("How veto combines the agents", ChatRequest::DEFAULT_POOL))]
    pool: Option<PoolRule>,
    /// The rule that accepts a vote: plurality, quorum or confidence; without an accepted vote, the team abstains
    #[arg(long, value_name = "RULE")]
    vote: Option<VoteRule>,
    #[command(flatten, next_help_heading = "Team")]
    team: TeamArgs,
    #[command(flatten, next_help_heading = "Generation")]
    sampling: SamplingArgs,
    #[command(flatten)]
    machine: MachineArgs,
}

impl ChatArgs {
    pub fn build_grid(&self) -> Grid {
        Grid::default().with_chunks(self.chunk).with_pools(self.pool).with_votes(self.vote)
    }

    /// Prints the warnings about the settings, and downloads the models.
    pub fn create_lab(&self, seed: Option<u64>) -> Result<Lab, Error> {
        let machine = self.machine.build_machine()?;
        let seed = seed.unwrap_or(Settings::DEFAULT_SEED);
        let settings =
            self.team.build_settings(|team| Ok(self.sampling.build_settings(team).with_seed(seed)))?;
        Lab::new_with_progress(settings, machine, TransferProgress::new())
    }
}
