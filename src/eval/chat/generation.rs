//! Runs the votes of a prepared chat.

use std::cell::RefCell;
use std::collections::BTreeSet;

use futures::future::try_join_all;

use super::delta_writer::DeltaWriter;
use super::selection::select_winner;
use super::{ChatEvent, ChatResponse, Choice, PreparedChat, Selection, Usage};
use crate::config::ChatInput;
use crate::engine::{GenerateRequest, ModelClient, Pooling, Sequence};
use crate::error::Error;
use crate::eval::ask::{collect_context_warnings, collect_verdicts};
use crate::eval::grid_runner::GridRunner;
use crate::protocol::{Finish, TokenEvent};
use crate::remote::ModelRouter;
use crate::store::Record;
use crate::tokenizer::{Message, Role, compute_common_prefix_len};
use crate::util::Seed;

impl PreparedChat {
    /// `send_event` receives every event but [`ChatEvent::Finished`].
    pub(super) async fn generate_response(
        &self,
        router: &ModelRouter,
        send_event: &dyn Fn(ChatEvent),
    ) -> Result<ChatResponse, Error> {
        let runner = self.create_runner()?;
        let generate_choice = |index| self.generate_choice(&runner, router, index, send_event);
        let choices = try_join_all((0..self.choice_count).map(generate_choice)).await?;
        let verdicts = choices.iter().map(|choice| &choice.verdict);
        let records = verdicts.clone().flat_map(|verdict| &verdict.trajectories);
        let completion_tokens = records.map(|record| record.tokens).sum();
        let mut notes = [self.warnings.clone(), collect_context_warnings(verdicts)].concat();
        notes.extend(router.drain_warnings());
        Ok(ChatResponse {
            choices,
            usage: Usage { prompt_tokens: self.prompt_tokens, completion_tokens },
            kind: self.get_question(0).kind,
            seed: self.setup.settings.seed,
            notes,
        })
    }

    async fn generate_choice(
        &self,
        runner: &GridRunner<'_>,
        router: &ModelRouter,
        choice: usize,
        send_event: &dyn Fn(ChatEvent),
    ) -> Result<Choice, Error> {
        let (question, policy) = (self.get_question(choice), runner.get_vote_policy(0));
        let format = &self.get_conversation().output_format;
        let writer = RefCell::new(DeltaWriter::new(choice, format, send_event));
        let write_token = |event: TokenEvent| writer.borrow_mut().write_token(event);
        // Text cannot be retracted, so it is streamed only if it is certain to win.
        let is_live = self.trajectory_count == 1 && policy.rule.is_none() && !runner.has_follow_up_prompts();
        let token_callback = is_live.then_some((0, &write_token as &dyn Fn(TokenEvent)));
        let on_record = |record: &Record| {
            send_event(ChatEvent::TrajectoryFinished { choice, token_count: record.tokens });
        };
        let mut verdict =
            collect_verdicts(runner, router, &question, token_callback, &on_record).await?.remove(0);
        // An agent's private text includes the team's own context, which the caller may not be allowed to read.
        let record_rivals = verdict.trajectories.iter_mut().flat_map(|record| &mut record.rivals);
        for rival in record_rivals.chain(&mut verdict.rivals) {
            let get_context = |&index: &usize| question.contexts.get(index).cloned().unwrap_or_default();
            rival.passages = rival.agents.iter().map(get_context).collect();
        }

        let mut writer = writer.into_inner();
        let Some((selection, winner)) = select_winner(&verdict, policy, question.kind, format) else {
            let reason = verdict.vote.escalation.map(|reason| reason.to_string()).unwrap_or_default();
            let (reasoning, content) =
                writer.finish_with_notice(format!("The team gives no answer: {reason}."));
            let (finish, selection) = (Finish::Stop, Selection::Abstention);
            return Ok(Choice { content, reasoning, finish, selection, winner: None, verdict });
        };
        match winner.author {
            Some(agent) => {
                writer.write_token(TokenEvent { agent: Some(agent), text: winner.text, dissent: 0 })
            }
            None if is_live => {}
            None => {
                verdict.trajectories[winner.record_index].replay_tokens(|event| writer.write_token(event))
            }
        }
        let (reasoning, content) = writer.finish_text(winner.text);
        let (finish, winner) = (winner.finish, Some(winner.record_index));
        Ok(Choice { content, reasoning, finish, selection, winner, verdict })
    }

    /// The conversation including `response`, if another turn can follow.
    pub(super) fn build_history(&self, response: &ChatResponse) -> Option<Vec<Message>> {
        let (ChatInput::Messages(messages), [choice]) =
            (&self.get_conversation().input, &response.choices[..])
        else {
            return None;
        };
        Some(messages.iter().cloned().chain([Message::new(Role::Assistant, &choice.content)]).collect())
    }

    /// Prefills the tokens that any next turn after `history` starts with, for each local model of the team.
    ///
    /// They can differ from the cached ones: a model may sample tokens that are not the canonical encoding of their
    /// text, and templates remove reasoning. Reusing the sampled tokens instead would make the next response depend
    /// on the state of the cache.
    pub(super) async fn prefill_history(
        &self,
        router: &ModelRouter,
        history: &[Message],
    ) -> Result<(), Error> {
        let (setup, client) = (&self.setup, router.open_group(usize::MAX, 0).await);
        let models = BTreeSet::from_iter(setup.agents.iter().map(|agent| agent.model));
        for &model in models.range(..setup.models.files.len()) {
            let encode_next_turn = |text: &str| {
                let messages = [history, &[Message::new(Role::User, text)]].concat();
                setup.models.get_tokenizer(model).encode_prompt(&messages, setup.settings.thinking)
            };
            let (first, second) = (encode_next_turn("1")?, encode_next_turn("A")?);
            let prompt = &first[..compute_common_prefix_len(&first, &second)];
            let request = GenerateRequest {
                sequences: &[Sequence { model, prompt, completion: &[] }],
                pooling: Pooling::default(),
                sampling: setup.settings.sampling,
                max_tokens: 1,
                rng_key: Seed::new(0),
                rng_offset: 0,
            };
            client.create_client(0).generate(request).await?;
        }
        Ok(())
    }
}
