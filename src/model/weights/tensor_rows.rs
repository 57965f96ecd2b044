//! A selection of a stored tensor's rows, as the matrix of a linear layer.

use std::io;
use std::ops::Range;

use crate::backend::LinearSource;
use crate::gguf::{FileTensor, WeightType};

/// The same range of rows from each of a tensor's equal groups of rows, such as its experts or heads.
pub struct TensorRows<'a> {
    pub tensor: &'a FileTensor,
    pub group_count: usize,
    /// Within a group.
    pub rows: Range<usize>,
}

impl TensorRows<'_> {
    fn get_row_length(&self) -> usize {
        self.tensor.shape[self.tensor.shape.len() - 1]
    }

    /// Selects the same rows from `values`, which has one value per row of the tensor.
    pub fn select_values(&self, values: &[f32]) -> Vec<f32> {
        let groups = values.chunks_exact(values.len() / self.group_count);
        groups.flat_map(|group| &group[self.rows.clone()]).copied().collect()
    }
}

impl LinearSource for TensorRows<'_> {
    fn weight_type(&self) -> WeightType {
        self.tensor.weight_type
    }

    fn shape(&self) -> [usize; 2] {
        [self.group_count * self.rows.len(), self.get_row_length()]
    }

    fn read_at(&self, mut byte_offset: usize, mut buffer: &mut [u8]) -> io::Result<()> {
        let row_bytes = self.weight_type().compute_stored_bytes(self.get_row_length());
        let (selected_bytes, group_bytes) =
            (self.rows.len() * row_bytes, self.tensor.byte_size() / self.group_count);
        while !buffer.is_empty() {
            let (group, offset) = (byte_offset / selected_bytes, byte_offset % selected_bytes);
            let part;
            (part, buffer) = buffer.split_at_mut(buffer.len().min(selected_bytes - offset));
            self.tensor.read_at(group * group_bytes + self.rows.start * row_bytes + offset, part)?;
            byte_offset += part.len();
        }
        Ok(())
    }
}
