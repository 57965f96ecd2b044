//! The GEMM of unquantized weights. A panel is `[input_size][FLOAT_PANEL_OUTPUTS]`, in the stored type.

use std::marker::PhantomData;

use super::{Linear, LinearInput, LinearKernel, PanelGeometry, QuantParams, RowGroup, for_each_group_item};
use crate::backend::cpu::memory::SharedMutSlice;
use crate::backend::cpu::microkernel::{GemmArgs, GemmElement, MAX_TILE_ROWS, ROW_VECTORS, split_into_tiles};
use crate::backend::cpu::simd::{LANES, Simd, dispatch};
use crate::backend::{CpuBackend, Isa};

const FLOAT_PANEL_OUTPUTS: usize = ROW_VECTORS * LANES;

pub struct FloatKernel<E>(pub PhantomData<fn() -> E>);

impl<E: GemmElement> LinearKernel for FloatKernel<E> {
    fn get_panel_outputs(&self) -> usize {
        FLOAT_PANEL_OUTPUTS
    }

    fn get_panel_bytes(&self, input_size: usize) -> usize {
        input_size * FLOAT_PANEL_OUTPUTS * size_of::<E>()
    }

    fn pack_panel(&self, _: Isa, stored: &[u8], input_size: usize, panel: &mut [u8]) -> bool {
        let stored: &[E] = bytemuck::cast_slice(stored);
        for (input_index, outputs) in
            bytemuck::cast_slice_mut::<_, E>(panel).chunks_exact_mut(FLOAT_PANEL_OUTPUTS).enumerate()
        {
            for (weight, row) in outputs.iter_mut().zip(stored.chunks_exact(input_size)) {
                *weight = row[input_index];
            }
        }
        true
    }

    fn read_row(&self, isa: Isa, panel: &[u8], output_index: usize, row: &mut [f32]) {
        let vectors = bytemuck::cast_slice::<_, E>(panel).as_chunks::<LANES>().0;
        dispatch!(isa, |simd| {
            for (weight, outputs) in row.iter_mut().zip(vectors.chunks_exact(FLOAT_PANEL_OUTPUTS / LANES)) {
                *weight = simd
                    .to_array(E::widen_to_f32(simd, &outputs[output_index % FLOAT_PANEL_OUTPUTS / LANES]))
                    [output_index % LANES];
            }
        });
    }

    fn get_quant_params(&self, _: Isa) -> Option<QuantParams> {
        None
    }

    fn multiply_input(&self, cpu: &CpuBackend, linear: &Linear, input: &LinearInput, output: &mut [f32]) {
        let PanelGeometry { output_size, input_size, panel_count, .. } = linear.geometry;
        let (groups, isa, output) = (input.groups(), cpu.isa, SharedMutSlice::new(output));
        // A matrix with few panels, such as a router, also divides its tiles among the threads.
        let share_count = cpu.pool.thread_count().div_ceil(groups.len() * panel_count);
        for_each_group_item(cpu, groups, panel_count * share_count, |group_index, item_index| {
            let RowGroup { matrix_index, rows: group_rows } = &groups[group_index];
            let (panel_index, share_index) = (item_index / share_count, item_index % share_count);
            let first_output = panel_index * FLOAT_PANEL_OUTPUTS;
            let output_count = FLOAT_PANEL_OUTPUTS.min(output_size - first_output);
            let mut results = [[[0.0; LANES]; ROW_VECTORS]; MAX_TILE_ROWS];
            for rows in
                split_into_tiles(group_rows.len(), MAX_TILE_ROWS).skip(share_index).step_by(share_count)
            {
                let first_row = group_rows.start + rows.start;
                let gemm = GemmArgs::<E> {
                    left: &input.values()[first_row * input_size..],
                    right: bytemuck::cast_slice(linear.get_panel(*matrix_index, panel_index)),
                };
                dispatch!(isa, |simd| gemm.compute_product(simd, &mut results[..rows.len()]));
                for (row, results) in (first_row..).zip(&results[..rows.len()]) {
                    // SAFETY: only this work item writes the outputs of this panel and tile.
                    unsafe { output.slice_mut(row * output_size + first_output, output_count) }
                        .copy_from_slice(&results.as_flattened()[..output_count]);
                }
            }
        });
    }
}
