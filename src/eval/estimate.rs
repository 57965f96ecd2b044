//! The dry run of a sweep: its prompts, memory and estimated duration.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::Sweep;
use crate::engine::{Engine, EngineConfig, MEGABYTE, ModelClient, ModelId, Sequence};
use crate::error::Error;
use crate::protocol::{Agent, deduplicate_agents};
use crate::store::Cell;
use crate::tokenizer::Token;

/// The row count of the timed batch, unless `max_tokens` is lower.
const TIMED_ROWS: usize = 96;

#[derive(Clone, Debug)]
pub struct SweepEstimate {
    pub cells: Vec<Cell>,
    pub question_count: usize,
    /// Per cell and question (M).
    pub trajectory_count: usize,
    /// Trajectories that are missing from the run directory.
    pub remaining_trajectories: usize,
    /// `(heading, decoded prompt)` for each distinct prompt of the first question.
    pub prompts: Vec<(String, String)>,
    pub weights_mb: usize,
    pub cache_mb: usize,
    pub min_cache_mb: usize,
    /// Assumes completions of typical length.
    pub estimated_rows: usize,
    /// Extrapolated from one timed batch per model. `None` if any model is remote.
    pub estimated_duration: Option<Duration>,
}

impl Sweep<'_> {
    /// `row_duration` is from [`Self::measure_row_duration`]. Writes nothing to the run directory.
    pub fn estimate_cost(&self, row_duration: Duration) -> Result<SweepEstimate, Error> {
        let prompts = self.list_first_question_prompts()?;
        let estimated_rows = self.preflight.estimated_rows;
        let is_local = self.grid_runner.setup.models.remote_specs.is_empty();
        let row_duration = is_local.then_some(row_duration);
        Ok(SweepEstimate {
            cells: self.grid_runner.cells.clone(),
            question_count: self.run.questions.len(),
            trajectory_count: self.run.manifest.trajectories,
            remaining_trajectories: self.count_remaining_trajectories(),
            prompts,
            weights_mb: self.memory.weight_bytes.div_ceil(MEGABYTE),
            cache_mb: self.memory.cache_bytes.div_ceil(MEGABYTE),
            min_cache_mb: self.memory.min_cache_bytes.div_ceil(MEGABYTE),
            estimated_rows,
            estimated_duration: row_duration.map(|duration| duration.mul_f64(estimated_rows as f64)),
        })
    }

    /// See [`SweepEstimate::prompts`].
    fn list_first_question_prompts(&self) -> Result<Vec<(String, String)>, Error> {
        let (setup, question) = (self.grid_runner.setup, &self.run.questions[0]);
        let teams = self.grid_runner.build_team_prompts(question)?;
        let mut listed_agents: Vec<Agent> = Vec::new();
        let mut prompts = Vec::new();
        for (cell_index, cell) in self.grid_runner.cells.iter().enumerate() {
            let team = &teams[self.grid_runner.get_team_index(cell_index)];
            let model_agents = team.select_model_agents(0..team.agents.len());
            for agent in deduplicate_agents(&model_agents) {
                if listed_agents.contains(agent) {
                    continue;
                }
                let has_prompt = |&index: &usize| team.select_model_agents(index..index + 1).contains(agent);
                let agent_indices: Vec<_> = (0..team.agents.len()).filter(has_prompt).collect();
                let role =
                    if team.corrupt_agents.contains(&agent_indices[0]) { "injected" } else { "honest" };
                let heading = format!(
                    "question {}, {}, {role} agents {agent_indices:?}, {}, {} tokens",
                    question.id,
                    match self.grid_runner.has_private_prompts(cell_index) {
                        true => cell.format_team_label(),
                        false => cell.to_string(),
                    },
                    setup.models.get_name(agent.model),
                    agent.prompt.len()
                );
                prompts.push((heading, setup.models.get_tokenizer(agent.model).decode_prompt(&agent.prompt)));
                listed_agents.push(agent.clone());
            }
        }
        Ok(prompts)
    }

    /// Loads the models that `sweeps` share, and returns their mean time per row. Zero if no question is pending, or
    /// if any model is remote.
    pub fn measure_row_duration<'s>(sweeps: impl IntoIterator<Item = &'s Self>) -> Result<Duration, Error>
    where
        Self: 's,
    {
        let is_timed = |sweep: &&Self| {
            !sweep.pending.is_empty() && sweep.grid_runner.setup.models.remote_specs.is_empty()
        };
        let Some(sweep) = sweeps.into_iter().find(is_timed) else { return Ok(Duration::ZERO) };
        let setup = sweep.grid_runner.setup;
        let engine = sweep.machine.load_engine(setup, &sweep.memory, EngineConfig::SWEEP)?;
        let (row_count, model_count) = (TIMED_ROWS.min(setup.settings.max_tokens), setup.models.files.len());
        let mut total_duration = Duration::ZERO;
        for model in 0..model_count {
            // A warm-up step, since a GPU initializes its kernels on first use.
            measure_batch_duration(&engine, model, 1)?;
            total_duration += measure_batch_duration(&engine, model, row_count)?;
        }
        Ok(total_duration / (row_count * model_count) as u32)
    }
}

/// Times one batch of `row_count` rows, all with logits.
fn measure_batch_duration(engine: &Engine, model: ModelId, row_count: usize) -> Result<Duration, Error> {
    // Equal tokens would all be routed to the same experts, whose weights the step would then read only once.
    let token_count = engine.get_models()[model].usable_token_count;
    let tokens = Vec::from_iter((0..row_count).map(|row| (row * token_count / row_count) as Token));
    let compute_batch = async {
        let client = engine.open_group(0, row_count).await.create_client(0);
        client.compute_logprobs(Sequence { model, prompt: &[0], completion: &[] }, &tokens, false).await
    };
    let start_time = Instant::now();
    engine.block_on(compute_batch, || ControlFlow::Continue(()))??;
    Ok(start_time.elapsed())
}
