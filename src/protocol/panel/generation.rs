//! Generates the agents' initial and revised responses.

use std::cell::OnceCell;
use std::rc::Rc;

use futures::future::try_join_all;

use super::claim::ClaimData;
use super::{Claim, FollowUp, Panel, PanelConfig};
use crate::engine::{EngineError, ModelClient, Sampling};
use crate::protocol::{Agent, Completion, Finish, generate_completion};
use crate::util::{Seed, derive_trajectory_rng_key};

const REVISION_RNG_LABEL: &str = "revision";

impl Panel<'_> {
    /// Runs round 0 and returns one claim per agent. The responses equal MAJ's trajectories, so
    /// comparisons with MAJ are paired.
    pub async fn answer_alone(&self) -> Result<Vec<Claim>, EngineError> {
        let (PanelConfig { seed, attempt, .. }, context) = (self.config, self.context);
        let generate = async |(position, author): (usize, usize)| {
            if let Some(response) = context.get_fault_response(author) {
                let completion =
                    Completion { text: response.text.clone(), tokens: Vec::new(), finish: Finish::Stop };
                return Ok(self.create_claim(author, None, completion));
            }
            let rng_key = derive_trajectory_rng_key(seed, attempt * self.size() + position);
            let prompt = context.team[author].clone();
            self.generate_claim(context.client, author, prompt, context.sampling, rng_key).await
        };
        let authors = self.shuffle_agents();
        let mut claims = try_join_all(authors.into_iter().enumerate().map(generate)).await?;
        claims.sort_by_key(|claim| claim.0.author);
        self.record_round(&claims, Vec::new(), "Each agent answers alone.".into());
        Ok(claims)
    }

    /// Generates a revised response with `note` inserted after the question. `temperature` defaults to
    /// the run's. Returns `previous` if the revision has no answer.
    pub async fn answer_again(
        &self,
        agent_index: usize,
        previous: &Claim,
        note: &str,
        temperature: Option<f32>,
    ) -> Result<Claim, EngineError> {
        if !self.uses_model(agent_index) {
            return Ok(previous.clone());
        }
        let PanelConfig { seed, attempt, .. } = self.config;
        let round = self.rounds.borrow().len();
        let rng_key = seed.with(REVISION_RNG_LABEL).at(attempt).at(round).at(agent_index);
        let temperature = temperature.unwrap_or(self.context.sampling.temperature);
        let sampling = Sampling { temperature, ..self.context.sampling };
        let prompt = self.build_prompt(agent_index, FollowUp::Note(note))?;
        let claim =
            self.generate_claim(self.follow_up_client, agent_index, prompt, sampling, rng_key).await?;
        if claim.answer().is_some() {
            return Ok(claim);
        }
        self.discarded_revisions.borrow_mut().insert((round, agent_index), claim);
        Ok(previous.clone())
    }

    async fn generate_claim(
        &self,
        client: &dyn ModelClient,
        author: usize,
        prompt: Agent,
        sampling: Sampling,
        rng_key: Seed,
    ) -> Result<Claim, EngineError> {
        let mut completion =
            generate_completion(client, &prompt, sampling, self.context.max_tokens, rng_key).await?;
        if let Some(offset) = self.config.prompt_provider.find_stop_offset(&completion.text) {
            completion.text.truncate(offset);
            completion.finish = Finish::Stop;
        }
        let all_tokens = [&prompt.prompt, &completion.tokens[..]].concat();
        let usage = &mut *self.usage.borrow_mut();
        usage.prompts.push(prompt.clone());
        usage.completed_sequences.push(Agent { model: prompt.model, prompt: all_tokens.into() });
        usage.sampled_token_count += completion.tokens.len();
        Ok(self.create_claim(author, Some(prompt), completion))
    }

    fn create_claim(&self, author: usize, prompt: Option<Agent>, completion: Completion) -> Claim {
        let answer = self.config.prompt_provider.extract_answer(&completion.text, completion.finish);
        Claim(Rc::new(ClaimData { author, prompt, completion, answer, confidence: OnceCell::new() }))
    }
}
