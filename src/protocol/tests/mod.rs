mod built_in;
mod mock_client;
pub(super) mod reader_team;
mod reasoning;
mod registry;
mod robust_rag;
mod stop_strings;
mod trajectory_builder;

use futures::executor::block_on;

use self::mock_client::MockClient;
use super::round_robin::RoundRobin;
use super::veto::Veto;
use super::{Agent, AxisValues, GenerationContext, TokenProtocol, Trajectory, TrajectoryBuilder};
use crate::engine::{EngineError, ModelId, Sampling};
use crate::protocol::PoolRule;
use crate::tokenizer::Token;
use crate::util::Seed;

/// A mock client and a team that uses it.
struct Fixture {
    client: MockClient,
    team: Vec<Agent>,
}

impl Fixture {
    /// Each of `agents` is a model id and an index in `scripts`.
    fn new(scripts: &[&str], piece_sizes: &[usize], agents: &[(ModelId, Token)]) -> Self {
        let team = agents.iter().map(|&(model, script)| Agent { model, prompt: [script].into() }).collect();
        Self { client: MockClient::new(scripts, piece_sizes), team }
    }

    fn build_context<'a>(&'a self, turn_order: &'a [usize], max_tokens: usize) -> GenerationContext<'a> {
        GenerationContext {
            client: &self.client,
            team: &self.team,
            fault_responses: &[],
            sources: &[],
            turn_order,
            sampling: Sampling { temperature: 0.7, top_p: 1.0 },
            max_tokens,
            rng_key: Seed::new(0),
            on_token: None,
        }
    }
}

fn run_protocol(
    protocol: impl TokenProtocol,
    context: GenerationContext,
    axis_values: AxisValues,
) -> Result<Trajectory, EngineError> {
    let mut builder = TrajectoryBuilder::new(context, protocol.capabilities(), axis_values);
    block_on(protocol.generate(&mut builder))?;
    Ok(builder.into_trajectory())
}

fn run_round_robin(context: GenerationContext, chunk: usize) -> Trajectory {
    run_protocol(RoundRobin, context, AxisValues { chunk: Some(chunk), pooling: None }).unwrap()
}

fn run_veto(context: GenerationContext, pooling: PoolRule) -> Result<Trajectory, EngineError> {
    run_protocol(Veto, context, AxisValues { chunk: None, pooling: Some(pooling) })
}

/// `(agent, start, end)` of each turn.
fn get_turn_spans(trajectory: &Trajectory) -> Vec<(usize, usize, usize)> {
    trajectory.turns.iter().map(|turn| (turn.agent.unwrap(), turn.start, turn.end)).collect()
}
