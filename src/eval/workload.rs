//! Scheduling hints for a run over many questions: expected lengths and shared prefixes.

use std::collections::BTreeMap;

use super::EvalSetup;
use crate::engine::{Engine, PrefixGuard};
use crate::error::Error;
use crate::prompt::PromptStyle;
use crate::scoring::Question;

/// Typical completion length after the brief few-shot examples.
const BRIEF_COMPLETION_TOKENS: usize = 120;
/// Typical completion length with any other prompt, or with thinking.
const LONG_COMPLETION_TOKENS: usize = 300;

impl EvalSetup {
    pub(crate) fn estimate_completion_tokens(&self) -> usize {
        let settings = &self.settings;
        let is_brief = matches!(settings.prompt, PromptStyle::Brief)
            && self.prompt_builder.shot_count() > 0
            && !settings.thinking;
        settings.max_tokens.min(if is_brief { BRIEF_COMPLETION_TOKENS } else { LONG_COMPLETION_TOKENS })
    }

    /// Pins the few-shot prefix of each prompt of `questions`, so that each local model prefills it once.
    pub(crate) fn pin_few_shot_prefixes(
        &self,
        engine: &Engine,
        questions: &[Question],
    ) -> Result<Vec<PrefixGuard>, Error> {
        let question_by_prompt = BTreeMap::from_iter(
            questions.iter().map(|question| (self.prompt_builder.get_prompt_name(question), question)),
        );
        let mut guards = Vec::new();
        for model in 0..self.models.files.len() {
            for question in question_by_prompt.values() {
                guards.push(engine.pin_prefix(model, &self.get_few_shot_prefix(model, question)?));
            }
        }
        Ok(guards)
    }
}
