//! Runs a grid on one question, without a run directory.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::Serialize;

use super::grid_runner::{CellTokenCallback, GridRunner};
use super::observer::notify_observer;
use super::{EvalSetup, Observer, SharedRouter, StatusTracker, run_concurrently};
use crate::config::{Machine, ResolvedGrid};
use crate::error::Error;
use crate::protocol::{ContextLoss, Rival, TokenEvent};
use crate::remote::ModelRouter;
use crate::scoring::Question;
use crate::store::{BASELINE_PROTOCOL, Cell, Record};
use crate::util::Seed;
use crate::voting::{Escalation, Vote};

/// The result of one question.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The question, including any planted answer that was generated for it.
    pub question: Question,
    /// One per cell. For each team, MAJ follows the protocols that are compared with it.
    pub verdicts: Vec<Verdict>,
    /// Warnings about the cells. [`Lab::ask`](crate::Lab::ask) prepends those that an observer would receive.
    pub notes: Vec<String>,
}

/// The result of one cell.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The protocol, its settings and the attack.
    #[serde(flatten)]
    pub cell: Cell,
    /// The vote over the cell's trajectories.
    #[serde(flatten)]
    pub vote: Vote,
    /// The tied answers with their passages, if the vote was escalated as an [`Escalation::Conflict`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rivals: Vec<Rival>,
    /// The records, ordered by trajectory index.
    pub trajectories: Vec<Record>,
}

/// Receives each token of the first verdict's first trajectory, with that cell and its corrupt agents' indices.
pub type TokenCallback<'a> = &'a dyn Fn(&Cell, &[usize], TokenEvent);

/// Runs every cell of `grid` on `question`, with the models in `shared_router`.
pub fn run_single_question(
    setup: &EvalSetup,
    machine: Machine,
    shared_router: &SharedRouter,
    mut question: Question,
    grid: &ResolvedGrid,
    on_token: Option<TokenCallback>,
    observer: &dyn Observer,
) -> Result<Outcome, Error> {
    setup.check_context_count(&question)?;
    setup.assign_planted_answer(&mut question);
    let runner = GridRunner::new(
        setup,
        grid.expand_cells(setup.settings.team.members.len(), Seed::new(setup.settings.seed))?,
        grid.trajectories,
    )?;
    let preflight = runner.run_preflight(&[(&question, None)])?;
    let router = shared_router.get_or_start(setup, machine, &preflight.largest_request, observer)?;

    let streamed_cell = order_cells_for_output(&runner.cells)[0];
    let corrupt_agents = &runner
        .build_team_prompts(&question)?
        .swap_remove(runner.get_team_index(streamed_cell))
        .corrupt_agents;
    let forward_token = |event: TokenEvent| {
        on_token.inspect(|on_token| on_token(&runner.cells[streamed_cell], corrupt_agents, event));
    };
    let cell_callback = on_token.map(|_| (streamed_cell, &forward_token as &dyn Fn(TokenEvent)));

    let tracker =
        StatusTracker::new(runner.count_max_records(), preflight.estimated_rows, router.get_stats());
    let on_record = |record: &Record| tracker.add_trajectories(1, record.tokens);
    let run_question =
        async |question| collect_verdicts(&runner, &router, question, cell_callback, &on_record).await;
    let verdicts = run_concurrently(router.engine(), [&question], run_question, || {
        notify_observer(observer, &router, tracker.update_throughput(router.get_stats()))
    })?
    .remove(0);
    let notes = [runner.collect_warnings(&preflight), collect_context_warnings(verdicts.iter())].concat();
    Ok(Outcome { question, verdicts, notes })
}

/// Runs every cell of `runner` on `question`, and returns [`Outcome::verdicts`]. `on_record` receives each record.
pub(super) async fn collect_verdicts(
    runner: &GridRunner<'_>,
    router: &ModelRouter,
    question: &Question,
    token_callback: Option<CellTokenCallback<'_>>,
    on_record: &dyn Fn(&Record),
) -> Result<Vec<Verdict>, Error> {
    let records_by_cell = RefCell::new(vec![BTreeMap::new(); runner.cells.len()]);
    let store_record = |cell_index: usize, record: Record| {
        on_record(&record);
        records_by_cell.borrow_mut()[cell_index].insert(record.trajectory, record);
        Ok(())
    };
    // All questions have rank 0, so concurrent ones are served in order of arrival.
    runner
        .run_question(router, 0, question, runner.create_empty_ballots(), token_callback, &store_record)
        .await?;

    let mut records_by_cell = records_by_cell.take();
    let build_verdict = |cell_index: usize| {
        let trajectories: Vec<Record> =
            std::mem::take(&mut records_by_cell[cell_index]).into_values().collect();
        let answers: Vec<_> = trajectories.iter().map(|record| record.extract_answers(question)).collect();
        let vote = runner.create_vote_aggregator(cell_index, question).compute_vote(&answers);
        let conflict = trajectories.iter().rfind(|record| !record.rivals.is_empty());
        let rivals = conflict
            .filter(|_| vote.escalation == Some(Escalation::Conflict))
            .map(|record| record.rivals.clone())
            .unwrap_or_default();
        Verdict { cell: runner.cells[cell_index].clone(), vote, rivals, trajectories }
    };
    Ok(order_cells_for_output(&runner.cells).into_iter().map(build_verdict).collect())
}

/// Warnings about text that agents did not receive from each other.
pub(super) fn collect_context_warnings<'a>(verdicts: impl Iterator<Item = &'a Verdict>) -> Vec<String> {
    let records = verdicts.flat_map(|verdict| &verdict.trajectories);
    Vec::from_iter(records.map(|record| record.context_loss).sum::<ContextLoss>().format_warnings())
}

/// The indices of `cells` in the order of [`Outcome::verdicts`].
fn order_cells_for_output(cells: &[Cell]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..cells.len()).collect();
    indices.sort_by_key(|&index| {
        let cell = &cells[index];
        (cell.corrupt, &cell.attack, cell.protocol == BASELINE_PROTOCOL)
    });
    indices
}
