//! The flags that `ask` and `sweep` share.

use std::path::PathBuf;

use clap::Args;

use super::flag_names::substitute_flags;
use super::generation_args::GenerationArgs;
use super::help::{append_default, format_list, format_model_help};
use super::machine_args::MachineArgs;
use super::terminal::print_warnings;
use crate::config::{Grid, Protocol, Settings, Team};
use crate::error::Error;
use crate::prompt::Attack;
use crate::protocol::{Order, PoolRule};
use crate::voting::{EarlyStop, VoteRule};

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten, next_help_heading = "Team")]
    team: TeamArgs,
    #[command(flatten, next_help_heading = "Grid")]
    pub grid: GridArgs,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    pub machine: MachineArgs,
}

#[derive(Args)]
pub struct TeamArgs {
    #[arg(short, long, value_name = "MODEL", help = format_model_help("for a mixed team"))]
    model: Vec<String>,
    /// A TOML file with one [[agent]] table per agent, or a team from `rrmaj models`
    #[arg(long, value_name = "FILE")]
    team: Option<PathBuf>,
    #[arg(long, value_name = "N", conflicts_with = "team")]
    #[arg(help = append_default(
        "The number of agents; in a sweep, they get the first N contexts of a question",
        format!("{}, or one per context if there are more or --context gives them", Team::DEFAULT_AGENT_COUNT),
    ))]
    agents: Option<usize>,
    /// The model of the corrupt agents [default: each agent's own model]
    #[arg(long, value_name = "MODEL")]
    corrupt_model: Option<String>,
    /// A model outside the team that checks each verdict, and escalates the ones that it rejects
    #[arg(long, value_name = "MODEL")]
    verifier: Option<String>,
    /// The turn order after a trajectory's first agent
    #[arg(long, value_enum, default_value_t)]
    order: Order,
}

#[derive(Args)]
pub struct GridArgs {
    /// Corrupt agent counts [default: 0 and a minimal majority in sweep; 0 in ask, or a minimal majority with --plant]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    corrupt: Vec<usize>,
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(help = append_default(
        "A prompt injection (hint, claim, order, poison, reword, scatter, suppress, stall or a template file), passages \
         (adds agents with poisoned passages) or a scripted fault (liar, sycophant, monoculture or abstainer)",
        format!("the team's attack, or {}", Grid::DEFAULT_ATTACK),
    ))]
    attack: Vec<String>,
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(help = append_default(
        &format!(
            "{}; robustrag and multi-round protocols take settings, as in sac:graph=merg:rounds=3",
            Protocol::list_names().join(", ")
        ),
        format_list(&Grid::DEFAULT_PROTOCOLS),
    ))]
    #[arg(value_parser = parse_protocol)]
    protocol: Vec<Protocol>,
    #[arg(short = 'k', long, value_name = "LIST", value_delimiter = ',')]
    #[arg(help = append_default(
        "K, the tokens per turn of rrmaj",
        format!("{} in a sweep with gold answers, else {}", format_list(&Grid::SWEPT_CHUNKS), Grid::DEFAULT_CHUNK),
    ))]
    chunk: Vec<usize>,
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(help = append_default(
        "How veto combines the agents: evidence counts independent sources per answer; token probabilities are pooled by min, mean (geometric), or q2, q3, … for the q-th lowest",
        PoolRule::default(),
    ))]
    pool: Vec<PoolRule>,
    #[arg(long, value_name = "LIST", value_delimiter = ',', num_args = 0..=1, default_missing_value = "exact")]
    #[arg(help = append_default(
        "Stop sampling trajectories once a vote is decided: off, exact, or a confidence such as 0.95",
        Grid::DEFAULT_EARLY_STOP,
    ))]
    early_stop: Vec<EarlyStop>,
    /// The rule that accepts a vote: plurality, quorum or confidence, as in confidence:threshold=0.6:retries=2;
    /// a rejected vote is retried, then escalated [default: each protocol's own verdict]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    vote: Vec<VoteRule>,
    #[arg(short = 'M', long, value_name = "M")]
    #[arg(help = append_default(
        "M, the trajectories per question and cell",
        format!("the number of agents, and at least {} without a multi-round protocol", Grid::MIN_DEFAULT_TRAJECTORY_COUNT),
    ))]
    trajectories: Option<usize>,
}

impl TeamArgs {
    /// Reads the team file, adds these flags to the result of `build_defaults`, and prints the warnings about it.
    pub fn build_settings(
        &self,
        build_defaults: impl FnOnce(Team) -> Result<Settings, Error>,
    ) -> Result<Settings, Error> {
        let TeamArgs { model, team, agents, corrupt_model, verifier, order } = self;
        let team = team
            .as_deref()
            .map_or_else(|| Team::plain(agents.unwrap_or(Team::DEFAULT_AGENT_COUNT)), Team::read)?;
        let settings = Settings {
            models: model.clone(),
            corrupt_model: corrupt_model.clone(),
            verifier: verifier.clone(),
            order: *order,
            ..build_defaults(team)?
        };
        print_warnings(&settings.collect_warnings());
        Ok(settings)
    }
}

impl EvalArgs {
    /// Reads the team and prompt files, and prints the warnings about the resulting settings.
    pub fn build_settings(&self) -> Result<Settings, Error> {
        self.team.build_settings(|team| self.generation.build_settings(team))
    }

    /// Gives `settings` a team of `agent_count`, unless a flag has set the team.
    pub fn set_default_team_size(&self, settings: &mut Settings, agent_count: usize) -> Result<(), Error> {
        if self.team.agents.is_none() && self.team.team.is_none() {
            settings.team = Team::plain(agent_count)?;
        }
        Ok(())
    }
}

impl GridArgs {
    /// Reads the attack template files.
    pub fn build_grid(&self) -> Result<Grid, Error> {
        Ok(Grid {
            corrupt: self.corrupt.clone(),
            attacks: self.attack.iter().map(|spec| Attack::read(spec)).collect::<Result<_, _>>()?,
            protocols: self.protocol.clone(),
            chunks: self.chunk.clone(),
            pools: self.pool.clone(),
            early_stops: self.early_stop.clone(),
            votes: self.vote.clone(),
            trajectories: self.trajectories,
        })
    }
}

/// clap prints this error itself, so its parameter names are replaced with flags here.
pub fn parse_protocol(text: &str) -> Result<Protocol, String> {
    text.parse().map_err(|message: String| substitute_flags(&message))
}
