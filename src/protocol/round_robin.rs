//! Round-robin majority voting (RRMaj): the agents continue one text in turns of K tokens.

use super::{TokenProtocol, TrajectoryBuilder};
use crate::engine::EngineError;

pub const ROUND_ROBIN_PROTOCOL: &str = "rrmaj";

pub struct RoundRobin;

impl TokenProtocol for RoundRobin {
    fn name(&self) -> &str {
        ROUND_ROBIN_PROTOCOL
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        let chunk = trajectory.chunk()?;
        while let Some(speaker) = trajectory.next_speaker() {
            trajectory.generate_turn(speaker, chunk).await?;
        }
        Ok(())
    }
}
