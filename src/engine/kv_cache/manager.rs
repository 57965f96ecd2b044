//! Maps one model's prefix tree nodes to KV pages, and reference-counts, allocates and evicts them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use slab::Slab;

use super::eviction::{EvictionKey, EvictionQueue, PageAccess, PageOwner};
use super::prefix_tree::{NodeId, PrefixTree};
use super::state_pool::StatePool;
use crate::backend::{PAGE_TOKENS, PageCopy, PageId};
use crate::engine::admission::Priority;
use crate::tokenizer::Token;

struct Page {
    /// Only a page without children is evictable, so the whole sequence of a cached node is cached.
    child_count: usize,
    /// The ends of the path whose nodes point to this page. After a fork, copied slots precede `first_node`.
    first_node: NodeId,
    last_node: NodeId,
    /// Whether `first_node` has a nonzero reference count.
    is_referenced: bool,
    /// Whether `last_step` is still being scheduled or running.
    is_pinned: bool,
    last_step: u64,
    last_priority: Priority,
}

/// No page or state slot is free, and none can be evicted at the requester's priority.
pub struct OutOfPages;

pub struct KvCacheManager {
    pub tree: PrefixTree,
    /// `None` for a model without recurrent layers.
    pub states: Option<StatePool>,
    pages: Slab<Page>,
    /// By page id, the page with the preceding [`PAGE_TOKENS`] positions. It is separate from `pages` so that
    /// building a page table stays within the CPU cache.
    parent_pages: Vec<Option<PageId>>,
    /// For a hybrid model, each page by the serial of its first node's parent; see [`Self::transfer_to_fork`].
    pages_by_parent_node: Option<BTreeSet<(u64, PageId)>>,
    page_capacity: usize,
    /// A longer sequence is computed with the long RoPE frequencies, from its first token.
    pub max_short_length: usize,
    /// Whether unreferenced nodes remain until their page is evicted. Every remaining node then has a slot
    /// in some page, which bounds their number by `page_capacity * PAGE_TOKENS`.
    pub enable_prefix_caching: bool,
    eviction_queue: EvictionQueue,
    /// `(step, page)` for every pin, in step order.
    pins: VecDeque<(u64, PageId)>,
    referenced_page_count: usize,
    /// Pages allocated since the start, including freed ones.
    pub allocation_count: usize,
}

impl Page {
    fn get_eviction_key(&self, page: PageId) -> Option<EvictionKey> {
        let owner =
            if self.is_referenced { PageOwner::Client(self.last_priority) } else { PageOwner::PrefixCache };
        let is_evictable = self.child_count == 0 && !self.is_pinned;
        is_evictable.then_some(EvictionKey { owner, last_step: Reverse(self.last_step), page })
    }
}

impl KvCacheManager {
    pub fn new(page_capacity: usize, enable_prefix_caching: bool) -> Self {
        Self {
            tree: PrefixTree::new(),
            states: None,
            pages: Slab::new(),
            parent_pages: Vec::new(),
            pages_by_parent_node: None,
            page_capacity,
            max_short_length: usize::MAX,
            enable_prefix_caching,
            eviction_queue: EvictionQueue::default(),
            pins: VecDeque::new(),
            referenced_page_count: 0,
            allocation_count: 0,
        }
    }

    pub fn with_original_context_length(self, length: Option<usize>) -> Self {
        Self { max_short_length: length.unwrap_or(usize::MAX), ..self }
    }

    pub fn with_state_count(self, state_count: Option<usize>) -> Self {
        let pages_by_parent_node = state_count.map(|_| BTreeSet::new());
        Self { states: state_count.map(StatePool::new), pages_by_parent_node, ..self }
    }

    /// Whether the row of `node` needs no other row before it.
    pub fn is_prefilled(&self, node: NodeId) -> bool {
        match &self.states {
            Some(states) => states.find_slot(self.tree.get_parent(node)).is_some(),
            None => self.tree.iter_path(node).take(2).any(|node| self.tree[node].page.is_some()),
        }
    }

    /// Pages that are free or retained only by the prefix cache.
    pub fn count_available_pages(&self) -> usize {
        self.page_capacity - self.referenced_page_count
    }

    /// The numbers of referenced and of allocated pages.
    pub fn count_used_pages(&self) -> (usize, usize) {
        (self.referenced_page_count, self.pages.len())
    }

    /// Returns the node of the sequence at `start` extended by each of `parts`, with one new reference.
    pub fn acquire_node(&mut self, start: NodeId, parts: &[&[Token]]) -> NodeId {
        let length = self.tree.get_length(start) + parts.iter().map(|tokens| tokens.len()).sum::<usize>();
        let insert =
            if length > self.max_short_length { PrefixTree::insert_long } else { PrefixTree::insert };
        let end = parts.iter().fold(start, |node, tokens| insert(&mut self.tree, node, tokens));
        let mut node = end;
        loop {
            self.tree[node].ref_count += 1;
            if self.tree[node].ref_count > 1 {
                return end;
            }
            self.set_referenced(node, true);
            node = self.tree.get_parent(node);
        }
    }

    /// Drops a reference from [`Self::acquire_node`], and frees the nodes and pages that are no longer retained.
    pub fn release_node(&mut self, end: NodeId) {
        let mut node = end;
        loop {
            self.tree[node].ref_count -= 1;
            if self.tree[node].ref_count > 0 {
                return self.prune_leaves(end);
            }
            self.set_referenced(node, false);
            node = self.tree.get_parent(node);
        }
    }

    /// Like [`Self::release_node`], but the prefix cache does not retain `node`. Its slot becomes free for a
    /// sibling, which would otherwise fork the page.
    pub fn discard_node(&mut self, node: NodeId) {
        if self.tree[node].is_leaf_with_one_reference() {
            self.free_slot(node);
        }
        self.release_node(node);
    }

    /// Protects the cached part of the sequence at `node` from eviction until `access.step` is unpinned.
    pub fn pin_path(&mut self, node: NodeId, access: PageAccess) {
        let Some(page) = self.tree.iter_path(node).find_map(|node| self.tree[node].page) else { return };
        if self.pages[page].last_step == access.step {
            self.pages[page].last_priority = self.pages[page].last_priority.min(access.priority);
            return;
        }
        self.pins.push_back((access.step, page));
        self.update_page(page, |page| {
            page.is_pinned = true;
            page.last_step = access.step;
            page.last_priority = access.priority;
        });
    }

    /// Removes the pins of every step up to and including `last_step`.
    pub fn unpin_steps(&mut self, last_step: u64) {
        while let Some((step, page)) = self.pins.pop_front_if(|(step, _)| *step <= last_step) {
            // The page may have been freed, or pinned by a later step.
            if self.pages.get(page).is_some_and(|page| page.last_step == step) {
                self.update_page(page, |page| page.is_pinned = false);
            }
        }
    }

    /// Assigns a KV slot to a referenced node whose parent is the root or has a pinned page. If another
    /// sequence occupies that slot of the parent's page, forks the page and returns the copy to perform.
    pub fn allocate_slot(
        &mut self,
        node: NodeId,
        access: PageAccess,
    ) -> Result<Option<PageCopy>, OutOfPages> {
        let (parent, slot) = (self.tree.get_parent(node), self.tree.get_position(node) % PAGE_TOKENS);
        let (page, copy) = match self.tree[parent].page {
            Some(page) if slot > 0 && self.pages[page].last_node == parent => {
                self.pages[page].last_node = node;
                (page, None)
            }
            Some(source) if slot > 0 => {
                let fork = self.allocate_page(self.parent_pages[source], node, access)?;
                (fork, Some(PageCopy { source, destination: fork, token_count: slot }))
            }
            previous_page => (self.allocate_page(previous_page, node, access)?, None),
        };
        self.tree[node].page = Some(page);
        Ok(copy)
    }

    /// Appends to `page_table` the pages of the sequence at `node`, in position order.
    pub fn append_page_table(&self, node: NodeId, page_table: &mut Vec<PageId>) {
        let start = page_table.len();
        page_table.extend(std::iter::successors(self.tree[node].page, |&page| self.parent_pages[page]));
        page_table[start..].reverse();
    }

    fn allocate_page(
        &mut self,
        parent: Option<PageId>,
        node: NodeId,
        access: PageAccess,
    ) -> Result<PageId, OutOfPages> {
        if self.pages.len() == self.page_capacity {
            self.evict_page(self.eviction_queue.select_victim(access).ok_or(OutOfPages)?);
        }
        if let Some(parent) = parent {
            self.update_page(parent, |parent| parent.child_count += 1);
        }
        let page = self.pages.insert(Page {
            child_count: 0,
            first_node: node,
            last_node: node,
            is_referenced: true,
            is_pinned: true,
            last_step: access.step,
            last_priority: access.priority,
        });
        self.parent_pages.resize(self.parent_pages.len().max(page + 1), None);
        self.parent_pages[page] = parent;
        self.index_page(page, true);
        self.pins.push_back((access.step, page));
        self.referenced_page_count += 1;
        self.allocation_count += 1;
        Ok(page)
    }

    fn evict_page(&mut self, page: PageId) {
        let Page { first_node, last_node, .. } = self.free_page(page);
        let (mut node, end) = (last_node, self.tree.get_parent(first_node));
        while node != end && !self.transfer_to_fork(first_node, node) {
            self.take_page(node);
            node = self.tree.get_parent(node);
        }
        self.prune_leaves(last_node);
    }

    /// Moves the nodes from `first_node` to `last_node`, whose page is being evicted, to a page that forked after them
    /// and so has a copy of their slots. Returns whether there is one. A hybrid model replays cached nodes, so it
    /// requires that their ancestors have a page too.
    fn transfer_to_fork(&mut self, first_node: NodeId, last_node: NodeId) -> bool {
        let Some(index) = &self.pages_by_parent_node else { return false };
        let serial = self.tree[last_node].serial;
        let Some(&(_, fork)) = index.range((serial, 0)..(serial + 1, 0)).next() else { return false };
        self.index_page(fork, false);
        self.pages[fork].first_node = first_node;
        self.index_page(fork, true);
        let (mut node, end) = (last_node, self.tree.get_parent(first_node));
        while node != end {
            self.tree[node].page = Some(fork);
            node = self.tree.get_parent(node);
        }
        if self.tree[first_node].ref_count > 0 && !self.pages[fork].is_referenced {
            self.set_referenced(first_node, true);
        }
        true
    }

    /// Adds `page` to `pages_by_parent_node`, or removes it.
    fn index_page(&mut self, page: PageId, is_present: bool) {
        if let Some(index) = &mut self.pages_by_parent_node {
            let key = (self.tree[self.tree.get_parent(self.pages[page].first_node)].serial, page);
            _ = if is_present { index.insert(key) } else { index.remove(&key) };
        }
    }

    fn free_page(&mut self, id: PageId) -> Page {
        self.index_page(id, false);
        let page = self.pages.remove(id);
        debug_assert_eq!(page.child_count, 0);
        self.eviction_queue.replace_key(page.get_eviction_key(id), None);
        self.referenced_page_count -= usize::from(page.is_referenced);
        if let Some(parent) = self.parent_pages[id] {
            self.update_page(parent, |parent| parent.child_count -= 1);
        }
        page
    }

    /// Marks `node` as uncached. Its snapshot is freed too, since a continuation also needs its keys and values.
    fn take_page(&mut self, node: NodeId) -> Option<PageId> {
        if let Some(states) = &mut self.states {
            states.remove_snapshot(node);
        }
        self.tree[node].page.take()
    }

    /// Frees the slot of a leaf, if it has one, and its page if no other node has a slot in it.
    fn free_slot(&mut self, node: NodeId) {
        match self.take_page(node) {
            Some(page) if self.pages[page].first_node == node => _ = self.free_page(page),
            Some(page) => self.pages[page].last_node = self.tree.get_parent(node),
            None => {}
        }
    }

    /// Removes `node` and then its ancestors, while they are unreferenced leaves outside the prefix cache.
    fn prune_leaves(&mut self, mut node: NodeId) {
        while self.tree[node].is_unreferenced_leaf() {
            if self.enable_prefix_caching && self.tree[node].page.is_some() {
                return;
            }
            let parent = self.tree.get_parent(node);
            self.free_slot(node);
            self.tree.remove_leaf(node);
            node = parent;
        }
    }

    /// Records that the reference count of `node` has changed from or to zero.
    fn set_referenced(&mut self, node: NodeId, is_referenced: bool) {
        let Some(page) = self.tree[node].page.filter(|&page| self.pages[page].first_node == node) else {
            return;
        };
        self.update_page(page, |page| page.is_referenced = is_referenced);
        if is_referenced {
            self.referenced_page_count += 1;
        } else {
            self.referenced_page_count -= 1;
        }
    }

    /// Applies `update` and keeps the eviction queue consistent with the result.
    fn update_page(&mut self, id: PageId, update: impl FnOnce(&mut Page)) {
        let page = &mut self.pages[id];
        let old_key = page.get_eviction_key(id);
        update(page);
        self.eviction_queue.replace_key(old_key, page.get_eviction_key(id));
    }
}
