//! Groups the rows of a batch by the KV pages they share, so that each shared page is read once per group.

use std::ops::Range;

use super::prefetcher::STREAM_COUNT;
use super::quantization::CHUNK_PAGES;
use crate::backend::cpu::microkernel::split_into_tiles;
use crate::backend::{AttentionRow, AttentionWindow, KvShape, PAGE_TOKENS};

/// The maximum queries (rows × heads per KV head) in a block: enough to amortize reading a shared page, and
/// few enough that their scores stay in the CPU cache.
const MAX_BLOCK_QUERIES: usize = 24;
/// A block has at most this many times the pages of its longest row. Rows that share less gain nothing from one
/// block, and smaller blocks balance the threads better.
const MAX_BLOCK_PAGE_RATIO: usize = 2;
/// The maximum pages in a segment, so that one head's keys or values stay in the L1 cache.
const MAX_SEGMENT_PAGES: usize = STREAM_COUNT;

/// The maximum queries in a work item, over all of its heads.
const MAX_ITEM_QUERIES: usize = 2 * MAX_BLOCK_QUERIES;
/// The maximum total size of a work item's KV heads. It makes each sequential read 16 KB, beyond which the
/// bandwidth grows little.
const MAX_ITEM_DIMENSIONS: usize = 512;
const MIN_ITEMS_PER_THREAD: usize = 4;

/// Consecutive pages that a range of adjacent rows shares.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct PageSegment {
    /// Indices in [`QueryBlock::rows`].
    pub rows: Range<usize>,
    /// The index of the first page within the chunk.
    pub first_page: usize,
    /// The offset of each page in the KV cache, in lines.
    pub page_offsets: Vec<usize>,
}

/// The part of a chunk that one row attends to.
pub(super) struct RowSpan {
    /// An index in [`QueryBlock::rows`].
    pub row: usize,
    /// The index of the first page within the chunk.
    pub first_page: usize,
    /// The offset of each page in the KV cache, in lines.
    pub page_offsets: Vec<usize>,
    /// The visible positions, counted from the start of the first page.
    pub positions: Range<usize>,
}

/// The work of a block on [`CHUNK_PAGES`] page-table indices, from a multiple of that number.
pub(super) struct Chunk {
    /// One for each row that attends to the chunk.
    pub spans: Vec<RowSpan>,
    pub segments: Vec<PageSegment>,
}

/// Rows that are processed together.
pub(super) struct QueryBlock {
    /// Indices in the batch.
    pub rows: Vec<usize>,
    /// In position order.
    pub chunks: Vec<Chunk>,
}

/// The unit of work of a thread.
pub(super) struct WorkItem<'a> {
    pub block: &'a QueryBlock,
    pub kv_heads: Range<usize>,
}

/// A batch's rows, grouped by shared pages. All layers with the same heads and window use one plan.
pub struct AttentionPlan {
    pub(super) blocks: Vec<QueryBlock>,
    /// The number of query heads per KV head.
    pub(super) group_size: usize,
    pub(in crate::backend) row_count: usize,
}

impl AttentionPlan {
    /// `head_count` is the number of query heads.
    pub fn new(shape: KvShape, head_count: usize, window: AttentionWindow, rows: &[AttentionRow]) -> Self {
        let group_size = head_count / shape.kv_head_count;
        let mut sorted_indices: Vec<usize> = (0..rows.len()).collect();
        // Sorting by page table makes rows with a common prefix adjacent.
        sorted_indices.sort_by_key(|&row| (rows[row].pages, rows[row].position));

        let mut blocks = Vec::new();
        let mut remaining_indices = &sorted_indices[..];
        while !remaining_indices.is_empty() {
            let candidates =
                remaining_indices.iter().take(MAX_BLOCK_QUERIES / group_size).map(|&row| rows[row]);
            let row_indices;
            (row_indices, remaining_indices) =
                remaining_indices.split_at(count_block_rows(candidates).max(1));
            blocks.push(QueryBlock::new(shape, window, rows, row_indices));
        }
        Self { blocks, group_size, row_count: rows.len() }
    }

    /// Divides the KV heads of each block among work items.
    pub(super) fn list_work_items(&self, shape: KvShape, thread_count: usize) -> Vec<WorkItem<'_>> {
        let max_heads = (MAX_ITEM_DIMENSIONS / shape.head_size)
            .min(self.blocks.len() * shape.kv_head_count / (MIN_ITEMS_PER_THREAD * thread_count));
        let mut items = Vec::new();
        for block in &self.blocks {
            let head_count = max_heads.min(MAX_ITEM_QUERIES / (block.rows.len() * self.group_size)).max(1);
            items.extend(
                split_into_tiles(shape.kv_head_count, head_count)
                    .map(|kv_heads| WorkItem { block, kv_heads }),
            );
        }
        // Head-major order keeps a page that several blocks share in the CPU cache.
        items.sort_by_key(|item| item.kv_heads.start);
        items
    }
}

/// Returns how many of the sorted `rows` stay within [`MAX_BLOCK_PAGE_RATIO`].
fn count_block_rows<'a>(rows: impl Iterator<Item = AttentionRow<'a>>) -> usize {
    let (mut previous_pages, mut distinct_count, mut max_count): (&[_], _, _) = (&[], 0, 0);
    rows.take_while(|row| {
        let pages = &row.pages[..=row.position / PAGE_TOKENS];
        distinct_count += pages.len() - pages.iter().zip(previous_pages).take_while(|(a, b)| a == b).count();
        (previous_pages, max_count) = (pages, max_count.max(pages.len()));
        distinct_count <= MAX_BLOCK_PAGE_RATIO * max_count
    })
    .count()
}

impl QueryBlock {
    fn new(shape: KvShape, window: AttentionWindow, batch: &[AttentionRow], row_indices: &[usize]) -> Self {
        let rows = Vec::from_iter(row_indices.iter().map(|&row| batch[row]));
        let last_position = rows.iter().map(|row| row.position).max().unwrap_or(0);
        let chunks = (0..=last_position / PAGE_TOKENS / CHUNK_PAGES)
            .map(|chunk_index| Chunk::new(shape, window, &rows, chunk_index))
            .filter(|chunk| !chunk.spans.is_empty());
        Self { rows: row_indices.to_vec(), chunks: chunks.collect() }
    }
}

impl Chunk {
    fn new(shape: KvShape, window: AttentionWindow, rows: &[AttentionRow], chunk_index: usize) -> Self {
        let chunk_start = chunk_index * CHUNK_PAGES * PAGE_TOKENS;
        let create_span = |(row, &AttentionRow { position, pages }): (usize, &AttentionRow)| {
            let start = window.get_first_position(position).max(chunk_start);
            let end = (position + 1).min(chunk_start + CHUNK_PAGES * PAGE_TOKENS);
            let page_start = start - start % PAGE_TOKENS;
            (start < end).then(|| RowSpan {
                row,
                first_page: (start - chunk_start) / PAGE_TOKENS,
                page_offsets: (pages[start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)].iter())
                    .map(|&page| shape.get_page_offset(page))
                    .collect(),
                positions: start - page_start..end - page_start,
            })
        };
        let spans: Vec<RowSpan> = rows.iter().enumerate().filter_map(create_span).collect();

        let mut segments: Vec<PageSegment> = Vec::new();
        // For each row, the index of the latest segment whose range starts at that row.
        let mut latest_segments = vec![usize::MAX; rows.len()];
        for page_index in 0..CHUNK_PAGES {
            let get_offset =
                |span: &RowSpan| span.page_offsets.get(page_index.checked_sub(span.first_page)?).copied();
            for sharing_spans in spans.chunk_by(|a, b| a.row + 1 == b.row && get_offset(a) == get_offset(b)) {
                let Some(offset) = get_offset(&sharing_spans[0]) else { continue };
                let row_range = sharing_spans[0].row..sharing_spans[0].row + sharing_spans.len();
                match segments.get_mut(latest_segments[row_range.start]) {
                    Some(segment)
                        if segment.rows == row_range
                            && segment.first_page + segment.page_offsets.len() == page_index
                            && segment.page_offsets.len() < MAX_SEGMENT_PAGES =>
                    {
                        segment.page_offsets.push(offset)
                    }
                    _ => {
                        latest_segments[row_range.start] = segments.len();
                        segments.push(PageSegment {
                            rows: row_range,
                            first_page: page_index,
                            page_offsets: vec![offset],
                        });
                    }
                }
            }
        }
        Self { spans, segments }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_page_appears_in_one_segment() {
        let shape = KvShape { layer_count: 1, kv_head_count: 1, head_size: 16 };
        let page_tables: [&[crate::backend::PageId]; 3] = [&[0, 1, 2], &[0, 5, 6], &[0, 1, 3, 4]];
        let rows = page_tables.map(|pages| AttentionRow { position: pages.len() * PAGE_TOKENS - 3, pages });
        let plan = AttentionPlan::new(shape, 1, AttentionWindow::Full, &rows);
        let mut page_ids: Vec<_> = plan.blocks[0].chunks[0]
            .segments
            .iter()
            .flat_map(|segment| &segment.page_offsets)
            .map(|offset| offset / shape.get_page_len())
            .collect();
        page_ids.sort_unstable();
        assert_eq!(page_ids, [0, 1, 2, 3, 4, 5, 6]);
    }
}
