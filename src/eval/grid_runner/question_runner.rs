//! The state of a grid on one question, and the loop that runs its protocols.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::future::try_join_all;

use super::{BallotsByCell, CellTokenCallback, GridRunner};
use crate::engine::EngineError;
use crate::error::Error;
use crate::eval::follow_up_prompts::FollowUpPrompts;
use crate::eval::team_prompts::TeamPrompts;
use crate::protocol::{
    GenerationContext, Needs, Panel, PanelConfig, ProtocolOutput, StopStringClient, Trajectory,
    deduplicate_agents,
};
use crate::remote::{ModelRouter, RoutedGroup};
use crate::scoring::Question;
use crate::store::Record;
use crate::util::{Seed, derive_question_seed, derive_trajectory_rng_key};

pub(super) struct QuestionRunner<'a> {
    pub grid_runner: &'a GridRunner<'a>,
    pub question: &'a Question,
    /// By team variant.
    pub team_prompts: &'a [TeamPrompts],
    pub verifier: Option<&'a TeamPrompts>,
    pub token_callback: Option<CellTokenCallback<'a>>,
    pub on_record: &'a dyn Fn(usize, Record) -> Result<(), Error>,
    pub ballots: RefCell<BallotsByCell>,
    /// Keyed by `(canonical cell, trajectory index)`. A cell with early stopping requests a trajectory later
    /// than an equivalent cell without it, when their group's memoized samples are gone.
    pub trajectory_cache: RefCell<BTreeMap<(usize, usize), Trajectory>>,
}

impl QuestionRunner<'_> {
    /// Generates the missing trajectories, and repeats while the new ballots leave some vote undecided.
    pub async fn run_until_decided(&self, router: &ModelRouter, rank: usize) -> Result<(), Error> {
        let teams = self.team_prompts.iter().chain(self.verifier);
        let agents = Vec::from_iter(
            teams.flat_map(|team| team.agents.iter().chain(team.iter_reference_agents())).cloned(),
        );
        let _prompt_guards: Vec<_> = deduplicate_agents(&agents)
            .into_iter()
            .map(|agent| router.pin_prefix(agent.model, &agent.prompt))
            .collect();
        loop {
            let missing = self.grid_runner.find_missing_trajectories(self.question, &self.ballots.borrow());
            if missing.is_empty() {
                return Ok(());
            }
            // All cells use the same RNG key for one trajectory index, so they share tokens until they diverge.
            let groups = missing.iter().map(|(&trajectory_index, cell_indices)| async move {
                let estimated_rows = self.grid_runner.estimate_rows(self.team_prompts, cell_indices);
                let group = router.open_group(rank, estimated_rows).await;
                let run_cell =
                    |&cell_index: &usize| self.run_trajectory(&group, cell_index, trajectory_index);
                try_join_all(cell_indices.iter().map(run_cell)).await
            });
            try_join_all(groups).await?;
        }
    }

    pub fn get_question_seed(&self) -> Seed {
        derive_question_seed(self.grid_runner.setup.settings.seed, &self.question.id)
    }

    pub fn get_team_prompts(&self, cell_index: usize) -> &TeamPrompts {
        &self.team_prompts[self.grid_runner.cell_plans[cell_index].team_variant]
    }

    pub fn create_prompt_provider<'s>(
        &'s self,
        team: &'s TeamPrompts,
        needs: &'s Needs,
    ) -> FollowUpPrompts<'s> {
        team.create_prompt_provider(self.grid_runner.setup, self.question, needs)
    }

    pub fn sample_turn_order(
        &self,
        cell_index: usize,
        trajectory_index: usize,
    ) -> Result<Vec<usize>, EngineError> {
        let (setup, protocol) = (self.grid_runner.setup, &self.grid_runner.cell_plans[cell_index].protocol);
        protocol.sample_turn_order(
            setup.settings.order,
            self.get_question_seed(),
            self.get_team_prompts(cell_index).agents.len(),
            trajectory_index,
        )
    }

    /// Runs a cell's protocol once and passes the record to `on_record`. For a multi-round protocol,
    /// `trajectory_index` numbers the attempt.
    async fn run_trajectory(
        &self,
        group: &RoutedGroup,
        cell_index: usize,
        trajectory_index: usize,
    ) -> Result<(), Error> {
        let (plan, team) = (&self.grid_runner.cell_plans[cell_index], self.get_team_prompts(cell_index));
        let conversation = self.grid_runner.setup.conversation.as_ref();
        let output_format = conversation.map(|conversation| &conversation.output_format);
        let client = StopStringClient::new(group.create_client(cell_index), output_format);
        let turn_order = self.sample_turn_order(cell_index, trajectory_index)?;
        let context = GenerationContext {
            turn_order: &turn_order,
            rng_key: derive_trajectory_rng_key(self.get_question_seed(), trajectory_index),
            on_token: self
                .token_callback
                .filter(|&(streamed_cell, _)| streamed_cell == cell_index && trajectory_index == 0)
                .map(|(_, on_token)| on_token),
            ..self.grid_runner.setup.create_generation_context(&client, team)
        };
        // Stop strings apply to revised responses, but not to the responses to calibration questions.
        let transient_client = group.create_transient_client(cell_index);
        let trust = self
            .grid_runner
            .calibrate_trust(&transient_client, plan, &team.corrupt_agents, self.question)
            .await?;
        let follow_up_client = StopStringClient::new(transient_client, output_format);
        let prompt_provider = self.create_prompt_provider(team, &plan.protocol.needs);
        let panel_config = PanelConfig {
            attempt: trajectory_index,
            probes: &plan.probes,
            trust: &trust,
            ..PanelConfig::new(&prompt_provider, self.get_question_seed())
        };
        let panel = Panel::new(context, &follow_up_client, panel_config);

        let cache_key = (plan.canonical_cell, trajectory_index);
        let cached_trajectory = self.trajectory_cache.borrow().get(&cache_key).cloned();
        let output = match cached_trajectory {
            Some(trajectory) => ProtocolOutput::Trajectory(trajectory),
            None => plan.protocol.run_protocol(context, &panel).await?,
        };
        let record = match output {
            ProtocolOutput::Trajectory(mut trajectory) => {
                output_format.inspect(|format| trajectory.truncate_at_stop_string(format));
                self.trajectory_cache.borrow_mut().insert(cache_key, trajectory.clone());
                self.build_trajectory_record(context, cell_index, trajectory_index, trajectory).await?
            }
            ProtocolOutput::Ruling(ruling) => {
                self.build_transcript_record(&panel, &follow_up_client, cell_index, trajectory_index, ruling)
                    .await?
            }
        };
        self.ballots.borrow_mut()[cell_index].insert(trajectory_index, record.extract_answers(self.question));
        (self.on_record)(cell_index, record)
    }
}
