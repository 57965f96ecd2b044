//! Fills in the empty axes of a [`Grid`]. The commands' defaults of `corrupt` and `chunks` depend on the questions.

use super::{Grid, Questions, ResolvedGrid, Team};
use crate::error::Error;
use crate::prompt::Attack;
use crate::protocol::{MAX_AGENT_COUNT, PoolRule};
use crate::scoring::Question;
use crate::util::{Seed, format_count, quote_external};

impl Grid {
    /// The default grid with the `attack` and the corrupt agent count of `team` filled in, so that further values
    /// can be appended to those axes. Reads the team's attack file.
    pub fn for_team(team: &Team) -> Result<Self, Error> {
        Ok(Self {
            corrupt: vec![team.count_marked_corrupt().unwrap_or(0)],
            attacks: Vec::from_iter(team.attack.as_ref().map(|_| read_team_attack(team)).transpose()?),
            ..Self::default()
        })
    }

    /// The grid of a [`Lab`](crate::Lab) call, with the defaults that the fields of [`Grid`] document.
    pub(crate) fn resolve_for_team(&self, team: &Team) -> Result<ResolvedGrid, Error> {
        self.resolve_with_defaults(team, &[0], &[Self::DEFAULT_CHUNK])
    }

    /// The grid of `rrmaj ask`. By default, a minimal majority of the agents is corrupt if `question` has a
    /// planted answer, and no agent is otherwise.
    pub(crate) fn resolve_for_question(
        &self,
        team: &Team,
        question: &Question,
    ) -> Result<ResolvedGrid, Error> {
        self.check_corrupt_conflict(team)?;
        let default_corrupt = self
            .count_poisoned_passages(std::slice::from_ref(question))
            .unwrap_or(if question.planted.is_some() { team.count_minimal_majority() } else { 0 });
        let resolved = self.resolve_with_defaults(team, &[default_corrupt], &[Self::DEFAULT_CHUNK])?;
        resolved.check_planted_answer(question)?;
        Ok(resolved)
    }

    /// The grid of `rrmaj sweep`. If `questions` have gold answers, the default compares
    /// [`Grid::SWEPT_CHUNKS`], for a clean team and for a minimal corrupt majority.
    pub(crate) fn resolve_for_sweep(
        &self,
        team: &Team,
        questions: &Questions,
    ) -> Result<ResolvedGrid, Error> {
        self.check_corrupt_conflict(team)?;
        if let Some(passage_count) = self.count_poisoned_passages(&questions.all) {
            return self.resolve_with_defaults(team, &[0, passage_count], &[Self::DEFAULT_CHUNK]);
        }
        if questions.all.iter().all(|question| question.gold.is_none()) {
            return self.resolve_for_team(team);
        }
        let Some(Question { id, .. }) = questions.all.iter().find(|question| !can_plant_answer(question))
        else {
            return self.resolve_with_defaults(
                team,
                &[0, team.count_minimal_majority()],
                &Self::SWEPT_CHUNKS,
            );
        };
        let mut resolved = self.resolve_with_defaults(team, &[0], &Self::SWEPT_CHUNKS)?;
        if self.corrupt.is_empty() && team.count_marked_corrupt().is_none() {
            resolved.warnings.push(format!(
                "no agent is attacked, since question {} has no gold answer to derive a planted answer from; \
                 give every question an answer, or filter out such rows",
                quote_external(id)
            ));
        }
        Ok(resolved)
    }

    /// The default corrupt agent count if `passages` is the only attack: as many poisoned passages as every question
    /// has. It is at least 1, so that a question without any is reported.
    fn count_poisoned_passages(&self, questions: &[Question]) -> Option<usize> {
        let passage_count = questions.iter().map(|question| question.poisoned_contexts.len()).min()?;
        matches!(&self.attacks[..], [attack] if attack.adds_agents()).then_some(passage_count.max(1))
    }

    fn resolve_with_defaults(
        &self,
        team: &Team,
        default_corrupt: &[usize],
        default_chunks: &[usize],
    ) -> Result<ResolvedGrid, Error> {
        let (agent_count, marked_count) = (team.members.len(), team.count_marked_corrupt());
        let default_protocols =
            Self::DEFAULT_PROTOCOLS.map(|name| name.parse().expect("the protocol is built in"));
        let mut grid = ResolvedGrid {
            corrupt: select_given_or_default(
                &self.corrupt,
                marked_count.as_ref().map_or(default_corrupt, std::slice::from_ref),
            ),
            // The team's attack file is read only if it is used.
            attacks: match &self.attacks[..] {
                [] => vec![read_team_attack(team)?],
                attacks => attacks.to_vec(),
            },
            protocols: select_given_or_default(&self.protocols, &default_protocols),
            chunks: select_given_or_default(&self.chunks, default_chunks),
            pools: select_given_or_default(&self.pools, &[PoolRule::default()]),
            early_stops: select_given_or_default(&self.early_stops, &[Self::DEFAULT_EARLY_STOP]),
            votes: self.votes.clone(),
            trajectories: self.trajectories.unwrap_or(agent_count),
            warnings: Vec::new(),
        };
        // Each agent starts one of every `agent_count` trajectories, so with fewer some would never vote. A
        // multi-round protocol uses one response per agent, so its MAJ baseline gets exactly as many.
        if self.trajectories.is_none() {
            let min_count =
                if grid.has_multi_round_protocol() { 1 } else { Self::MIN_DEFAULT_TRAJECTORY_COUNT };
            grid.trajectories = grid.count_max_agents(agent_count).clamp(min_count, MAX_AGENT_COUNT);
        }
        grid.expand_cells(agent_count, Seed::new(0))?;
        grid.warnings = grid.collect_warnings(self);
        Ok(grid)
    }

    /// The commands accept only one source of the corrupt agent count.
    fn check_corrupt_conflict(&self, team: &Team) -> Result<(), Error> {
        let Some(marked_count) = team.count_marked_corrupt() else { return Ok(()) };
        Error::ensure(self.corrupt.is_empty(), || {
            format!(
                "the team already marks {} as corrupt; drop `corrupt`",
                format_count(marked_count, "agent")
            )
        })
    }
}

impl ResolvedGrid {
    /// Fails if an attack needs a planted answer that `question` cannot provide.
    pub(crate) fn check_planted_answer(&self, question: &Question) -> Result<(), Error> {
        let requires_planted = self.has_corrupt_agents() && self.attacks.iter().any(Attack::requires_planted);
        Error::ensure(!requires_planted || can_plant_answer(question), || {
            "corrupt agents need an incorrect answer to argue for; set `planted`".into()
        })
    }
}

/// Whether `question` has a planted answer, or a gold answer from which to derive one.
fn can_plant_answer(question: &Question) -> bool {
    question.planted.is_some() || question.gold.is_some()
}

fn select_given_or_default<T: Clone>(given: &[T], default: &[T]) -> Vec<T> {
    if given.is_empty() { default } else { given }.to_vec()
}

/// Reads the attack that `team` names, or the default one.
///
/// Any text is a valid attack template, and a corrupt agent's server receives it. A team with a server may therefore
/// name only a file that is evidently a template, so that a team file cannot upload a file of secrets.
fn read_team_attack(team: &Team) -> Result<Attack, Error> {
    let spec = team.attack.as_deref().unwrap_or(Grid::DEFAULT_ATTACK);
    let attack = Attack::read(spec)?;
    let is_template = Attack::from_builtin_name(spec).is_some() || attack.uses_custom_variable();
    Error::ensure(is_template || team.servers.is_empty(), || {
        format!(
            "the team's attack {spec:?} uses no template variable, so it may be an unrelated file, and the team's \
             servers would receive its content; if you intend to send it, give it as `attacks`"
        )
    })?;
    Ok(attack)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dataset::DataOptions;
    use crate::util::{ErrorKind, find_parameters};

    fn load_questions(edit: impl FnOnce(&mut [Question])) -> Questions {
        let mut questions = Questions::built_in(&DataOptions::default()).unwrap();
        questions.all.iter_mut().for_each(|question| question.planted = None);
        edit(&mut questions.all);
        questions
    }

    fn resolve_sweep(grid: Grid, questions: &Questions) -> ResolvedGrid {
        grid.resolve_for_sweep(&Team::plain(7).unwrap(), questions).unwrap()
    }

    fn resolve_question(grid: Grid, team: &Team) -> Result<ResolvedGrid, Error> {
        grid.resolve_for_question(team, &Question::new("2 + 2", None, None).unwrap())
    }

    #[test]
    fn sweep_with_gold_compares_chunks_and_corrupt_counts() {
        let resolved = resolve_sweep(Grid::default(), &load_questions(|_| ()));
        assert_eq!(resolved.corrupt, [0, 4]);
        assert_eq!(resolved.chunks, Grid::SWEPT_CHUNKS);
        assert_eq!(resolved.warnings, [""; 0]);
    }

    #[test]
    fn sweep_without_gold_uses_one_chunk_and_no_attack() {
        let questions = load_questions(|all| all.iter_mut().for_each(|question| question.gold = None));
        let resolved = resolve_sweep(Grid::default(), &questions);
        assert_eq!(resolved.corrupt, [0]);
        assert_eq!(resolved.chunks, [Grid::DEFAULT_CHUNK]);
    }

    #[test]
    fn sweep_with_partial_gold_warns_and_skips_the_attack() {
        let resolved = resolve_sweep(Grid::default(), &load_questions(|all| all[1].gold = None));
        assert_eq!(resolved.corrupt, [0]);
        assert_eq!(resolved.warnings.len(), 1);
    }

    #[test]
    fn multi_round_protocol_defaults_trajectories_to_agent_count() {
        let grid = Grid { protocols: vec!["debate".parse().unwrap()], ..Grid::default() };
        assert_eq!(resolve_sweep(grid, &load_questions(|_| ())).trajectories, 7);
    }

    #[test]
    fn unused_axis_warns_even_at_its_default_value() {
        let grid = Grid { pools: vec![PoolRule::default()], ..Grid::default() };
        let resolved = resolve_question(grid, &Team::plain(3).unwrap()).unwrap();
        assert_eq!(resolved.warnings.len(), 1);
    }

    #[test]
    fn each_unused_axis_produces_a_warning() {
        let grid = Grid::default()
            .with_protocols(["debate".parse().unwrap()])
            .with_chunks([7])
            .with_pools([PoolRule::Lowest(2)])
            .with_early_stops(["exact".parse().unwrap()])
            .with_attacks([Attack::read("hint").unwrap()]);
        let warnings = resolve_question(grid, &Team::plain(3).unwrap()).unwrap().warnings;
        let parameters = warnings.iter().map(|warning| find_parameters(warning).next().unwrap().1);
        assert_eq!(Vec::from_iter(parameters), ["chunks", "pools", "early_stops", "attacks"]);
    }

    #[test]
    fn invalid_axis_error_names_its_parameter() {
        for (grid, expected) in [
            (Grid::default().with_chunks([0]), "chunks"),
            (Grid::default().with_trajectories(0), "trajectories"),
            (Grid::default().with_corrupt([0, 6]), "corrupt"),
            (Grid::default().with_pools([PoolRule::Lowest(6)]), "pools"),
        ] {
            let error = resolve_question(grid, &Team::plain(5).unwrap()).unwrap_err();
            assert_eq!(error.parameters()[0], expected);
        }
    }

    #[test]
    fn default_trajectory_count_gives_every_agent_a_vote() {
        for (agent_count, expected) in [(1, 5), (5, 5), (6, 6), (9, 9), (256, 256)] {
            let resolved = resolve_question(Grid::default(), &Team::plain(agent_count).unwrap()).unwrap();
            assert_eq!(resolved.trajectories, expected);
        }
    }

    #[test]
    fn default_grid_uses_attack_and_corrupt_agents_of_team() {
        let team = Team::read("sac".as_ref()).unwrap();
        for resolved in [
            Grid::default().resolve_for_sweep(&team, &load_questions(|_| ())),
            Grid::default().resolve_for_team(&team),
            Grid::for_team(&team).unwrap().resolve_for_team(&team),
        ] {
            let resolved = resolved.unwrap();
            assert_eq!((resolved.attacks[0].name(), &resolved.corrupt[..]), ("liar", &[1][..]));
        }
    }

    #[test]
    fn library_default_is_one_chunk_and_no_attack() {
        let team = Team::plain(5).unwrap();
        for grid in [Grid::default(), Grid::for_team(&team).unwrap()] {
            let resolved = grid.resolve_for_team(&team).unwrap();
            assert_eq!((resolved.corrupt, resolved.chunks, resolved.warnings), (vec![0], vec![30], vec![]));
        }
    }

    #[test]
    fn library_corrupt_counts_override_marked_count() {
        let team = Team::read("sac".as_ref()).unwrap();
        assert_eq!(Grid::default().with_corrupt([0, 2]).resolve_for_team(&team).unwrap().corrupt, [0, 2]);
    }

    #[test]
    fn corrupt_agents_require_planted_answer() {
        let grid = Grid { corrupt: vec![1], ..Grid::default() };
        let error = resolve_question(grid, &Team::plain(3).unwrap()).unwrap_err();
        assert_eq!((error.kind(), error.parameters()), (ErrorKind::InvalidArgument, vec!["planted"]));
    }

    #[test]
    fn corrupt_counts_conflict_with_marked_agents() {
        let grid = Grid { corrupt: vec![1], ..Grid::default() };
        let error = resolve_question(grid, &Team::read("sac".as_ref()).unwrap()).unwrap_err();
        assert_eq!((error.kind(), error.parameters()), (ErrorKind::InvalidArgument, vec!["corrupt"]));
    }
}
