//! The nodes whose recurrent state a later step is expected to need.

use std::collections::BTreeMap;

use super::StatePlanner;
use crate::engine::admission::Priority;
use crate::engine::kv_cache::{KvCacheManager, NodeId, OwnerKind, StateOwner};
use crate::engine::request_state::{
    GenerateState, HiddenStateMean, LogprobState, PrefixHandle, RequestState,
};
use crate::engine::{ModelId, RequestId};

/// Bounds the states that a client reserves with prompts that it never continues.
const MAX_IDLE_SEQUENCES: usize = 16;

/// `owner` will continue from the state after `node`.
pub struct StateDemand {
    model: ModelId,
    node: NodeId,
    pub(super) owner: StateOwner,
}

/// One agent's sequence, whose request reached its `max_tokens`. Its group references it.
struct IdleSequence {
    end: PrefixHandle,
    /// The last node of its prompt, which identifies the agent.
    prompt_end: NodeId,
}

/// By client, the hybrid models' sequences that await their next turn, oldest first.
#[derive(Default)]
pub struct IdleSequences(BTreeMap<Priority, Vec<IdleSequence>>);

impl IdleSequences {
    /// Forgets the sequences that the new request of `client` continues.
    pub fn record_start(&mut self, caches: &[KvCacheManager], client: Priority, state: &GenerateState) {
        if let Some(sequences) = self.0.get_mut(&client) {
            for IdleSequence { end, prompt_end } in iter_sequences(caches, state) {
                sequences.retain(|idle| (idle.end.model, idle.prompt_end) != (end.model, prompt_end));
            }
        }
    }

    /// For an ended request whose group retains its sequences.
    pub fn record_end(&mut self, caches: &[KvCacheManager], client: Priority, state: &GenerateState) {
        if state.remaining_tokens == 0 {
            let sequences = self.0.entry(client).or_default();
            sequences.extend(iter_sequences(caches, state));
            sequences.drain(..sequences.len().saturating_sub(MAX_IDLE_SEQUENCES));
        }
    }

    pub fn count_sequences(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    pub fn remove_group(&mut self, group: Priority) {
        self.0.retain(|client, _| client.get_group() != group);
    }

    /// The demands of the pending `requests`, which are in id order, and of their clients' idle sequences. A client
    /// without a pending request has usually finished.
    pub fn list_demands<'a>(
        &self,
        caches: &[KvCacheManager],
        requests: impl Iterator<Item = (RequestId, &'a RequestState)>,
    ) -> Vec<StateDemand> {
        let (mut demands, mut previous_client) = (Vec::new(), None);
        for (id, state) in requests {
            let owner = id.to_state_owner();
            let mut add_demand = |PrefixHandle { model, node }, has_row: bool| {
                let node = if has_row { node } else { caches[model].tree.get_parent(node) };
                demands.push(StateDemand { model, node, owner });
            };
            match state {
                RequestState::Generate(state) => {
                    let is_scheduled = state.is_sample_scheduled(caches);
                    state.prefixes.iter().for_each(|&prefix| add_demand(prefix, is_scheduled));
                }
                RequestState::Logprobs(LogprobState { prefixes, targets, scheduled_count, .. }) => {
                    if let Some(&(node, _)) = targets.get(*scheduled_count) {
                        add_demand(PrefixHandle { node, ..prefixes[0] }, false);
                    }
                }
                RequestState::HiddenState(HiddenStateMean { prefixes, nodes, scheduled_count, .. }) => {
                    if let Some(&node) = nodes.get(*scheduled_count) {
                        add_demand(PrefixHandle { node, ..prefixes[0] }, false);
                    }
                }
            }
            if previous_client.replace(id.priority) != Some(id.priority) {
                let owner = StateOwner { kind: OwnerKind::IdleSequence, ..owner };
                let ends = self.0.get(&id.priority).into_iter().flatten().map(|idle| idle.end);
                demands.extend(ends.map(|PrefixHandle { model, node }| StateDemand { model, node, owner }));
            }
        }
        demands.retain(|demand| caches[demand.model].states.is_some());
        demands
    }
}

fn iter_sequences(caches: &[KvCacheManager], state: &GenerateState) -> impl Iterator<Item = IdleSequence> {
    let sequences = state.prefixes.iter().zip(&state.prompt_lengths);
    sequences.filter(|(end, _)| caches[end.model].states.is_some()).map(|(&end, &prompt_length)| {
        IdleSequence { end, prompt_end: caches[end.model].tree.get_ancestor(end.node, prompt_length) }
    })
}

/// Makes each of `demands` for `model`, and each pinned prefix, an owner of its nearest snapshot or row in `planner`.
pub fn assign_owners(
    cache: &mut KvCacheManager,
    planner: &mut StatePlanner,
    model: ModelId,
    demands: &[StateDemand],
) {
    let KvCacheManager { tree, states: Some(pool), .. } = cache else { return };
    pool.clear_owners();
    // A request at a pinned prompt needs the logits of its last token, and so the state before that.
    let pinned_nodes = pool.list_pinned_nodes().into_iter().map(|node| tree.get_parent(node));
    let pinned_demands = pinned_nodes.filter(|&node| tree[node].page.is_some()).map(|node| (node, None));
    let demands = demands.iter().filter(|demand| demand.model == model);
    for (node, owner) in demands.map(|demand| (demand.node, Some(demand.owner))).chain(pinned_demands) {
        let add_owner = |current: &mut Option<StateOwner>, priority: Priority| {
            let owner = owner.unwrap_or(StateOwner::from_pinned_prefix(priority));
            *current = Some(current.map_or(owner, |current| current.min(owner)));
        };
        for node in tree.iter_path(node).skip_while(|&node| tree[node].page.is_none()) {
            if let Some(slot) = pool.find_slot(node) {
                let snapshot = pool.get_snapshot(slot);
                add_owner(&mut snapshot.owner, snapshot.max_priority);
                break;
            } else if let Some(row) = planner.find_row(node) {
                add_owner(&mut row.owner, row.priority);
                break;
            }
        }
    }
    pool.remove_superseded();
}
