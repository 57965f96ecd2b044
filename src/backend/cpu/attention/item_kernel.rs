//! The attention of one work item: for each chunk, the dot products with the keys, the softmax, and the weighted
//! sum of the values.

use bytemuck::cast_slice_mut;

use super::kv_pages::Line;
use super::online_softmax::{ChunkView, OnlineSoftmax};
use super::plan::{Chunk, WorkItem};
use super::prefetcher::Prefetcher;
use super::product::SliceProduct;
use super::quantization::{CHUNK_PAGES, HeadKind, QuantVector, quantize_head};
use crate::backend::KvShape;
use crate::backend::cpu::memory::{AlignedBuffer, SharedMutSlice};
use crate::backend::cpu::simd::{IntegerSimd, LANES};

/// The lines of dot products per query. An odd number maps the rows of a tile to different cache sets.
const DOT_STRIDE: usize = CHUNK_PAGES | 1;

/// A thread's buffers.
#[derive(Default)]
pub struct AttentionScratch {
    read_offsets: Vec<usize>,
    buffers: QueryBuffers,
}

/// The index `query` is that of `[kv_head][row][head_in_group]` within a work item.
#[derive(Default)]
struct QueryBuffers {
    /// `[query]`.
    softmaxes: Vec<OnlineSoftmax>,
    /// `[slice][query]`.
    queries: Vec<QuantVector>,
    /// `[query][DOT_STRIDE]` lines: the dot products with one chunk's keys.
    dots: AlignedBuffer,
    /// `[page][query]`, for one chunk.
    weights: Vec<QuantVector>,
    /// `[query][slice]` lines: one chunk's `weights × values`.
    chunk_sums: AlignedBuffer,
    /// `[query][head_size]`, before division by the softmax denominator.
    weighted_values: AlignedBuffer,
}

/// The arguments that all of a layer's work items share.
pub struct LayerAttention<'a> {
    pub cache: &'a [Line],
    pub shape: KvShape,
    pub layer: usize,
    pub group_size: usize,
    pub scale: f32,
    /// One score per query head.
    pub sinks: Option<&'a [f32]>,
    /// The offset of each slice within a head's keys or values.
    pub slice_offsets: Vec<usize>,
    pub queries: &'a [f32],
    pub output: SharedMutSlice<'a, f32>,
}

impl LayerAttention<'_> {
    /// Computes the output of the item's rows for the query heads that share its KV heads.
    #[inline(always)]
    pub fn compute_item<S: IntegerSimd>(
        &self,
        simd: S,
        item: &WorkItem,
        AttentionScratch { read_offsets, buffers }: &mut AttentionScratch,
    ) {
        let Self { shape, group_size, .. } = *self;
        self.list_reads(item, read_offsets);
        let mut prefetcher = Prefetcher::start(self.cache, read_offsets, shape.get_head_lines());

        let query_count = item.kv_heads.len() * item.block.rows.len() * group_size;
        let head_offsets = item.kv_heads.clone().flat_map(|kv_head| {
            let groups = item.block.rows.iter().map(move |row| row * shape.kv_head_count + kv_head);
            groups
                .flat_map(|group| group * group_size..(group + 1) * group_size)
                .map(|head| head * shape.head_size)
        });
        buffers.reset(query_count, shape);
        for (query, offset) in head_offsets.clone().enumerate() {
            let quants = buffers.queries[query..].iter_mut().step_by(query_count);
            let query_scale =
                quantize_head(simd, HeadKind::Query, &self.queries[offset..][..shape.head_size], quants);
            buffers.softmaxes.push(OnlineSoftmax::new(self.scale * query_scale));
        }

        for chunk in &item.block.chunks {
            self.multiply_keys(simd, item, chunk, &mut prefetcher, buffers);
            self.compute_weights(simd, item, chunk, buffers);
            self.multiply_values(simd, item, chunk, &mut prefetcher, buffers);
            self.accumulate_chunk(simd, item, chunk, buffers);
        }

        let totals = buffers.weighted_values.chunks_exact(shape.head_size).zip(&buffers.softmaxes);
        for (offset, (weighted_values, softmax)) in head_offsets.zip(totals) {
            // SAFETY: each row belongs to one block, and each of a block's KV heads to one work item.
            let output = unsafe { self.output.slice_mut(offset, shape.head_size) };
            let sink = self.sinks.map(|sinks| sinks[offset / shape.head_size % sinks.len()]);
            let inverse_denominator = 1.0 / softmax.get_denominator(sink);
            for (output, weighted_value) in output.iter_mut().zip(weighted_values) {
                *output = weighted_value * inverse_denominator;
            }
        }
    }

    /// Lists the offsets of the keys and values in the order in which [`Self::compute_item`] reads them.
    fn list_reads(&self, item: &WorkItem, read_offsets: &mut Vec<usize>) {
        read_offsets.clear();
        for chunk in &item.block.chunks {
            for get_offset in [KvShape::get_keys_offset, KvShape::get_values_offset] {
                for segment in &chunk.segments {
                    for kv_head in item.kv_heads.clone() {
                        let offset = get_offset(self.shape, self.layer, kv_head);
                        read_offsets
                            .extend(segment.page_offsets.iter().map(|page_offset| page_offset + offset));
                    }
                }
            }
        }
    }

    /// Returns the index of the first query of `kv_head` and of the block's `row`.
    #[inline(always)]
    fn get_first_query(&self, item: &WorkItem, kv_head: usize, row: usize) -> usize {
        ((kv_head - item.kv_heads.start) * item.block.rows.len() + row) * self.group_size
    }

    /// Computes `dots`.
    #[inline(always)]
    fn multiply_keys<S: IntegerSimd>(
        &self,
        simd: S,
        item: &WorkItem,
        chunk: &Chunk,
        prefetcher: &mut Prefetcher,
        buffers: &mut QueryBuffers,
    ) {
        let dots = cast_slice_mut(&mut buffers.dots);
        for segment in &chunk.segments {
            for kv_head in item.kv_heads.clone() {
                let query = self.get_first_query(item, kv_head, segment.rows.start);
                let product = SliceProduct {
                    row_count: segment.rows.len() * self.group_size,
                    left: &buffers.queries[query..],
                    left_stride: buffers.softmaxes.len(),
                    right: &self.cache[self.shape.get_keys_offset(self.layer, kv_head)..],
                    column_offsets: &segment.page_offsets,
                    depth_offsets: &self.slice_offsets,
                    output_stride: DOT_STRIDE,
                    accumulate: false,
                };
                product.compute_product(
                    simd,
                    prefetcher,
                    &mut dots[query * DOT_STRIDE + segment.first_page..],
                );
            }
        }
    }

    /// Converts `dots` to `weights`.
    #[inline(always)]
    fn compute_weights<S: IntegerSimd>(
        &self,
        simd: S,
        item: &WorkItem,
        chunk: &Chunk,
        buffers: &mut QueryBuffers,
    ) {
        let (dots, query_count) = (cast_slice_mut(&mut buffers.dots), buffers.softmaxes.len());
        let mut scores = [[0.0; LANES]; CHUNK_PAGES];
        for kv_head in item.kv_heads.clone() {
            let scales = &self.cache[self.shape.get_scales_offset(self.layer, kv_head)..];
            for span in &chunk.spans {
                let view =
                    ChunkView { scales, page_offsets: &span.page_offsets, positions: span.positions.clone() };
                let first_query = self.get_first_query(item, kv_head, span.row);
                for query in first_query..first_query + self.group_size {
                    let dots = &dots[query * DOT_STRIDE + span.first_page..];
                    let weights = &mut buffers.weights[span.first_page * query_count + query..];
                    buffers.softmaxes[query].add_chunk(simd, &view, dots, &mut scores, weights, query_count);
                }
            }
        }
    }

    /// Computes `chunk_sums`.
    #[inline(always)]
    fn multiply_values<S: IntegerSimd>(
        &self,
        simd: S,
        item: &WorkItem,
        chunk: &Chunk,
        prefetcher: &mut Prefetcher,
        buffers: &mut QueryBuffers,
    ) {
        buffers.chunk_sums.fill(0.0);
        let (sums, query_count) = (cast_slice_mut(&mut buffers.chunk_sums), buffers.softmaxes.len());
        for segment in &chunk.segments {
            for kv_head in item.kv_heads.clone() {
                let query = self.get_first_query(item, kv_head, segment.rows.start);
                let product = SliceProduct {
                    row_count: segment.rows.len() * self.group_size,
                    left: &buffers.weights[segment.first_page * query_count + query..],
                    left_stride: query_count,
                    right: &self.cache[self.shape.get_values_offset(self.layer, kv_head)..],
                    column_offsets: &self.slice_offsets,
                    depth_offsets: &segment.page_offsets,
                    output_stride: self.slice_offsets.len(),
                    accumulate: true,
                };
                product.compute_product(simd, prefetcher, &mut sums[query * product.output_stride..]);
            }
        }
    }

    /// Adds `chunk_sums` to `weighted_values`.
    #[inline(always)]
    fn accumulate_chunk<S: IntegerSimd>(
        &self,
        simd: S,
        item: &WorkItem,
        chunk: &Chunk,
        buffers: &mut QueryBuffers,
    ) {
        let sums: &mut [Line] = cast_slice_mut(&mut buffers.chunk_sums);
        let (totals, slice_count) = (buffers.weighted_values.as_chunks_mut().0, self.slice_offsets.len());
        for kv_head in item.kv_heads.clone() {
            for span in &chunk.spans {
                let first_query = self.get_first_query(item, kv_head, span.row);
                for query in first_query..first_query + self.group_size {
                    let OnlineSoftmax { correction, weight_scale, .. } = buffers.softmaxes[query];
                    for index in query * slice_count..(query + 1) * slice_count {
                        let earlier = simd.mul(simd.load(&totals[index]), simd.splat(correction));
                        let total =
                            simd.mul_add(simd.widen_i32(&sums[index]), simd.splat(weight_scale), earlier);
                        totals[index] = simd.to_array(total);
                    }
                }
            }
        }
    }
}

impl QueryBuffers {
    /// Sizes the buffers for `query_count` queries, and clears `softmaxes` and `weighted_values`.
    fn reset(&mut self, query_count: usize, shape: KvShape) {
        self.softmaxes.clear();
        for (quants, len) in [(&mut self.queries, shape.get_slice_count()), (&mut self.weights, CHUNK_PAGES)]
        {
            quants.resize(quants.len().max(len * query_count), [0; LANES]);
        }
        self.dots.resize(query_count * DOT_STRIDE * LANES);
        self.chunk_sums.resize(query_count * shape.head_size);
        self.weighted_values.resize(query_count * shape.head_size).fill(0.0);
    }
}
