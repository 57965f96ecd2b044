//! Veto: every token is sampled from the pooled distributions of the whole team, unless the cell's rule is
//! [`evidence`](super::evidence).

use super::{Capabilities, TokenProtocol, TrajectoryBuilder};
use crate::engine::EngineError;

pub const VETO_PROTOCOL: &str = "veto";

pub struct Veto;

impl TokenProtocol for Veto {
    fn name(&self) -> &str {
        VETO_PROTOCOL
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { accepts_evidence: true, ..Capabilities::SINGLE_AGENT.with_pooling() }
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        trajectory.generate_pooled(trajectory.count_remaining_tokens()).await
    }
}
