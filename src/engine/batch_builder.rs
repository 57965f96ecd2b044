//! Collects the rows that one model computes in one step.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::kv_cache::{KvCacheManager, NodeId, OutOfPages, PageAccess};
use super::model_runner::ModelInfo;
use super::recurrent::StatePlanner;
use crate::backend::{AttentionRow, Batch, PageCopy, PageId};
use crate::tokenizer::Token;

struct Row {
    node: NodeId,
    token: Token,
    position: usize,
    uses_long_rope: bool,
    needs_logits: bool,
}

/// Rows at consecutive positions of one sequence.
struct SequenceSpan {
    /// A range of `BatchBuilder::rows`.
    rows: Range<usize>,
    /// A range of `BatchBuilder::page_tables`.
    page_table: Range<usize>,
}

/// Row indices refer to the order of insertion; [`Self::build_batch`] reorders the rows.
#[derive(Default)]
pub struct BatchBuilder {
    rows: Vec<Row>,
    spans: Vec<SequenceSpan>,
    /// The page tables of all spans, concatenated.
    page_tables: Vec<PageId>,
    copies: Vec<PageCopy>,
    row_by_node: FxHashMap<NodeId, usize>,
    logit_row_count: usize,
    hidden_state_rows: Vec<usize>,
    max_rows: usize,
    max_logit_rows: usize,
    /// `None` for a model without recurrent layers.
    pub state_planner: Option<StatePlanner>,
}

impl BatchBuilder {
    pub fn new(model: &ModelInfo) -> Self {
        let max_logit_rows = model.limits.get_max_logit_rows(model.config.vocab_size);
        let state_planner = model.is_hybrid().then(StatePlanner::default);
        Self { max_rows: model.limits.max_rows, max_logit_rows, state_planner, ..Self::default() }
    }

    pub fn get_row_count(&self) -> usize {
        self.rows.len()
    }

    /// Whether the batch has a row with the logits of `node`.
    pub fn has_logits(&self, node: NodeId) -> bool {
        self.row_by_node.get(&node).is_some_and(|&row| self.rows[row].needs_logits)
    }

    /// The nodes of the rows without logits.
    pub fn iter_prefill_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.rows.iter().filter(|row| !row.needs_logits).map(|row| row.node)
    }

    /// Whether `row_count` more rows with logits fit. Both limits are strict, with one exception: the
    /// sequences of a pooled request must be sampled in one step, so a limit below their number is raised to it.
    pub fn has_capacity(&self, row_count: usize) -> bool {
        self.rows.len() + row_count <= self.max_rows.max(row_count)
            && self.logit_row_count + row_count <= self.max_logit_rows.max(row_count)
    }

    /// Protects the pages and the recurrent state from which `node` is computed.
    pub fn pin_sequence(&self, cache: &mut KvCacheManager, node: NodeId, access: PageAccess) {
        cache.pin_path(node, access);
        if let Some(planner) = &self.state_planner {
            planner.pin_source(cache, node, access);
        }
    }

    /// Adds rows for the tokens that precede `node` and are uncached or must be replayed, until the batch has
    /// `max_rows` rows (chunked prefill). The sequence must be pinned.
    pub fn add_prefill(
        &mut self,
        cache: &mut KvCacheManager,
        node: NodeId,
        access: PageAccess,
    ) -> Result<(), OutOfPages> {
        let ancestors = match &mut self.state_planner {
            Some(planner) => planner.list_missing_ancestors(cache, node),
            None => cache
                .tree
                .iter_path(node)
                .take_while(|&node| cache.tree[node].page.is_none())
                .skip(1)
                .collect(),
        };
        let first_row = self.rows.len();
        let mut last_node = None;
        let result =
            ancestors.iter().rev().take(self.max_rows.saturating_sub(first_row)).try_for_each(|&node| {
                self.add_row(cache, node, access)?;
                last_node = Some(node);
                Ok(())
            });
        // The rows added before a failure already own their slots, so they must be computed.
        if let Some(last_node) = last_node {
            // A replay may end in a page from which the pinned sequence has forked.
            if self.state_planner.is_some() {
                cache.pin_path(last_node, access);
            }
            self.add_span(cache, first_row, last_node);
        }
        result
    }

    /// Requests the logits of `node`, whose ancestors are cached or in this batch. Returns its row.
    pub fn request_logits(
        &mut self,
        cache: &mut KvCacheManager,
        node: NodeId,
        access: PageAccess,
    ) -> Result<usize, OutOfPages> {
        let row = self.get_or_add_row(cache, node, access)?;
        if !self.rows[row].needs_logits {
            self.rows[row].needs_logits = true;
            self.logit_row_count += 1;
        }
        Ok(row)
    }

    /// Requests the hidden state of `node`, whose ancestors are cached or in this batch.
    pub fn request_hidden_state(
        &mut self,
        cache: &mut KvCacheManager,
        node: NodeId,
        access: PageAccess,
    ) -> Result<(), OutOfPages> {
        let row = self.get_or_add_row(cache, node, access)?;
        self.hidden_state_rows.push(row);
        Ok(())
    }

    /// Returns the batch and, by row, the index in `Batch::logit_rows` of each row that has logits.
    ///
    /// Rows are sorted by page table and position, so that rows with a common prefix are adjacent and
    /// attention loads each shared page once per tile.
    pub fn build_batch(&self) -> (Batch<'_>, Vec<usize>) {
        let mut sorted_spans: Vec<_> =
            self.spans.iter().map(|span| (&self.page_tables[span.page_table.clone()], &span.rows)).collect();
        sorted_spans.sort_by_key(|&(page_table, rows)| (page_table, self.rows[rows.start].position));
        // Spans of one sequence get the same slice, which a device uploads once.
        for index in (1..sorted_spans.len()).rev() {
            let next_table = sorted_spans[index].0;
            if next_table.starts_with(sorted_spans[index - 1].0) {
                sorted_spans[index - 1].0 = next_table;
            }
        }

        let mut batch = Batch { copies: self.copies.clone(), ..Batch::default() };
        let mut batch_indices = vec![0; self.rows.len()];
        let mut logit_indices = vec![0; self.rows.len()];
        for (page_table, rows) in sorted_spans {
            for row in rows.clone() {
                let Row { token, position, uses_long_rope, needs_logits, .. } = self.rows[row];
                batch_indices[row] = batch.rows.len();
                if needs_logits {
                    logit_indices[row] = batch.logit_rows.len();
                    batch.logit_rows.push(batch.rows.len());
                }
                batch.tokens.push(token);
                batch.uses_long_rope.push(uses_long_rope);
                batch.rows.push(AttentionRow { position, pages: page_table });
            }
        }
        batch.hidden_state_rows = self.hidden_state_rows.iter().map(|&row| batch_indices[row]).collect();
        if let Some(planner) = &self.state_planner {
            batch.state_chains = planner.build_chains(&batch_indices);
        }
        (batch, logit_indices)
    }

    /// A node that an earlier step cached is recomputed, which stores the same keys and values again.
    fn get_or_add_row(
        &mut self,
        cache: &mut KvCacheManager,
        node: NodeId,
        access: PageAccess,
    ) -> Result<usize, OutOfPages> {
        if let Some(&row) = self.row_by_node.get(&node) {
            return Ok(row);
        }
        let row = self.rows.len();
        self.add_row(cache, node, access)?;
        self.add_span(cache, row, node);
        Ok(row)
    }

    fn add_row(
        &mut self,
        cache: &mut KvCacheManager,
        node: NodeId,
        access: PageAccess,
    ) -> Result<(), OutOfPages> {
        let reservation = match &mut self.state_planner {
            Some(planner) => Some((planner.reserve_slot(cache, node, access)?, planner)),
            None => None,
        };
        if cache.tree[node].page.is_none() {
            self.copies.extend(cache.allocate_slot(node, access)?);
        }
        if let Some((parent, planner)) = reservation {
            planner.add_row(node, parent, access);
        }
        self.row_by_node.insert(node, self.rows.len());
        let (token, position) = (cache.tree.get_token(node), cache.tree.get_position(node));
        self.rows.push(Row {
            node,
            token,
            position,
            uses_long_rope: cache.tree.uses_long_rope(node),
            needs_logits: false,
        });
        Ok(())
    }

    /// Groups the rows from `first_row` onward, the last of which computes `last_node`.
    fn add_span(&mut self, cache: &KvCacheManager, first_row: usize, last_node: NodeId) {
        let table_start = self.page_tables.len();
        cache.append_page_table(last_node, &mut self.page_tables);
        self.spans.push(SequenceSpan {
            rows: first_row..self.rows.len(),
            page_table: table_start..self.page_tables.len(),
        });
    }
}
