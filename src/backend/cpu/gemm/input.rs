//! The input activations of a linear layer, and their cached quantization.

use std::ops::Range;

use super::input_quantization::{InputBlock, InputTile, Outlier, QuantParams};
use crate::backend::cpu::microkernel::split_into_tiles;
use crate::backend::cpu::simd::{IntegerSimd, dispatch};
use crate::backend::cpu::{AlignedBuffer, CpuBackend};
use crate::backend::quant_format::BLOCK_SIZE;

/// Consecutive rows that multiply the same matrix of a [`Linear`](super::Linear).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowGroup {
    pub matrix_index: usize,
    pub rows: Range<usize>,
}

/// A reusable `[row][width]` matrix. Consecutive layers with equal [`QuantParams`] share one quantization of
/// it.
#[derive(Default)]
pub struct LinearInput {
    /// Empty after [`Self::gather_rows`] has copied quantized rows.
    values: AlignedBuffer,
    width: usize,
    /// Consecutive from row 0. None is empty.
    groups: Vec<RowGroup>,
    quantized: QuantizedRows,
    /// The parameters of `quantized`, or `None` if it is stale.
    quant_params: Option<QuantParams>,
}

/// The vectors never shrink, so they may have stale elements at the end.
#[derive(Default)]
struct QuantizedRows {
    /// `[tile][block][row_in_tile]`, so that a tile reads its inputs sequentially.
    blocks: Vec<InputBlock>,
    row_scales: Vec<f32>,
    tiles: Vec<InputTile>,
    /// For each group, its range of `tiles`.
    group_tiles: Vec<Range<usize>>,
    /// For each group, [`QuantizedGroup::outliers`].
    group_outliers: Vec<Vec<Outlier>>,
}

/// The quantized rows of one [`RowGroup`]. Row indices are those of the whole input.
pub struct QuantizedGroup<'a> {
    blocks: &'a [InputBlock],
    pub blocks_per_row: usize,
    pub row_scales: &'a [f32],
    pub tiles: &'a [InputTile],
    /// In ascending order of `input_index`, so a row's order does not depend on the other rows.
    pub outliers: &'a [Outlier],
}

impl QuantizedGroup<'_> {
    /// Returns the range `blocks` of the rows of `tile`, as `[block][row_in_tile]`.
    #[inline(always)]
    pub fn get_blocks(&self, tile: &InputTile, blocks: Range<usize>) -> &[InputBlock] {
        let row_count = tile.rows.len();
        &self.blocks[tile.rows.start * self.blocks_per_row..]
            [blocks.start * row_count..blocks.end * row_count]
    }

    /// Copies `source_row` to the row at `tile_row` in `tile`, whose `blocks` are `[block][row_in_tile]`.
    fn copy_row(&self, source_row: usize, tile: &mut InputTile, tile_row: usize, blocks: &mut [InputBlock]) {
        let source_tile = &self.tiles[self.tiles.partition_point(|tile| tile.rows.end <= source_row)];
        let source_blocks = self.get_blocks(source_tile, 0..self.blocks_per_row);
        for (blocks, source_blocks) in
            blocks.chunks_exact_mut(tile.rows.len()).zip(source_blocks.chunks_exact(source_tile.rows.len()))
        {
            blocks[tile_row] = source_blocks[source_row - source_tile.rows.start];
        }
        let outliers = source_tile.outliers.iter().filter(|outlier| outlier.row == source_row);
        let row = tile.rows.start + tile_row;
        tile.outliers.extend(outliers.map(|&outlier| Outlier { row, ..outlier }));
    }
}

impl LinearInput {
    /// Sets the shape and invalidates the quantization. Returns the values for the caller to overwrite.
    pub fn resize(&mut self, row_count: usize, width: usize) -> &mut [f32] {
        let group = (row_count > 0).then_some(RowGroup { matrix_index: 0, rows: 0..row_count });
        self.resize_grouped(group.as_slice(), width)
    }

    /// [`Self::resize`] for `groups`, which are consecutive from row 0 and not empty.
    pub fn resize_grouped(&mut self, groups: &[RowGroup], width: usize) -> &mut [f32] {
        self.set_shape(groups, width);
        self.values.resize(self.get_row_count() * width)
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    pub(super) fn groups(&self) -> &[RowGroup] {
        &self.groups
    }

    pub(super) fn values(&self) -> &[f32] {
        &self.values
    }

    pub(super) fn get_row_count(&self) -> usize {
        self.groups.last().map_or(0, |group| group.rows.end)
    }

    /// Requires [`Self::quantize_rows`].
    pub(super) fn get_quantized_group(&self, group_index: usize) -> QuantizedGroup<'_> {
        let QuantizedRows { blocks, row_scales, tiles, group_tiles, group_outliers } = &self.quantized;
        let (tiles, outliers) = (&tiles[group_tiles[group_index].clone()], &group_outliers[group_index]);
        QuantizedGroup { blocks, blocks_per_row: self.width / BLOCK_SIZE, row_scales, tiles, outliers }
    }

    /// Quantizes the rows with `params`, unless they already are.
    pub(super) fn quantize_rows(&mut self, cpu: &CpuBackend, params: QuantParams) {
        if self.quant_params.replace(params) == Some(params) {
            return;
        }
        let (isa, width) = (cpu.isa, self.width);
        let mut values = &mut self.values[..];
        let items = self.quantized.assign_tiles(cpu, &self.groups, width).map(|(tile, blocks, scales)| {
            let values = values.split_off_mut(..scales.len() * width).expect("every row has values");
            (tile, values, blocks, scales)
        });
        cpu.for_each(items, |(tile, values, blocks, scales)| {
            dispatch!(isa, |simd| tile.quantize_rows(simd, params, values, blocks, scales));
        });
        self.quantized.sort_outliers(cpu);
    }

    /// Replaces the rows with the `source_rows` of `source`, which has one group. With `params`, it copies only their
    /// quantization, so that a row is quantized once however often it is gathered.
    pub(super) fn gather_rows(
        &mut self,
        cpu: &CpuBackend,
        source: &mut Self,
        source_rows: &[usize],
        groups: &[RowGroup],
        params: Option<QuantParams>,
    ) {
        let width = source.width;
        let Some(params) = params else {
            let rows = self.resize_grouped(groups, width).chunks_exact_mut(width).zip(source_rows);
            return cpu.for_each(rows, |(row, index)| {
                row.copy_from_slice(&source.values[index * width..][..width]);
            });
        };
        source.quantize_rows(cpu, params);
        let source = source.get_quantized_group(0);
        self.set_shape(groups, width);
        self.values.resize(0);
        self.quant_params = Some(params);
        cpu.for_each(self.quantized.assign_tiles(cpu, groups, width), |(tile, blocks, scales)| {
            tile.outliers.clear();
            for (tile_row, &source_row) in source_rows[tile.rows.clone()].iter().enumerate() {
                source.copy_row(source_row, tile, tile_row, blocks);
                scales[tile_row] = source.row_scales[source_row];
            }
        });
        self.quantized.sort_outliers(cpu);
    }

    fn set_shape(&mut self, groups: &[RowGroup], width: usize) {
        groups.clone_into(&mut self.groups);
        (self.width, self.quant_params) = (width, None);
    }
}

impl QuantizedRows {
    /// Splits each group into tiles. Yields each tile with its blocks and row scales, for the caller to fill.
    fn assign_tiles<'a>(
        &'a mut self,
        cpu: &CpuBackend,
        groups: &[RowGroup],
        width: usize,
    ) -> impl Iterator<Item = (&'a mut InputTile, &'a mut [InputBlock], &'a mut [f32])> + use<'a> {
        let (max_tile_rows, blocks_per_row) =
            (dispatch!(cpu.isa, |simd| get_tile_rows(simd)), width / BLOCK_SIZE);
        let (mut row_count, mut tile_count) = (0, 0);
        self.group_tiles.clear();
        for group in groups {
            let tile_rows = split_into_tiles(group.rows.len(), max_tile_rows);
            self.group_tiles.push(tile_count..tile_count + tile_rows.len());
            grow_to(&mut self.tiles, tile_count + tile_rows.len());
            for rows in tile_rows {
                self.tiles[tile_count].rows = row_count..row_count + rows.len();
                (row_count, tile_count) = (row_count + rows.len(), tile_count + 1);
            }
        }
        grow_to(&mut self.blocks, row_count * blocks_per_row);
        grow_to(&mut self.row_scales, row_count);
        let (mut blocks, mut scales) = (&mut self.blocks[..], &mut self.row_scales[..]);
        self.tiles[..tile_count].iter_mut().filter_map(move |tile| {
            let row_count = tile.rows.len();
            Some((
                tile,
                blocks.split_off_mut(..row_count * blocks_per_row)?,
                scales.split_off_mut(..row_count)?,
            ))
        })
    }

    /// Merges the outliers of each group's tiles.
    fn sort_outliers(&mut self, cpu: &CpuBackend) {
        grow_to(&mut self.group_outliers, self.group_tiles.len());
        cpu.for_each(self.group_outliers.iter_mut().zip(&self.group_tiles), |(outliers, tiles)| {
            outliers.clear();
            outliers.extend(self.tiles[tiles.clone()].iter().flat_map(|tile| &tile.outliers));
            outliers.sort_unstable_by_key(|outlier| outlier.input_index);
        });
    }
}

fn get_tile_rows<S: IntegerSimd>(_: S) -> usize {
    S::TILE_ROWS
}

fn grow_to<T: Default>(elements: &mut Vec<T>, min_len: usize) {
    elements.resize_with(elements.len().max(min_len), T::default);
}
