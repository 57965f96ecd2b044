//! The flags for prompting and sampling.

use std::path::PathBuf;

use clap::Args;

use crate::backend::Sampling;
use crate::config::{Settings, Team};
use crate::error::Error;
use crate::prompt::PromptStyle;

#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationArgs {
    /// `brief`, `long` (more reasoning), or a minijinja template of the user message that contains
    /// {{ question }} [default: brief]
    #[arg(long, value_name = "FILE")]
    prompt: Option<PathBuf>,
    /// The number of few-shot examples [default: 3 with brief, 2 with long, 0 with a template]
    #[arg(long, value_name = "N")]
    shots: Option<usize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// The seed of every random choice
    #[arg(long, value_name = "N", default_value_t = Settings::DEFAULT_SEED)]
    seed: u64,
}

#[derive(Args)]
pub struct SamplingArgs {
    /// Enable thinking mode in the models that have one
    #[arg(long)]
    thinking: bool,
    /// The sampling temperature; 0 is greedy decoding
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    #[arg(default_value_t = Sampling::default().temperature)]
    temperature: f32,
    /// Nucleus sampling: sample from the most probable tokens whose probabilities sum to P
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// The maximum length of a trajectory, in tokens
    #[arg(long, value_name = "N", default_value_t = Settings::DEFAULT_MAX_TOKENS)]
    max_tokens: usize,
}

impl GenerationArgs {
    pub fn build_settings(&self, team: Team) -> Result<Settings, Error> {
        let defaults = self.sampling.build_settings(team);
        Ok(Settings {
            prompt: self.prompt.as_deref().map_or(Ok(defaults.prompt), PromptStyle::read)?,
            shots: self.shots,
            seed: self.seed,
            ..defaults
        })
    }
}

impl SamplingArgs {
    pub fn build_settings(&self, team: Team) -> Settings {
        Settings {
            thinking: self.thinking,
            sampling: Sampling { temperature: self.temperature, top_p: self.top_p },
            max_tokens: self.max_tokens,
            ..Settings::new(team)
        }
    }
}
