//! Majority voting (MAJ), the baseline: the first speaker generates the whole trajectory. The retrieval baselines
//! `closed-book` and `concat` differ from it only in their prompts.

use super::{Capabilities, PromptLayout, TokenProtocol, TrajectoryBuilder};
use crate::engine::EngineError;

pub const MAJORITY_PROTOCOL: &str = "maj";

pub struct Majority {
    name: &'static str,
    prompt_layout: PromptLayout,
}

impl Majority {
    pub const PRIVATE: Self = Self { name: MAJORITY_PROTOCOL, prompt_layout: PromptLayout::Private };
    pub const CLOSED_BOOK: Self = Self { name: "closed-book", prompt_layout: PromptLayout::ClosedBook };
    pub const CONCATENATED: Self = Self { name: "concat", prompt_layout: PromptLayout::Concatenated };
}

impl TokenProtocol for Majority {
    fn name(&self) -> &str {
        self.name
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { prompt_layout: self.prompt_layout, ..Capabilities::SINGLE_AGENT }
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        trajectory.generate_turn(trajectory.turn_order()[0], trajectory.count_remaining_tokens()).await
    }
}
