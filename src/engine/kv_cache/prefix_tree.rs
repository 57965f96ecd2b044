//! One model's token sequences as paths in a tree, with one node per token.
//!
//! KV pages and memoized samples are attached to nodes, so equal prefixes share them. Consecutive nodes are
//! stored contiguously in segments: a lookup compares slices and probes the hash map only where paths fork.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::sample_table::SampleTable;
use crate::backend::PageId;
use crate::tokenizer::{Token, compute_common_prefix_len};

/// Valid until its node is removed, after which it may be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId {
    segment: usize,
    offset: usize,
}

/// The empty sequence. It is permanently referenced.
pub const ROOT: NodeId = NodeId { segment: 0, offset: 0 };

/// Set in every stored token of a sequence that is computed with the long RoPE frequencies. Its keys and values
/// differ at every position, so it shares no node with a shorter sequence.
const LONG_ROPE_FLAG: Token = 1 << 31;

#[derive(Default)]
pub struct Node {
    /// Identifies the node's sequence. Unlike a [`NodeId`], it is never reused.
    pub serial: u64,
    /// A page with the keys and values of this token and of the preceding tokens in the same page.
    pub page: Option<PageId>,
    /// Next-token samples. They remain when `page` is evicted.
    pub samples: SampleTable,
    /// The number of handles to this node, plus the number of children with a nonzero `ref_count`.
    pub(super) ref_count: u32,
    child_count: u32,
}

/// A non-empty path in which each node is the parent of the next.
struct TreeSegment {
    /// The parent of `nodes[0]`.
    parent: NodeId,
    /// The length of the sequence that ends at `nodes[0]`.
    first_length: usize,
    /// Parallel to `nodes`.
    tokens: Vec<Token>,
    nodes: Vec<Node>,
}

pub struct PrefixTree {
    segments: Slab<TreeSegment>,
    /// Every segment except the root's, by its parent and first token.
    branches: FxHashMap<(NodeId, Token), usize>,
    last_serial: u64,
}

impl Node {
    pub fn is_unreferenced_leaf(&self) -> bool {
        self.ref_count == 0 && self.child_count == 0
    }

    pub fn is_leaf_with_one_reference(&self) -> bool {
        self.ref_count == 1 && self.child_count == 0
    }

    pub fn is_fork(&self) -> bool {
        self.child_count > 1
    }
}

impl PrefixTree {
    pub fn new() -> Self {
        let root = Node { ref_count: 1, ..Node::default() };
        let mut segments = Slab::new();
        segments.insert(TreeSegment { parent: ROOT, first_length: 0, tokens: vec![0], nodes: vec![root] });
        Self { segments, branches: FxHashMap::default(), last_serial: 0 }
    }

    pub fn get_parent(&self, node: NodeId) -> NodeId {
        match node.offset {
            0 => self.segments[node.segment].parent,
            offset => NodeId { offset: offset - 1, ..node },
        }
    }

    /// The node of the first `length` tokens of the sequence at `node`, which has at least that many.
    pub fn get_ancestor(&self, mut node: NodeId, length: usize) -> NodeId {
        while self.segments[node.segment].first_length > length {
            node = self.segments[node.segment].parent;
        }
        NodeId { offset: length - self.segments[node.segment].first_length, ..node }
    }

    pub fn get_token(&self, node: NodeId) -> Token {
        self.segments[node.segment].tokens[node.offset] & !LONG_ROPE_FLAG
    }

    pub fn uses_long_rope(&self, node: NodeId) -> bool {
        self.segments[node.segment].tokens[node.offset] & LONG_ROPE_FLAG != 0
    }

    /// The length of the sequence that ends at `node`.
    pub fn get_length(&self, node: NodeId) -> usize {
        self.segments[node.segment].first_length + node.offset
    }

    /// The zero-based position of the node's token in its sequence. `node` must not be [`ROOT`].
    pub fn get_position(&self, node: NodeId) -> usize {
        self.get_length(node) - 1
    }

    /// `node` and its ancestors, deepest first, excluding [`ROOT`].
    pub fn iter_path(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |&node| Some(self.get_parent(node)))
            .take_while(|&node| node != ROOT)
    }

    /// Returns the node of the sequence at `node` extended by `tokens`, creating the nodes that are missing.
    pub fn insert(&mut self, mut node: NodeId, mut tokens: &[Token]) -> NodeId {
        loop {
            let match_length =
                compute_common_prefix_len(&self.segments[node.segment].tokens[node.offset + 1..], tokens);
            node.offset += match_length;
            tokens = &tokens[match_length..];
            let Some(&token) = tokens.first() else { return node };
            let Some(&segment) = self.branches.get(&(node, token)) else {
                return self.append_tokens(node, tokens);
            };
            (node, tokens) = (NodeId { segment, offset: 0 }, &tokens[1..]);
        }
    }

    /// Like [`Self::insert`], for a sequence with the long RoPE frequencies. The sequence at `node` may have the
    /// short ones.
    pub fn insert_long(&mut self, node: NodeId, tokens: &[Token]) -> NodeId {
        let start = if self.uses_long_rope(node) { node } else { ROOT };
        let short_path = self.iter_path(node).take_while(|&node| node != start);
        let mut flagged = Vec::from_iter(short_path.map(|node| self.get_token(node)));
        flagged.reverse();
        flagged.extend(tokens);
        flagged.iter_mut().for_each(|token| *token |= LONG_ROPE_FLAG);
        self.insert(start, &flagged)
    }

    /// Removes a node that has no children.
    pub fn remove_leaf(&mut self, node: NodeId) {
        let parent = self.get_parent(node);
        self[parent].child_count -= 1;
        if node.offset == 0 {
            let segment = self.segments.remove(node.segment);
            self.branches.remove(&(parent, segment.tokens[0]));
            return;
        }
        let segment = &mut self.segments[node.segment];
        segment.tokens.pop();
        segment.nodes.pop();
        // Keeps memory proportional to the node count when only a short prefix of a long segment remains.
        if 4 * segment.nodes.len() < segment.nodes.capacity() {
            segment.tokens.shrink_to_fit();
            segment.nodes.shrink_to_fit();
        }
    }

    /// Excludes the root.
    #[cfg(test)]
    pub fn count_nodes(&self) -> usize {
        self.segments.iter().map(|(_, segment)| segment.nodes.len()).sum::<usize>() - 1
    }

    /// Adds a path of `tokens` below `parent`, which has no child for `tokens[0]`. Returns its last node.
    fn append_tokens(&mut self, parent: NodeId, tokens: &[Token]) -> NodeId {
        self[parent].child_count += 1;
        let parent_segment = &self.segments[parent.segment];
        let index = if parent.offset + 1 == parent_segment.nodes.len() {
            parent.segment
        } else {
            let first_length = parent_segment.first_length + parent.offset + 1;
            let index = self.segments.insert(TreeSegment {
                parent,
                first_length,
                tokens: Vec::new(),
                nodes: Vec::new(),
            });
            self.branches.insert((parent, tokens[0]), index);
            index
        };
        let segment = &mut self.segments[index];
        segment.tokens.extend_from_slice(tokens);
        segment.nodes.extend((1..=tokens.len()).map(|depth| Node {
            serial: self.last_serial + depth as u64,
            child_count: u32::from(depth < tokens.len()),
            ..Node::default()
        }));
        self.last_serial += tokens.len() as u64;
        NodeId { segment: index, offset: segment.nodes.len() - 1 }
    }
}

impl Index<NodeId> for PrefixTree {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.segments[node.segment].nodes[node.offset]
    }
}

impl IndexMut<NodeId> for PrefixTree {
    fn index_mut(&mut self, node: NodeId) -> &mut Node {
        &mut self.segments[node.segment].nodes[node.offset]
    }
}
