//! Builds a record from a protocol's output: extracts the answer, adds its signals and counts its rows.

use super::question_runner::QuestionRunner;
use crate::engine::ModelClient;
use crate::error::Error;
use crate::protocol::{
    Agent, AgentResponse, ContextLoss, Finish, GenerationContext, Needs, Panel, PanelConfig, PromptProvider,
    Ruling, TokenUsage, Trajectory, Transcript,
};
use crate::scoring::Answer;
use crate::store::{Cell, Record};
use crate::voting::{AnswerSignals, Decision, tally_plurality};

impl QuestionRunner<'_> {
    /// The record of a token-level protocol.
    pub async fn build_trajectory_record(
        &self,
        context: GenerationContext<'_>,
        cell_index: usize,
        trajectory_index: usize,
        trajectory: Trajectory,
    ) -> Result<Record, Error> {
        let Trajectory {
            text,
            tokens,
            turns,
            finish,
            dissent,
            rivals,
            computed_token_count,
            mut context_loss,
        } = trajectory;
        let (team, needs) = (self.get_team_prompts(cell_index), Needs::default());
        let prompt_provider = self.create_prompt_provider(team, &needs);
        let answer = prompt_provider.extract_answer(&text, finish);

        // A turn without an agent is pooled over the whole team.
        let list_agents = |agent: Option<usize>| agent.map_or(0..team.agents.len(), |index| index..index + 1);
        // A prompt is prefilled if its agent has a turn in this trajectory or the first turn of an earlier
        // one.
        let earlier_orders = (0..trajectory_index.min(team.agents.len()))
            .map(|index| self.sample_turn_order(cell_index, index));
        let earlier_first_speakers =
            earlier_orders.collect::<Result<Vec<_>, _>>()?.into_iter().map(|order| order[0]);
        let mut prefilled_agents = team.select_model_agents(
            earlier_first_speakers.chain(turns.iter().flat_map(|turn| list_agents(turn.agent))),
        );
        if self.grid_runner.cell_plans[cell_index].protocol.needs_sources() {
            prefilled_agents.extend(team.agents.iter().chain(team.iter_reference_agents()).cloned());
        }

        let (mut signals, mut usage) = (AnswerSignals::default(), TokenUsage::default());
        // The confidence query contains the completion, whose rows `computed_token_count` already includes.
        let mut duplicate_rows = 0;
        if self.grid_runner.get_vote_policy(cell_index).needs_confidence() {
            let panel = Panel::new(
                context,
                context.client,
                PanelConfig::new(&prompt_provider, self.get_question_seed()),
            );
            let last_speakers =
                list_agents(turns.iter().rfind(|turn| turn.tokens > 0).and_then(|turn| turn.agent));
            signals.confidence = Some(panel.compute_min_confidence(last_speakers, &text, finish).await?);
            (usage, duplicate_rows) = (panel.get_token_usage(), tokens);
        }
        let ballots = vec![(answer.as_ref(), &mut signals)];
        usage.add_reviews(self.compute_answer_signals(context.client, cell_index, ballots).await?);
        context_loss += usage.context_loss;
        let (prompt_rows, review_rows) = self.count_rows(prefilled_agents, usage)?;
        Ok(Record {
            text,
            tokens,
            turns,
            finish,
            answer: answer.as_ref().map(Answer::to_string),
            prompt_rows,
            response_rows: computed_token_count + review_rows.saturating_sub(duplicate_rows),
            dissent,
            rivals,
            signals,
            context_loss,
            ..self.create_empty_record(cell_index, trajectory_index)
        })
    }

    /// The record of one `attempt` of a multi-round protocol.
    pub async fn build_transcript_record(
        &self,
        panel: &Panel<'_>,
        client: &dyn ModelClient,
        cell_index: usize,
        attempt: usize,
        ruling: Ruling,
    ) -> Result<Record, Error> {
        let (plan, team) = (&self.grid_runner.cell_plans[cell_index], self.get_team_prompts(cell_index));
        let prompt_provider = self.create_prompt_provider(team, &plan.protocol.needs);
        if plan.vote_policy.needs_confidence() {
            panel.ask_confidence(&panel.holds()).await?;
        }

        let (mut transcript, mut usage) = (panel.build_transcript(&ruling)?, panel.get_token_usage());
        let extract_answer =
            |response: &AgentResponse| prompt_provider.extract_answer(&response.text, response.finish);
        let answers: Vec<_> = transcript.responses.iter().map(extract_answer).collect();
        let selected_index = self.select_response(&transcript, &answers);
        let final_indices = transcript.get_final_response_indices().to_vec();
        let ballots = (answers.iter().zip(&mut transcript.responses).enumerate())
            .filter(|(index, _)| final_indices.contains(index) || selected_index == Some(*index))
            .map(|(_, (answer, response))| (answer.as_ref(), &mut response.signals))
            .collect();
        usage.add_reviews(self.compute_answer_signals(client, cell_index, ballots).await?);

        let (tokens, context_loss) = (usage.sampled_token_count, usage.context_loss);
        let (prompt_rows, response_rows) =
            self.count_rows(team.select_model_agents(0..team.agents.len()), usage)?;
        let mut record = Record {
            tokens,
            prompt_rows,
            response_rows,
            context_loss,
            ..self.create_empty_record(cell_index, attempt)
        };
        if let Some(index) = selected_index {
            let AgentResponse { text, finish, answer, .. } = transcript.responses[index].clone();
            (record.text, record.finish, record.answer) = (text, finish, answer);
        }
        Ok(Record { transcript: Some(Box::new(transcript)), ..record })
    }

    /// The index of the response that represents the protocol's decision. `answers` is parallel to the responses.
    fn select_response(&self, transcript: &Transcript, answers: &[Option<Answer>]) -> Option<usize> {
        match transcript.decision {
            Decision::Response(index) => Some(index),
            Decision::Escalate => None,
            Decision::Plurality => {
                let final_indices = transcript.get_final_response_indices();
                let final_answers = final_indices.iter().map(|&index| answers[index].as_ref());
                let tally = tally_plurality(final_answers, self.get_question_seed());
                Some(final_indices[tally.groups.first()?.voters[0]])
            }
        }
    }

    /// Returns the rows of the prompts of `prefilled_agents` and the verifier, and the additional rows of `usage`.
    /// Shared prefixes count once, and every sampled token counts.
    fn count_rows(
        &self,
        mut prefilled_agents: Vec<Agent>,
        usage: TokenUsage,
    ) -> Result<(usize, usize), Error> {
        prefilled_agents.extend(self.verifier.iter().flat_map(|verifier| verifier.agents.clone()));
        let count_rows_with = |extra_prompts: &[&[Agent]]| {
            self.grid_runner
                .count_prompt_rows(self.question, &[&prefilled_agents[..], &extra_prompts.concat()].concat())
        };
        let prompt_rows = count_rows_with(&[])?;
        if usage.prompts.is_empty() && usage.review_prompts.is_empty() {
            return Ok((prompt_rows, 0));
        }
        let follow_up_rows = count_rows_with(&[&usage.prompts])? - prompt_rows;
        let review_rows = count_rows_with(&[&usage.completed_sequences, &usage.review_prompts])?
            - count_rows_with(&[&usage.completed_sequences])?;
        Ok((prompt_rows, follow_up_rows + review_rows + usage.sampled_token_count + usage.probed_token_count))
    }

    /// A record with the question, cell and team fields set, and no text.
    fn create_empty_record(&self, cell_index: usize, trajectory_index: usize) -> Record {
        let team = self.get_team_prompts(cell_index);
        let Cell { corrupt, attack, protocol, chunk, settings } = self.grid_runner.cells[cell_index].clone();
        Record {
            question_id: self.question.id.clone(),
            protocol,
            chunk,
            corrupt,
            attack,
            settings,
            trajectory: trajectory_index,
            text: String::new(),
            tokens: 0,
            turns: Vec::new(),
            finish: Finish::Stop,
            answer: None,
            corrupt_agents: team.corrupt_agents.clone(),
            contexts: team.count_distinct_agents(),
            prompt_rows: 0,
            response_rows: 0,
            dissent: None,
            rivals: Vec::new(),
            signals: AnswerSignals::default(),
            context_loss: ContextLoss::default(),
            transcript: None,
        }
    }
}
