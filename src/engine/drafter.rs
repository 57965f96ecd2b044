//! Speculative decoding: selects the draft tokens that fill the spare rows of a memory-bound step.
//!
//! A draft is an ordinary row and sample at the node of a predicted token. A request reaches that node only if it
//! samples the token, and then finds its next sample already scheduled, so drafts cannot change any output.

use smallvec::SmallVec;

use super::admission::Priority;
use super::kv_cache::{KvCacheManager, OutOfPages, PageAccess, StateClaim};
use super::model_runner::ModelInfo;
use super::ngram_table::NgramTable;
use super::request_state::{GenerateState, PrefixHandle};
use super::scheduler_output::SchedulerOutput;
use crate::tokenizer::Token;

/// No draft is added to a step with this many sampler tasks. Any number of requests can share one row.
const MAX_SAMPLER_TASKS: usize = 256;

/// The next draft token of one request.
struct Candidate<'a> {
    priority: Priority,
    state: &'a GenerateState,
    /// The request's sequences with the drafts before `token`. The step holds their references.
    parents: SmallVec<[PrefixHandle; 1]>,
    token: Token,
    /// The number of the request's draft tokens, including `token`.
    depth: usize,
    /// The estimated probability that all of them are accepted.
    probability: f32,
}

pub struct Drafter {
    /// Indexed by model id.
    tables: Vec<NgramTable>,
}

impl Drafter {
    pub fn new(model_count: usize) -> Self {
        Self { tables: (0..model_count).map(|_| NgramTable::default()).collect() }
    }

    /// Records the tokens that `output` prefills.
    pub fn record_prefill(&mut self, caches: &[KvCacheManager], output: &SchedulerOutput) {
        for ((table, KvCacheManager { tree, .. }), batch) in
            self.tables.iter_mut().zip(caches).zip(&output.batches)
        {
            for node in batch.iter_prefill_nodes() {
                table.record_token(tree, tree.get_parent(node), tree.get_token(node));
            }
        }
    }

    pub fn record_sample(&mut self, caches: &[KvCacheManager], prefix: PrefixHandle, token: Token) {
        self.tables[prefix.model].record_sample(&caches[prefix.model].tree, prefix.node, token);
    }

    /// Adds drafts for `requests`, whose next samples are all in `output`, most probable first.
    pub fn add_drafts<'a>(
        &self,
        output: &mut SchedulerOutput,
        caches: &mut [KvCacheManager],
        models: &[ModelInfo],
        requests: impl Iterator<Item = (Priority, &'a GenerateState)>,
    ) {
        let mut candidates = Vec::from_iter(requests.filter_map(|(priority, state)| {
            let parents = state.prefixes.clone();
            let empty_draft = Candidate { priority, state, parents, token: 0, depth: 0, probability: 1.0 };
            self.extend_draft(caches, models, empty_draft)
        }));
        while output.logits_consumers.len() < MAX_SAMPLER_TASKS
            && let Some(index) = (0..candidates.len())
                .max_by(|&a, &b| candidates[a].probability.total_cmp(&candidates[b].probability))
        {
            let candidate = candidates.swap_remove(index);
            let acquire_child = |parent: &PrefixHandle| PrefixHandle {
                node: caches[parent.model].acquire_node(parent.node, &[&[candidate.token]]),
                ..*parent
            };
            let prefixes: SmallVec<[_; 1]> = candidate.parents.iter().map(acquire_child).collect();
            let is_added = should_compute_draft(output, caches, models, &prefixes, candidate.probability)
                && add_draft(output, caches, &candidate, &prefixes).is_ok();
            prefixes.iter().for_each(|prefix| prefix.release(caches));
            if is_added {
                candidates.extend(self.extend_draft(
                    caches,
                    models,
                    Candidate { parents: prefixes, ..candidate },
                ));
            }
        }
    }

    /// Predicts the token after `draft.parents`. Returns `None` if no sample of the request can follow it.
    fn extend_draft<'a>(
        &self,
        caches: &[KvCacheManager],
        models: &[ModelInfo],
        draft: Candidate<'a>,
    ) -> Option<Candidate<'a>> {
        let first = draft.parents[0];
        let prediction = self.tables[first.model].predict_token(&caches[first.model].tree, first.node)?;
        let (token, depth) = (prediction.token, draft.depth + 1);
        let can_extend = |&PrefixHandle { model, node }: &PrefixHandle| {
            // Beyond `max_short_length`, the whole sequence needs a new prefill.
            caches[model].tree.get_length(node) != caches[model].max_short_length
                && (token as usize) < models[model].usable_token_count
                && !models[model].is_stop_token(token)
        };
        let probability = draft.probability * prediction.probability;
        (depth < draft.state.remaining_tokens && draft.parents.iter().all(can_extend)).then_some(Candidate {
            token,
            depth,
            probability,
            ..draft
        })
    }
}

/// Whether the missing rows of `prefixes` fit without evicting a referenced page, and `probability` exceeds their
/// relative cost; see [`BatchLimits::max_draft_step_rows`](crate::backend::BatchLimits::max_draft_step_rows).
fn should_compute_draft(
    output: &SchedulerOutput,
    caches: &[KvCacheManager],
    models: &[ModelInfo],
    prefixes: &[PrefixHandle],
    probability: f32,
) -> bool {
    prefixes.iter().all(|&PrefixHandle { model, node }| {
        let batch = &output.batches[model];
        batch.has_logits(node)
            || (probability * models[model].limits.max_draft_step_rows as f32 > batch.get_row_count() as f32
                && batch.has_capacity(prefixes.len())
                && caches[model].count_available_pages() >= prefixes.len())
    })
}

fn add_draft(
    output: &mut SchedulerOutput,
    caches: &mut [KvCacheManager],
    candidate: &Candidate,
    prefixes: &[PrefixHandle],
) -> Result<(), OutOfPages> {
    let Candidate { priority, state, depth, .. } = *candidate;
    let access =
        PageAccess { step: output.step, priority, first_priority: priority, claim: StateClaim::Draft };
    let key = state.build_draft_key(caches, prefixes, depth);
    output.add_draft(caches, prefixes, key, access)
}
