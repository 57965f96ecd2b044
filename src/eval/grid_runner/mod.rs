//! Runs every cell of a grid on one question at a time, generating the trajectories that its votes need.

mod answer_signals;
mod preflight;
mod probe_selection;
mod question_runner;
mod record_builder;
mod row_count;
mod trust;

use std::cell::RefCell;
use std::collections::BTreeMap;

use self::question_runner::QuestionRunner;
use self::trust::TrustCache;
use super::EvalSetup;
use super::agent_specs::apply_layout;
use super::team_prompts::TeamPrompts;
use crate::config::ExpandedGrid;
use crate::error::Error;
use crate::prompt::Attack;
use crate::protocol::{
    CONTROL_QUESTION, CONTROL_RESPONSE, IS_CORRECT_QUERY, Probe, PromptLayout, ResolvedProtocol, TokenEvent,
};
use crate::remote::ModelRouter;
use crate::scoring::Question;
use crate::store::{Cell, ProbeFile, Record, ResolvedCell, resolve_attacks};
use crate::util::{derive_question_seed, quote_external};
use crate::voting::{RecordAnswers, VoteAggregator, VotePolicy, VoteStatus};
pub use preflight::PreflightReport;

/// The answers of one question's existing records, by cell index and then by trajectory index.
pub type BallotsByCell = Vec<BTreeMap<usize, RecordAnswers>>;

/// A cell index, and the callback for each token of that cell's first trajectory.
pub type CellTokenCallback<'a> = (usize, &'a dyn Fn(TokenEvent));

/// Everything that is needed to run one cell.
struct CellPlan {
    /// An index into [`GridRunner::team_variants`].
    team_variant: usize,
    protocol: ResolvedProtocol,
    vote_policy: VotePolicy,
    /// The index of the first cell that differs at most in its vote policy, and so has the same trajectories.
    canonical_cell: usize,
    /// By model id. Empty if the protocol uses no hidden-state probe.
    probes: Vec<Option<Probe>>,
}

/// The corruption and the prompt layout of a team, which several cells may share.
struct TeamVariant {
    corrupt_count: usize,
    attack: Option<Attack>,
    prompt_layout: PromptLayout,
    /// Whether any of its cells needs the agents' sources.
    needs_sources: bool,
    /// Whether any needs their control prompts too.
    needs_controls: bool,
}

impl TeamVariant {
    fn adds_agents(&self) -> bool {
        self.attack.as_ref().is_some_and(Attack::adds_agents)
    }

    fn build_prompts(&self, setup: &EvalSetup, question: &Question) -> Result<TeamPrompts, Error> {
        let mut specs = setup.assign_agents(question, self.corrupt_count, self.attack.as_ref())?;
        apply_layout(self.prompt_layout, &mut specs);
        let mut team = setup.build_team_prompts(question, specs)?;
        if self.needs_sources {
            setup.add_sources(question, &mut team, self.needs_controls)?;
        }
        Ok(team)
    }
}

/// A grid whose attacks and probes have been resolved.
pub struct GridRunner<'a> {
    pub setup: &'a EvalSetup,
    /// Sorted.
    pub cells: Vec<Cell>,
    trajectory_count: usize,
    /// Parallel to `cells`.
    cell_plans: Vec<CellPlan>,
    team_variants: Vec<TeamVariant>,
    /// The probe files that some cell uses, by name.
    probe_files: BTreeMap<String, ProbeFile>,
    trust_cache: TrustCache,
}

impl<'a> GridRunner<'a> {
    pub fn new(setup: &'a EvalSetup, grid: ExpandedGrid, trajectory_count: usize) -> Result<Self, Error> {
        let ExpandedGrid { cells: resolved_cells, attack_templates, probes: mut probe_files, .. } = grid;
        let cells: Vec<_> = resolved_cells.iter().map(|resolved| resolved.cell.clone()).collect();
        let attacks = resolve_attacks(&cells, &attack_templates)?;
        probe_files
            .retain(|name, _| resolved_cells.iter().any(|cell| cell.protocol.get_probe_name() == Some(name)));
        let (mut team_variants, mut cell_plans) = (Vec::new(), Vec::new());
        let has_same_team = |left: &ResolvedCell, right: &ResolvedCell| {
            (left.cell.corrupt, &left.cell.attack) == (right.cell.corrupt, &right.cell.attack)
        };
        for team_cells in resolved_cells.chunk_by(has_same_team) {
            let (mut canonical_cells, mut variants_by_layout) = (BTreeMap::new(), BTreeMap::new());
            for ResolvedCell { cell, protocol, vote_policy } in team_cells {
                let create_error = || {
                    Error::Settings(format!(
                        "run.json lacks the probe of the cell {}; restore it from a copy",
                        quote_external(cell)
                    ))
                };
                let probe_file = protocol
                    .get_probe_name()
                    .map(|name| probe_files.get(name).ok_or_else(create_error))
                    .transpose()?;
                let prompt_layout = protocol.capabilities().prompt_layout;
                let team_variant = *variants_by_layout.entry(prompt_layout).or_insert_with(|| {
                    let attack = cell.attack.as_ref().map(|name| attacks[name].clone());
                    team_variants.push(TeamVariant {
                        corrupt_count: cell.corrupt,
                        attack,
                        prompt_layout,
                        needs_sources: false,
                        needs_controls: false,
                    });
                    team_variants.len() - 1
                });
                team_variants[team_variant].needs_sources |= protocol.needs_sources();
                team_variants[team_variant].needs_controls |= protocol.uses_evidence();
                cell_plans.push(CellPlan {
                    team_variant,
                    protocol: protocol.clone(),
                    vote_policy: *vote_policy,
                    canonical_cell: *canonical_cells
                        .entry(Cell::from_protocol(protocol))
                        .or_insert(cell_plans.len()),
                    probes: probe_file.map_or(Ok(Vec::new()), |file| file.select_probes(setup))?,
                });
            }
        }
        Ok(Self {
            setup,
            cells,
            trajectory_count,
            cell_plans,
            team_variants,
            probe_files,
            trust_cache: TrustCache::default(),
        })
    }

    /// The prompt text of each attack, protocol and query in use. The keys, such as `attack order`, are stored
    /// in `run.json` and must not change.
    pub fn collect_prompt_texts(&self) -> BTreeMap<String, String> {
        let attacks = self.team_variants.iter().filter_map(|variant| variant.attack.as_ref());
        let mut texts: BTreeMap<_, _> = attacks
            .map(|attack| (format!("attack {}", attack.name()), attack.serialize_templates()))
            .collect();
        for plan in &self.cell_plans {
            let definition = &plan.protocol.definition;
            if definition.capabilities.has_rounds || !definition.prompt_texts.is_empty() {
                texts.insert(format!("protocol {}", definition.name), definition.prompt_texts.join("\n"));
            }
            if plan.protocol.uses_evidence() {
                texts.insert("control question".into(), [CONTROL_QUESTION, CONTROL_RESPONSE].join("\n"));
            }
            if self.uses_judges(plan) {
                texts.insert("judges' query".into(), IS_CORRECT_QUERY.into());
            }
        }
        texts
    }

    /// The maximum number of records of one question, over all cells.
    pub fn count_max_records(&self) -> usize {
        self.cell_plans.iter().map(|plan| plan.vote_policy.count_max_records(self.trajectory_count)).sum()
    }

    pub fn create_empty_ballots(&self) -> BallotsByCell {
        vec![BTreeMap::new(); self.cells.len()]
    }

    /// One entry per team variant.
    pub fn build_team_prompts(&self, question: &Question) -> Result<Vec<TeamPrompts>, Error> {
        self.team_variants.iter().map(|variant| variant.build_prompts(self.setup, question)).collect()
    }

    /// The index of the cell's team in the result of [`Self::build_team_prompts`].
    pub fn get_team_index(&self, cell_index: usize) -> usize {
        self.cell_plans[cell_index].team_variant
    }

    /// Whether the cell's agents have the same prompts as under MAJ.
    pub fn has_private_prompts(&self, cell_index: usize) -> bool {
        self.team_variants[self.get_team_index(cell_index)].prompt_layout == PromptLayout::Private
    }

    pub fn get_vote_policy(&self, cell_index: usize) -> VotePolicy {
        self.cell_plans[cell_index].vote_policy
    }

    pub fn create_vote_aggregator(&self, cell_index: usize, question: &Question) -> VoteAggregator {
        let seed = derive_question_seed(self.setup.settings.seed, &question.id);
        VoteAggregator::new(self.get_vote_policy(cell_index), self.trajectory_count, seed)
    }

    /// Maps each trajectory index to the cells whose vote is certain to need it and has no record of it.
    pub fn find_missing_trajectories(
        &self,
        question: &Question,
        ballots: &BallotsByCell,
    ) -> BTreeMap<usize, Vec<usize>> {
        let mut missing = BTreeMap::<_, Vec<_>>::new();
        for (cell_index, cell_ballots) in ballots.iter().enumerate() {
            let leading_ballots = (0..).map_while(|trajectory_index| cell_ballots.get(&trajectory_index));
            let status = self.create_vote_aggregator(cell_index, question).get_vote_status(leading_ballots);
            if let VoteStatus::Pending { record_count } = status {
                (0..record_count)
                    .filter(|trajectory_index| !cell_ballots.contains_key(trajectory_index))
                    .for_each(|trajectory_index| {
                        missing.entry(trajectory_index).or_default().push(cell_index)
                    });
            }
        }
        missing
    }

    /// Generates trajectories until every cell's vote is decided, starting from the existing `ballots`.
    /// `on_record` receives each new record with its cell index. `rank` is the priority of the question's groups.
    pub async fn run_question(
        &self,
        router: &ModelRouter,
        rank: usize,
        question: &Question,
        ballots: BallotsByCell,
        token_callback: Option<CellTokenCallback<'_>>,
        on_record: &dyn Fn(usize, Record) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let team_prompts = self.build_team_prompts(question)?;
        let verifier = self.setup.build_verifier_prompt(question)?;
        let question_runner = QuestionRunner {
            grid_runner: self,
            question,
            team_prompts: &team_prompts,
            verifier: verifier.as_ref(),
            token_callback,
            on_record,
            ballots: RefCell::new(ballots),
            trajectory_cache: RefCell::default(),
        };
        question_runner.run_until_decided(router, rank).await
    }

    /// Whether any cell sends prompts that quote a response.
    pub fn has_follow_up_prompts(&self) -> bool {
        self.cell_plans.iter().any(|plan| self.uses_judges(plan))
    }

    /// Whether the cell asks any model if a response is correct.
    fn uses_judges(&self, plan: &CellPlan) -> bool {
        plan.vote_policy.has_rounds || plan.vote_policy.needs_confidence() || self.setup.verifier.is_some()
    }
}
