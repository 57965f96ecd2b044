//! Causal grouped-query attention over the paged KV cache.
//!
//! Both matrix products are exact integer sums, and the softmax advances in chunks at fixed positions. The result
//! therefore does not depend on which rows of a batch share a page.

mod item_kernel;
mod kv_pages;
mod online_softmax;
mod plan;
mod prefetcher;
mod product;
mod quantization;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use self::item_kernel::{AttentionScratch, LayerAttention};
use self::kv_pages::SLICE_LINES;
use super::CpuBackend;
use super::memory::SharedMutSlice;
use super::simd::dispatch;
pub use kv_pages::KvPages;
pub use plan::AttentionPlan;

thread_local! {
    static SCRATCH: RefCell<AttentionScratch> = RefCell::default();
}

impl KvPages {
    /// Computes `softmax(scale × Q Kᵀ) V` for `layer`. `queries` and `output` are `[row][head][head_size]`.
    /// `sinks` is `[head]`. The keys and values of all rows must already be stored.
    pub fn compute_attention(
        &self,
        cpu: &CpuBackend,
        layer: usize,
        plan: &AttentionPlan,
        (scale, sinks): (f32, Option<&[f32]>),
        queries: &[f32],
        output: &mut [f32],
    ) {
        let (shape, isa) = (self.shape, cpu.isa);
        assert_eq!(queries.len(), plan.row_count * shape.kv_head_count * plan.group_size * shape.head_size);
        let attention = LayerAttention {
            cache: self.as_lines(),
            shape,
            layer,
            group_size: plan.group_size,
            scale,
            sinks,
            slice_offsets: (0..shape.get_head_lines()).step_by(SLICE_LINES).collect(),
            queries,
            output: SharedMutSlice::new(output),
        };
        let items = plan.list_work_items(shape, cpu.pool.thread_count());
        cpu.pool.for_each_index(items.len(), |index| {
            SCRATCH.with_borrow_mut(|scratch| {
                dispatch!(isa, |simd| attention.compute_item(simd, &items[index], scratch))
            });
        });
    }
}
