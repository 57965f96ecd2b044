//! Predicts whether the state slots suffice for one more request group.

use std::collections::BTreeMap;

use super::demand::StateDemand;
use crate::engine::admission::Priority;
use crate::engine::kv_cache::{KvCacheManager, OwnerKind};

/// A group's sequences on hybrid models. Each needs a slot of its own once it has diverged from the others.
#[derive(Clone, Copy, Default)]
struct SequenceCount {
    current: usize,
    peak: usize,
}

/// All counts are summed over the hybrid models.
#[derive(Default)]
pub struct StateAdmission {
    capacity: usize,
    pinned_count: usize,
    running_groups: BTreeMap<Priority, SequenceCount>,
    /// Whether a group has been admitted since the last step.
    has_unmeasured_group: bool,
    finished_group_count: usize,
    finished_peak_sum: usize,
}

impl StateAdmission {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn add_group(&mut self, group: Priority) {
        self.running_groups.insert(group, SequenceCount::default());
        self.has_unmeasured_group = true;
    }

    pub fn remove_group(&mut self, group: Priority) {
        if let Some(count) = self.running_groups.remove(&group) {
            self.finished_group_count += 1;
            self.finished_peak_sum += count.peak;
        }
    }

    pub fn record_usage(&mut self, caches: &[KvCacheManager], demands: &[StateDemand]) {
        let pools = caches.iter().filter_map(|cache| cache.states.as_ref());
        let owners = pools.flat_map(|pool| pool.iter_owners().flatten());
        self.pinned_count = owners.filter(|owner| owner.kind == OwnerKind::PinnedPrefix).count();
        self.has_unmeasured_group = false;
        self.running_groups.values_mut().for_each(|count| count.current = 0);
        for demand in demands {
            if let Some(count) = self.running_groups.get_mut(&demand.owner.priority.get_group()) {
                count.current += 1;
                count.peak = count.peak.max(count.current);
            }
        }
    }

    /// Assumes that each group will reach the mean peak of the finished groups. Until one has finished, it assumes
    /// the highest peak so far, and admits one group per step.
    pub fn can_admit_group(&self) -> bool {
        let counts = self.running_groups.values();
        let expected_peak = match self.finished_group_count {
            0 if self.has_unmeasured_group => return false,
            0 => counts.clone().map(|count| count.peak).max().unwrap_or(0),
            group_count => self.finished_peak_sum.div_ceil(group_count),
        };
        let expected_peak = expected_peak.max(1);
        let demand: usize =
            counts.map(|count| count.current + expected_peak.saturating_sub(count.peak)).sum();
        self.pinned_count + demand + expected_peak <= self.capacity
    }
}
