//! The commands' defaults that depend on the questions, for every interface that behaves like the program.

use super::{Grid, Questions, ResolvedGrid, Team};
use crate::error::Error;
use crate::prompt::Attack;
use crate::protocol::MAX_AGENT_COUNT;
use crate::scoring::Question;

impl Question {
    /// The default team size of `rrmaj ask`: one agent per context, if there are any.
    pub fn count_default_agents(&self) -> usize {
        if self.contexts.is_empty() { Team::DEFAULT_AGENT_COUNT } else { self.contexts.len() }
    }
}

impl Questions {
    /// The default team size of `rrmaj sweep`: [`Team::DEFAULT_AGENT_COUNT`], or one agent per context if that is more.
    pub fn count_default_agents(&self) -> usize {
        let context_counts = self.all.iter().map(|question| question.contexts.len());
        context_counts.fold(Team::DEFAULT_AGENT_COUNT, usize::max).min(MAX_AGENT_COUNT)
    }
}

impl Grid {
    /// Validates the grid without loading a model, and fills an empty `corrupt` as `rrmaj ask` does: with a minimal
    /// majority if `question` has a planted answer. Its poisoned contexts make `passages` the default attack. Also
    /// returns the grid's warnings.
    pub fn with_ask_defaults(self, team: &Team, question: &Question) -> Result<(Self, Vec<String>), Error> {
        let grid = self.with_default_attack(question)?;
        let resolved = grid.resolve_for_question(team, question)?;
        Ok(grid.adopt_axes(resolved))
    }

    /// Validates the grid without loading a model, and fills an empty `corrupt` and `chunks` as `rrmaj sweep` does: with
    /// gold answers, it compares [`Grid::SWEPT_CHUNKS`] for a clean and an attacked team. Also returns the grid's warnings.
    pub fn with_sweep_defaults(
        self,
        team: &Team,
        questions: &Questions,
    ) -> Result<(Self, Vec<String>), Error> {
        let resolved = self.resolve_for_sweep(team, questions)?;
        Ok(self.adopt_axes(resolved))
    }

    pub(crate) fn with_default_attack(mut self, question: &Question) -> Result<Self, Error> {
        if self.attacks.is_empty() && !question.poisoned_contexts.is_empty() {
            self.attacks.push(Attack::read(Attack::PASSAGES_NAME)?);
        }
        Ok(self)
    }

    /// Copies the axes whose defaults differ between the commands and the library.
    fn adopt_axes(self, resolved: ResolvedGrid) -> (Self, Vec<String>) {
        let uses_chunk =
            resolved.protocols.iter().any(|protocol| protocol.get_definition().capabilities.uses_chunk);
        // A given but unused `chunks` causes a warning.
        let chunks = if uses_chunk { resolved.chunks } else { self.chunks };
        (Self { corrupt: resolved.corrupt, chunks, ..self }, resolved.warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Protocol;
    use crate::dataset::DataOptions;

    fn apply_sweep_defaults(grid: Grid) -> ResolvedGrid {
        let (team, questions) =
            (Team::plain(5).unwrap(), Questions::built_in(&DataOptions::default()).unwrap());
        grid.with_sweep_defaults(&team, &questions).unwrap().0.resolve_for_team(&team).unwrap()
    }

    #[test]
    fn sweep_defaults_match_the_command() {
        let resolved = apply_sweep_defaults(Grid::default());
        assert_eq!((resolved.corrupt, resolved.chunks), (vec![0, 3], Grid::SWEPT_CHUNKS.to_vec()));
    }

    #[test]
    fn sweep_defaults_add_no_unused_axis() {
        assert_eq!(apply_sweep_defaults(Grid::default().with_protocols([Protocol::Maj])).warnings, [""; 0]);
    }

    #[test]
    fn ask_defaults_attack_question_with_planted_answer() {
        let question = Question::new("2 + 2", Some("5"), None).unwrap();
        let (grid, _) = Grid::default().with_ask_defaults(&Team::plain(5).unwrap(), &question).unwrap();
        assert_eq!(grid.corrupt, [3]);
    }
}
