//! RobustRAG's secure decoding (arXiv 2405.15556): greedy decoding on the sum of the agents' probabilities.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::{LocalBoxFuture, try_join_all};

use super::definition::{DynProtocol, ProtocolArguments};
use super::option_probabilities::compute_response_logprob;
use super::{
    Agent, AxisValues, Capabilities, GenerationContext, Panel, PromptLayout, ProtocolDefinition,
    ProtocolOutput, TrajectoryBuilder, deduplicate_agents,
};
use crate::engine::{EngineError, GenerateOutput, GenerateRequest, ModelClient, Pooling, Sampling};
use crate::tokenizer::Token;
use crate::util::{Seed, Spec};

const NAME: &str = "robustrag";
const INSTRUCTION: &str = "If the text above has no relevant information, reply \"I don't know\".";
const REFUSAL: &str = "I don't know";
const CAPABILITIES: Capabilities = Capabilities {
    pools_logits: true,
    prompt_layout: PromptLayout::Instructed(INSTRUCTION),
    ..Capabilities::SINGLE_AGENT
};

/// A text token, or `None` for any stop token.
type NextToken = Option<Token>;

pub struct RobustRag {
    /// An agent is dropped if it starts its response with [`REFUSAL`] with at least this probability.
    refusal_threshold: f32,
    /// The lead in mean probability that the top token must exceed.
    margin: f32,
}

impl RobustRag {
    pub fn create_definition() -> ProtocolDefinition {
        let constructor = |ProtocolArguments { settings, .. }| {
            let (protocol, settings) = Spec { name: NAME.into(), settings }.read_settings(|reader| {
                Ok(Self {
                    refusal_threshold: reader.within("refusal", 0.99_f32, 0.0..=1.0)?,
                    margin: reader.within("margin", 0.0_f32, 0.0..=1.0)?,
                })
            })?;
            Ok((Arc::new(protocol) as Arc<dyn DynProtocol>, settings))
        };
        ProtocolDefinition {
            name: NAME.into(),
            capabilities: CAPABILITIES,
            prompt_texts: &[INSTRUCTION, REFUSAL],
            built_in_label: None,
            constructor: Arc::new(constructor),
        }
    }

    /// The token with the highest mean probability under `voters`, if its lead exceeds the margin, and otherwise the
    /// greedy token of `closed_book`. Only the greedy tokens of these agents are candidates.
    async fn select_token(
        &self,
        client: &dyn ModelClient,
        voters: &[&Agent],
        closed_book: &Agent,
        completion: &[Token],
    ) -> Result<NextToken, EngineError> {
        let agents = std::iter::once(closed_book).chain(voters.iter().copied());
        let greedy_tokens =
            try_join_all(agents.map(|agent| find_greedy_token(client, agent, completion))).await?;
        let fallback = greedy_tokens[0];
        let candidates = BTreeSet::from_iter(greedy_tokens);
        if candidates.len() == 1 {
            return Ok(fallback);
        }
        let compute_mean_probability = async |candidate: NextToken| {
            let requests = voters.iter().map(|agent| {
                client.compute_logprobs(
                    agent.to_sequence(completion),
                    candidate.as_slice(),
                    candidate.is_none(),
                )
            });
            let sum: f32 = try_join_all(requests).await?.iter().map(|logprobs| libm::expf(logprobs[0])).sum();
            Ok::<_, EngineError>((sum / voters.len() as f32, candidate))
        };
        let mut ranked = try_join_all(candidates.into_iter().map(compute_mean_probability)).await?;
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(if ranked[0].0 - ranked[1].0 > self.margin { ranked[0].1 } else { fallback })
    }
}

async fn find_greedy_token(
    client: &dyn ModelClient,
    agent: &Agent,
    completion: &[Token],
) -> Result<NextToken, EngineError> {
    let request = GenerateRequest {
        sequences: &[agent.to_sequence(completion)],
        pooling: Pooling::default(),
        sampling: Sampling { temperature: 0.0, top_p: 1.0 },
        max_tokens: 1,
        rng_key: Seed::new(0),
        rng_offset: 0,
    };
    Ok(client.generate(request).await?.tokens.first().copied())
}

impl DynProtocol for RobustRag {
    fn run_protocol<'a>(
        &'a self,
        context: GenerationContext<'a>,
        _: &'a Panel,
    ) -> LocalBoxFuture<'a, Result<ProtocolOutput, EngineError>> {
        Box::pin(async move {
            let client = context.client;
            let requests = context.team.iter().map(|agent| compute_response_logprob(client, agent, REFUSAL));
            let agents = context.team.iter().zip(try_join_all(requests).await?);
            let is_informed = |&(_, logprob): &(&Agent, f32)| libm::expf(logprob) < self.refusal_threshold;
            let mut voters = Vec::from_iter(agents.filter(is_informed).map(|(agent, _)| agent));
            // The order of a floating-point sum must not depend on the agent indices.
            voters.sort_unstable();
            let closed_book = &context.sources[context.turn_order[0]].closed_book;

            let mut builder = TrajectoryBuilder::new(context, CAPABILITIES, AxisValues::default());
            let select_token = async |completion: &[Token]| {
                let token = self.select_token(client, &voters, closed_book, completion).await?;
                Ok(GenerateOutput {
                    tokens: Vec::from_iter(token),
                    is_stopped: token.is_none(),
                    dissent: Vec::new(),
                })
            };
            builder.generate_with_selector(select_token).await?;
            let mut trajectory = builder.into_trajectory();
            let sequences = Vec::from_iter(voters.into_iter().chain([closed_book]).cloned());
            trajectory.computed_token_count = trajectory.tokens * deduplicate_agents(&sequences).len();
            Ok(ProtocolOutput::Trajectory(trajectory))
        })
    }
}
