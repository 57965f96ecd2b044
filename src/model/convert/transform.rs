//! The transformation from a checkpoint's matrix to the GGUF file's.

use std::ops::Range;

use super::stored_tensor::StoredMatrix;
use crate::gguf::FileError;

/// Maps an index along one axis of a GGUF matrix to the checkpoint's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IndexMap {
    #[default]
    Identity,
    /// Half 0 or 1 of an axis of twice the size.
    Half(usize),
    /// The even (0) or odd (1) indices of an axis of twice the size.
    Parity(usize),
    /// From `start`, the checkpoint has repeated `[shape[0]][shape[1]][block_size]` arrays, and GGUF swaps their first two
    /// dimensions.
    SwapAxes { start: usize, shape: [usize; 2], block_size: usize },
}

impl IndexMap {
    /// `size` is the size of the GGUF axis.
    fn map_index(self, index: usize, size: usize) -> usize {
        match self {
            Self::Half(half) => half * size + index,
            Self::Parity(parity) => 2 * index + parity,
            Self::SwapAxes { start, shape, block_size } if index >= start => {
                let block = (index - start) / block_size % (shape[0] * shape[1]);
                index - block * block_size + (block % shape[0] * shape[1] + block / shape[0]) * block_size
            }
            Self::Identity | Self::SwapAxes { .. } => index,
        }
    }

    fn get_source_size(self, size: usize) -> usize {
        if matches!(self, Self::Half(_) | Self::Parity(_)) { 2 * size } else { size }
    }
}

#[derive(Clone, Copy, Default)]
pub enum ValueMap {
    #[default]
    Identity,
    Add(f32),
    /// `-exp(value)`.
    NegativeExp,
}

/// The axes are those of the GGUF matrix. A vector is one row.
#[derive(Clone, Copy, Default)]
pub struct Transform {
    pub rows: IndexMap,
    pub columns: IndexMap,
    /// Whether the checkpoint stores `[input][output]`.
    pub is_transposed: bool,
    pub values: ValueMap,
}

impl Transform {
    pub fn from_rows(rows: IndexMap) -> Self {
        Self { rows, ..Self::default() }
    }

    pub fn from_columns(columns: IndexMap) -> Self {
        Self { columns, ..Self::default() }
    }

    /// The shape of the checkpoint's matrix, for a GGUF matrix of `shape`.
    pub fn get_source_shape(&self, shape: [usize; 2]) -> [usize; 2] {
        let [row_count, column_count] =
            [self.rows.get_source_size(shape[0]), self.columns.get_source_size(shape[1])];
        if self.is_transposed { [column_count, row_count] } else { [row_count, column_count] }
    }

    pub fn map_rows(&self, rows: Range<usize>, row_count: usize) -> Vec<usize> {
        rows.map(|row| self.rows.map_index(row, row_count)).collect()
    }

    /// Computes the non-empty range `rows` of a GGUF matrix of `shape`.
    pub fn read_rows(
        &self,
        source: &StoredMatrix,
        shape: [usize; 2],
        rows: Range<usize>,
    ) -> Result<Vec<f32>, FileError> {
        let rows = self.map_rows(rows, shape[0]);
        let list_columns =
            || Vec::from_iter((0..shape[1]).map(|column| self.columns.map_index(column, shape[1])));
        let mut values = if self.is_transposed {
            let span =
                rows.iter().fold(rows[0]..rows[0], |span, &row| span.start.min(row)..span.end.max(row + 1));
            let stored = source.read_floats(&list_columns(), span.clone())?;
            rows.iter()
                .flat_map(|row| stored[row - span.start..].iter().step_by(span.len()))
                .copied()
                .collect()
        } else if self.columns == IndexMap::Identity {
            source.read_floats(&rows, 0..source.shape[1])?
        } else {
            let (stored, columns) = (source.read_floats(&rows, 0..source.shape[1])?, list_columns());
            stored.chunks(source.shape[1]).flat_map(|row| columns.iter().map(|&column| row[column])).collect()
        };
        match self.values {
            ValueMap::Identity => {}
            ValueMap::Add(offset) => values.iter_mut().for_each(|value| *value += offset),
            ValueMap::NegativeExp => values.iter_mut().for_each(|value| *value = -libm::expf(*value)),
        }
        Ok(values)
    }
}
