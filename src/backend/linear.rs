//! The stored weights of a linear layer, as a backend receives them for loading.

use std::io;

use super::ExpertShape;
use crate::gguf::WeightType;

/// A stored `[output_size][input_size]` matrix; `input_size` is a multiple of the type's block size.
pub trait LinearSource: Sync {
    fn weight_type(&self) -> WeightType;
    /// `[output_size, input_size]`.
    fn shape(&self) -> [usize; 2];
    fn read_at(&self, byte_offset: usize, buffer: &mut [u8]) -> io::Result<()>;
}

/// One matrix of a [`LinearSpec`].
pub struct LinearPart<'a> {
    pub source: Box<dyn LinearSource + 'a>,
    /// One value per output.
    pub bias: Option<Vec<f32>>,
}

/// Matrices that multiply the same input, such as the query, key and value projections. A backend may fuse them.
pub struct LinearSpec<'a> {
    /// At least one, with equal input sizes.
    pub parts: Vec<LinearPart<'a>>,
    /// The most rows that one step multiplies; 0 for a matrix that is only used as an embedding table.
    pub max_rows: usize,
    /// If present, each part stacks one matrix and bias per expert, so its source is
    /// `[expert_count × output_size][input_size]`. Only [`Backend::apply_experts`](super::Backend) reads it.
    pub experts: Option<ExpertShape>,
}

impl LinearSpec<'_> {
    pub fn get_input_size(&self) -> usize {
        self.parts[0].source.shape()[1]
    }

    /// With `experts`, the sizes of one expert.
    pub fn list_output_sizes(&self) -> Vec<usize> {
        let matrix_count = self.experts.map_or(1, |shape| shape.expert_count);
        self.parts.iter().map(|part| part.source.shape()[0] / matrix_count).collect()
    }
}
