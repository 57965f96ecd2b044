//! The order in which KV pages are evicted.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::StateClaim;
use crate::backend::PageId;
use crate::engine::admission::Priority;

/// The step and request for which a page is pinned or allocated.
#[derive(Clone, Copy)]
pub struct PageAccess {
    pub step: u64,
    pub priority: Priority,
    /// Priority of the first pending request. Pages last used at a higher priority have no pending request
    /// and can be evicted, so the first request can evict any unpinned page, which guarantees progress.
    pub first_priority: Priority,
    /// The recurrent states that the request may evict.
    pub claim: StateClaim,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PageOwner {
    /// The page is referenced, and was last used at this priority.
    Client(Priority),
    /// Only the prefix cache retains the page.
    PrefixCache,
}

/// Greater keys are evicted first: by owner, then least recently used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionKey {
    pub owner: PageOwner,
    pub last_step: Reverse<u64>,
    pub page: PageId,
}

/// The evictable pages: those that are unpinned and have no child page.
#[derive(Default)]
pub struct EvictionQueue(BTreeSet<EvictionKey>);

impl EvictionQueue {
    /// Updates one page's key. `None` means that the page is not evictable.
    pub fn replace_key(&mut self, old_key: Option<EvictionKey>, new_key: Option<EvictionKey>) {
        if old_key != new_key {
            if let Some(key) = old_key {
                self.0.remove(&key);
            }
            self.0.extend(new_key);
        }
    }

    /// Selects, in order of preference, an unreferenced page, a page of a client without pending requests, or
    /// a page of the lowest-priority client unless that priority is higher than `access.priority`. Plain LRU
    /// over referenced pages would evict exactly the agent whose turn is next.
    pub fn select_victim(&self, access: PageAccess) -> Option<PageId> {
        let last = self.0.last()?;
        let PageOwner::Client(lowest_priority) = last.owner else { return Some(last.page) };
        let first_active = EvictionKey {
            owner: PageOwner::Client(access.first_priority),
            last_step: Reverse(u64::MAX),
            page: 0,
        };
        let inactive = self.0.range(..first_active).next_back();
        inactive.or((lowest_priority >= access.priority).then_some(last)).map(|key| key.page)
    }
}
