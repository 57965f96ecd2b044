//! The `with_*` methods of the option types, which are non-exhaustive and so have no struct literal outside
//! this crate.

use std::convert::identity;
use std::path::PathBuf;

use super::{ChatRequest, Grid, Machine, Member, Protocol, Settings, Team};
use crate::backend::{Device, Sampling};
use crate::dataset::{DataOptions, DecimalMark, Filter, Reading};
use crate::prompt::{Attack, PromptStyle};
use crate::protocol::{Needs, Order, PoolRule};
use crate::remote::Server;
use crate::scoring::{Kind, Question};
use crate::voting::{EarlyStop, VoteRule};

/// Each `method(field: ArgumentType) => convert;` defines a method that sets `field` to `convert(argument)`.
macro_rules! define_setters {
    ($type:ident { $($method:ident($field:ident: $argument:ty) => $convert:path;)+ }) => {
        impl $type {
            $(
                #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
                #[must_use]
                pub fn $method(mut self, $field: $argument) -> Self {
                    self.$field = $convert($field);
                    self
                }
            )+
        }
    };
}

fn convert_to_some<T>(value: impl Into<T>) -> Option<T> {
    Some(value.into())
}

fn collect_strings(values: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    values.into_iter().map(Into::into).collect()
}

define_setters!(Question {
    with_contexts(contexts: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_poisoned_contexts(poisoned_contexts: impl IntoIterator<Item: Into<String>>) => collect_strings;
});

define_setters!(Settings {
    with_models(models: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_corrupt_model(corrupt_model: impl Into<String>) => convert_to_some;
    with_verifier(verifier: impl Into<String>) => convert_to_some;
    with_order(order: Order) => identity;
    with_prompt(prompt: PromptStyle) => identity;
    with_shots(shots: impl Into<Option<usize>>) => Into::into;
    with_thinking(thinking: bool) => identity;
    with_sampling(sampling: Sampling) => identity;
    with_max_tokens(max_tokens: usize) => identity;
    with_seed(seed: u64) => identity;
});

define_setters!(Sampling {
    with_temperature(temperature: f32) => identity;
    with_top_p(top_p: f32) => identity;
});

define_setters!(Team {
    with_description(description: impl Into<String>) => Into::into;
    with_attack(attack: impl Into<String>) => convert_to_some;
    with_members(members: impl IntoIterator<Item = Member>) => Vec::from_iter;
    with_servers(servers: impl IntoIterator<Item = (String, Server)>) => FromIterator::from_iter;
});

define_setters!(Member {
    with_model(model: impl Into<String>) => convert_to_some;
    with_context(context: impl Into<String>) => convert_to_some;
    with_corrupt(corrupt: bool) => identity;
    with_device(device: impl Into<Option<Device>>) => Into::into;
});

define_setters!(Server {
    with_url(url: impl Into<String>) => Into::into;
    with_model(model: impl Into<String>) => Into::into;
    with_tokenizer(tokenizer: impl Into<String>) => convert_to_some;
    with_template(template: impl Into<PathBuf>) => convert_to_some;
    with_key_env(key_env: impl Into<String>) => convert_to_some;
    with_in_flight(in_flight: usize) => identity;
    with_timeout(timeout: u64) => identity;
    with_retry_for(retry_for: u64) => identity;
});

define_setters!(Machine {
    with_threads(threads: impl Into<Option<usize>>) => Into::into;
    with_cache_mb(cache_mb: impl Into<Option<usize>>) => Into::into;
    with_device(device: Device) => identity;
    with_offline(offline: bool) => identity;
});

define_setters!(Grid {
    with_corrupt(corrupt: impl IntoIterator<Item = usize>) => Vec::from_iter;
    with_attacks(attacks: impl IntoIterator<Item = Attack>) => Vec::from_iter;
    with_protocols(protocols: impl IntoIterator<Item = Protocol>) => Vec::from_iter;
    with_chunks(chunks: impl IntoIterator<Item = usize>) => Vec::from_iter;
    with_pools(pools: impl IntoIterator<Item = PoolRule>) => Vec::from_iter;
    with_early_stops(early_stops: impl IntoIterator<Item = EarlyStop>) => Vec::from_iter;
    with_votes(votes: impl IntoIterator<Item = VoteRule>) => Vec::from_iter;
    with_trajectories(trajectories: impl Into<Option<usize>>) => Into::into;
});

define_setters!(ChatRequest {
    with_grid(grid: Grid) => identity;
    with_contexts(contexts: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_kind(kind: impl Into<Option<Kind>>) => Into::into;
    with_planted(planted: impl Into<String>) => convert_to_some;
    with_temperature(temperature: impl Into<Option<f32>>) => Into::into;
    with_top_p(top_p: impl Into<Option<f32>>) => Into::into;
    with_max_tokens(max_tokens: impl Into<Option<usize>>) => Into::into;
    with_seed(seed: impl Into<Option<u64>>) => Into::into;
    with_thinking(thinking: impl Into<Option<bool>>) => Into::into;
    with_stop(stop: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_choice_count(choice_count: usize) => identity;
});

define_setters!(DataOptions {
    with_kind(kind: impl Into<Option<Kind>>) => Into::into;
    with_filters(filters: impl IntoIterator<Item = Filter>) => Vec::from_iter;
    with_limit(limit: impl Into<Option<usize>>) => Into::into;
    with_sample(sample: impl Into<Option<usize>>) => Into::into;
    with_offset(offset: usize) => identity;
    with_question_column(question_column: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_gold_column(gold_column: impl Into<String>) => convert_to_some;
    with_id_column(id_column: impl Into<String>) => convert_to_some;
    with_options_column(options_column: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_solution_column(solution_column: impl Into<String>) => convert_to_some;
    with_planted_column(planted_column: impl Into<String>) => convert_to_some;
    with_poisoned_context_column(poisoned_context_column: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_context_column(context_column: impl IntoIterator<Item: Into<String>>) => collect_strings;
    with_decimal_mark(decimal_mark: impl Into<Option<DecimalMark>>) => Into::into;
    with_choice_numbers(choice_numbers: impl Into<Option<Reading>>) => Into::into;
});

define_setters!(Needs {
    with_quotes_replies(quotes_replies: bool) => identity;
    with_text_only(text_only: bool) => identity;
    with_further_replies(further_replies: usize) => identity;
    with_calibration_questions(calibration_questions: usize) => identity;
    with_grades_calibration(grades_calibration: bool) => identity;
    with_caveat(caveat: impl Into<String>) => convert_to_some;
});
