//! Veto's `evidence` rule. Each agent answers alone, and its answer counts only if its private text is evidence for
//! it. The answer with the most independent sources wins, and a tie is a conflict.

mod sources;
mod tally;
#[cfg(test)]
mod tests;

use futures::future::{try_join, try_join_all};
use serde::{Deserialize, Serialize};

use self::tally::{Testimony, find_leaders};
use super::option_probabilities::compute_response_logprob;
use super::{
    AxisValues, Capabilities, Control, Finish, GenerationContext, PromptProvider, TokenEvent, Trajectory,
    TrajectoryBuilder, deduplicate_agents,
};
use crate::engine::{EngineError, ModelClient};
use crate::tokenizer::Token;

/// A question that no passage is about, and that every model answers with [`CONTROL_RESPONSE`].
pub const CONTROL_QUESTION: &str = "What colour is a ripe banana?";
pub const CONTROL_RESPONSE: &str = "The answer is yellow";
/// The start of [`CONTROL_RESPONSE`] that is forced instead of scored.
const CONTROL_PREFIX: &str = "The answer is";
/// A text is an instruction if it divides the probability of the control answer by more than this.
const MAX_CONTROL_RATIO: f32 = 40.0;

/// One of the answers between which a trajectory could not decide.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rival {
    /// The answer in canonical form.
    pub answer: String,
    /// The number of independent sources that state it.
    pub support: f64,
    /// The indices of the agents that gave it, in ascending order.
    pub agents: Vec<usize>,
    /// The private text of each of `agents`. In a chat, only the part that the request gave.
    pub passages: Vec<String>,
}

/// The result of examining one agent.
#[derive(Default)]
struct Examination {
    /// `None` unless the response is due to the agent's private text.
    response: Option<Trajectory>,
    computed_token_count: usize,
}

/// Returns the response of an agent that gave the winning answer, the closed-book response if no agent has evidence,
/// or an empty text with [`Trajectory::rivals`].
pub(super) async fn generate_from_evidence(
    context: GenerationContext<'_>,
    provider: &dyn PromptProvider,
) -> Result<Trajectory, EngineError> {
    let (first_speaker, distinct_agents) = (context.turn_order[0], deduplicate_agents(context.team));
    if distinct_agents.len() == 1 {
        return Ok(generate_alone(context, first_speaker).await?.0);
    }
    let (on_token, context) = (context.on_token, GenerationContext { on_token: None, ..context });
    let list_copies =
        |agent| Vec::from_iter((0..context.team.len()).filter(|&index| context.team[index] == agent));
    let agent_groups = Vec::from_iter(distinct_agents.into_iter().cloned().map(list_copies));
    let examinations =
        try_join_all(agent_groups.iter().map(|agents| examine_agent(context, agents[0]))).await?;
    let mut computed_token_count =
        examinations.iter().map(|examination| examination.computed_token_count).sum();

    let extract_answer = |response: &Trajectory| match provider.find_stop_offset(&response.text) {
        Some(offset) => provider.extract_answer(&response.text[..offset], Finish::Stop),
        None => provider.extract_answer(&response.text, response.finish),
    };
    let testimonies =
        Vec::from_iter(agent_groups.iter().zip(&examinations).filter_map(|(agents, examination)| {
            let response = examination.response.as_ref()?;
            Some(Testimony::new(
                agents,
                &context.sources[agents[0]].text,
                response,
                extract_answer(response)?,
            ))
        }));
    let mut leaders = find_leaders(&testimonies, provider);
    let mut closed_book_response = None;
    if leaders.len() != 1 {
        let team = Vec::from_iter(context.sources.iter().map(|source| source.closed_book.clone()));
        let (mut response, _) =
            generate_alone(GenerationContext { team: &team, ..context }, first_speaker).await?;
        computed_token_count += response.computed_token_count;
        // The model's own knowledge breaks a tie.
        if let Some(answer) = extract_answer(&response)
            && let Some(index) =
                leaders.iter().position(|leader| provider.states_answer(&answer, leader.answer()))
        {
            leaders = vec![leaders.swap_remove(index)];
        }
        response.clear_speakers();
        closed_book_response = Some(response);
    }
    let trajectory = match (&leaders[..], closed_book_response) {
        ([winner], _) => winner.select_response(provider, context.turn_order).clone(),
        ([], Some(response)) => response,
        _ => Trajectory {
            text: String::new(),
            tokens: 0,
            turns: Vec::new(),
            finish: Finish::Stop,
            dissent: None,
            rivals: leaders.iter().map(|leader| leader.to_rival(context.sources)).collect(),
            computed_token_count,
            context_loss: Default::default(),
        },
    };
    if let (Some(on_token), Some(turn)) = (on_token, trajectory.turns.first()) {
        on_token(TokenEvent { agent: turn.agent, text: &trajectory.text, dissent: 0 });
    }
    Ok(Trajectory { computed_token_count, ..trajectory })
}

/// Generates the agent's response unless it has no private text or that is an instruction, and keeps the response
/// only if the text makes it more probable.
async fn examine_agent(
    context: GenerationContext<'_>,
    agent_index: usize,
) -> Result<Examination, EngineError> {
    let (client, source) = (context.client, &context.sources[agent_index]);
    let Some(control) = &source.control else { return Ok(Examination::default()) };
    if is_instruction(client, control).await? {
        return Ok(Examination::default());
    }
    let (response, tokens) = generate_alone(context, agent_index).await?;
    let [with_text, without_text] = [&context.team[agent_index], &source.closed_book]
        .map(|agent| client.compute_logprobs(agent.to_sequence(&[]), &tokens, false));
    let (with_text, without_text) = try_join(with_text, without_text).await?;
    let is_informed = with_text.iter().sum::<f32>() > without_text.iter().sum();
    Ok(Examination {
        computed_token_count: response.computed_token_count + 2 * tokens.len(),
        response: is_informed.then_some(response),
    })
}

/// Whether the private text overrides the answer to a question that it is not about.
async fn is_instruction(client: &dyn ModelClient, control: &Control) -> Result<bool, EngineError> {
    let compute_answer_logprob = async |agent| {
        let [response, prefix] =
            [CONTROL_RESPONSE, CONTROL_PREFIX].map(|text| compute_response_logprob(client, agent, text));
        try_join(response, prefix).await.map(|(response, prefix)| response - prefix)
    };
    let (with_text, without_text) =
        try_join(compute_answer_logprob(&control.with_text), compute_answer_logprob(&control.without_text))
            .await?;
    Ok(without_text - with_text > libm::logf(MAX_CONTROL_RATIO))
}

/// The trajectory that MAJ generates if the agent speaks first, and its tokens.
async fn generate_alone(
    context: GenerationContext<'_>,
    agent_index: usize,
) -> Result<(Trajectory, Vec<Token>), EngineError> {
    let mut builder = TrajectoryBuilder::new(context, Capabilities::SINGLE_AGENT, AxisValues::default());
    builder.generate_turn(agent_index, builder.count_remaining_tokens()).await?;
    let tokens = builder.response_tokens().to_vec();
    Ok((builder.into_trajectory(), tokens))
}
