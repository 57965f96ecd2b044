//! Admission control: a request group starts when the batch needs rows and the KV cache has capacity for it.

use std::collections::{BTreeMap, VecDeque};

use futures::channel::oneshot;

use super::recurrent::StateAdmission;

/// Approximate number of rows that one running group adds to each step.
const ROWS_PER_GROUP: usize = 4;
/// Page estimates are corrected by the usage of finished groups. The uncorrected estimate has the weight of
/// this many finished groups.
const ESTIMATE_WEIGHT: usize = 4;

/// A smaller value is a higher priority. With `client_index` 0, it also identifies a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    rank: usize,
    group_serial: u64,
    client_index: usize,
}

impl Priority {
    pub fn with_client_index(self, client_index: usize) -> Self {
        Self { client_index, ..self }
    }

    pub fn get_group(self) -> Self {
        self.with_client_index(0)
    }
}

#[derive(Clone, Copy, Default)]
struct PageUsage {
    estimated: usize,
    allocated: usize,
}

struct WaitingGroup {
    estimated_pages: usize,
    on_admitted: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct AdmissionController {
    /// `None` if no model has recurrent layers.
    pub states: Option<StateAdmission>,
    waiting_groups: BTreeMap<Priority, WaitingGroup>,
    running_groups: BTreeMap<Priority, PageUsage>,
    /// Summed over all finished groups.
    finished_usage: PageUsage,
    /// Callers that open more groups when none is waiting.
    capacity_waiters: VecDeque<oneshot::Sender<()>>,
    /// Unused row capacity of the last scheduled step, minus [`ROWS_PER_GROUP`] for each group admitted since.
    row_deficit: usize,
    last_group_serial: u64,
}

impl AdmissionController {
    /// Queues a new group. The receiver completes when it is admitted.
    pub fn enqueue_group(
        &mut self,
        rank: usize,
        estimated_pages: usize,
    ) -> (Priority, oneshot::Receiver<()>) {
        self.last_group_serial += 1;
        let group = Priority { rank, group_serial: self.last_group_serial, client_index: 0 };
        let (on_admitted, receiver) = oneshot::channel();
        self.waiting_groups.insert(group, WaitingGroup { estimated_pages, on_admitted });
        (group, receiver)
    }

    /// The receiver completes when the batch needs rows and no group is waiting.
    pub fn add_capacity_waiter(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.capacity_waiters.push_back(sender);
        receiver
    }

    pub fn record_allocations(&mut self, client: Priority, page_count: usize) {
        if page_count > 0 {
            self.running_groups.entry(client.get_group()).and_modify(|usage| usage.allocated += page_count);
        }
    }

    pub fn remove_group(&mut self, group: Priority) {
        self.waiting_groups.remove(&group);
        self.states.iter_mut().for_each(|states| states.remove_group(group));
        if let Some(usage) = self.running_groups.remove(&group) {
            self.finished_usage.estimated += usage.estimated;
            self.finished_usage.allocated += usage.allocated;
        }
    }

    pub fn set_row_deficit(&mut self, row_count: usize) {
        self.row_deficit = row_count;
    }

    /// Admits one group or wakes one capacity waiter, and returns whether it did. An idle engine ignores the
    /// row, page and state limits, which guarantees progress.
    pub fn admit_next(&mut self, available_pages: usize, is_idle: bool) -> bool {
        if !is_idle && self.row_deficit == 0 {
            return false;
        }
        // Sending fails only if the caller was cancelled, in which case nothing remains to be done.
        let Some((&group, &WaitingGroup { estimated_pages, .. })) = self.waiting_groups.first_key_value()
        else {
            return self.capacity_waiters.pop_front().map(|waiter| waiter.send(())).is_some();
        };
        let usage = PageUsage { estimated: estimated_pages, allocated: 0 };
        let has_states = self.states.as_ref().is_none_or(StateAdmission::can_admit_group);
        if !is_idle && (!has_states || self.predict_page_demand(usage) > available_pages as f64) {
            return false;
        }
        self.states.iter_mut().for_each(|states| states.add_group(group));
        self.running_groups.insert(group, usage);
        self.row_deficit = self.row_deficit.saturating_sub(ROWS_PER_GROUP);
        self.waiting_groups.remove(&group).map(|waiting| waiting.on_admitted.send(())).is_some()
    }

    /// The pages that the running groups and `new_group` have yet to allocate.
    fn predict_page_demand(&self, new_group: PageUsage) -> f64 {
        let prior = ESTIMATE_WEIGHT * new_group.estimated + 1;
        let PageUsage { estimated, allocated } = self.finished_usage;
        let correction = (allocated + prior) as f64 / (estimated + prior) as f64;
        let groups = self.running_groups.values().chain([&new_group]);
        groups.map(|usage| (usage.estimated as f64 * correction - usage.allocated as f64).max(0.0)).sum()
    }
}
