//! Reads rows of a checkpoint's tensors on demand, and decodes FP8 and MXFP4 weights.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::gguf::{FileError, WeightsFile};

/// The number of weights that share an MXFP4 scale.
pub const MXFP4_BLOCK_SIZE: usize = 32;
/// The E8M0 encoding of NaN.
const NAN_EXPONENT: u8 = 255;

/// A tensor in a safetensors file. Invariant: it is not empty, and its data lies within the file.
#[derive(Clone)]
pub struct StoredTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    file: Arc<WeightsFile>,
    file_offset: u64,
}

impl StoredTensor {
    /// `info` is from a validated header, which ends at byte `data_offset` of `file`.
    pub fn new(
        name: String,
        info: &TensorInfo,
        file: Arc<WeightsFile>,
        data_offset: u64,
    ) -> Result<Self, FileError> {
        let [start, end] =
            <[usize; 2]>::from(info.data_offsets).map(|offset| data_offset.saturating_add(offset as u64));
        if start == end {
            return Err(FileError::corrupted(&file.path, format!("tensor {name} is empty")));
        }
        if end > file.byte_size {
            let reason =
                format!("it is truncated at {} bytes, and tensor {name} ends at {end}", file.byte_size);
            return Err(FileError::corrupted(&file.path, reason));
        }
        Ok(Self { name, dtype: info.dtype, shape: info.shape.clone(), file, file_offset: start })
    }

    /// Checks that the dtype is in `dtypes`, and that the shape equals `shape` apart from dimensions of size 1.
    pub fn validate(&self, dtypes: &[Dtype], shape: &[usize]) -> Result<(), FileError> {
        let name = &self.name;
        if !dtypes.contains(&self.dtype) {
            let reason = format!("tensor {name} is {:?}, expected one of {dtypes:?}", self.dtype);
            return Err(FileError::unsupported(&self.file.path, reason));
        }
        let squeeze_shape = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let shape = squeeze_shape(shape);
        if squeeze_shape(&self.shape) != shape {
            let reason =
                format!("tensor {name} has shape {:?}, but config.json implies {shape:?}", self.shape);
            return Err(FileError::corrupted(&self.file.path, reason));
        }
        Ok(())
    }

    /// Views the tensor as rows of `row_length` elements, and returns the bytes of `columns` in each of `rows`.
    fn read_bytes(
        &self,
        row_length: usize,
        rows: &[usize],
        columns: Range<usize>,
    ) -> Result<Vec<u8>, FileError> {
        let element_bytes = self.dtype.bitsize() / 8;
        let mut bytes = vec![0; rows.len() * columns.len() * element_bytes];
        let mut unread = bytes.as_mut_slice();
        for run in rows.chunk_by(|row, next_row| columns.len() == row_length && row + 1 == *next_row) {
            let buffer;
            (buffer, unread) = unread.split_at_mut(run.len() * columns.len() * element_bytes);
            let offset = self.file_offset + ((run[0] * row_length + columns.start) * element_bytes) as u64;
            self.file.read_at(offset, buffer).map_err(|cause| FileError::from_io(&self.file.path, cause))?;
        }
        Ok(bytes)
    }

    /// [`Self::read_bytes`], decoded.
    fn read_floats(
        &self,
        row_length: usize,
        rows: &[usize],
        columns: Range<usize>,
    ) -> Result<Vec<f32>, FileError> {
        let shape = [rows.len() * columns.len()];
        let bytes = self.read_bytes(row_length, rows, columns)?;
        let decode_bytes = || {
            Tensor::from_raw_buffer(&bytes, self.dtype.try_into()?, &shape, &Device::Cpu)?
                .to_dtype(DType::F32)?
                .to_vec1()
        };
        decode_bytes().map_err(|cause| FileError::corrupted(&self.file.path, cause.to_string()))
    }
}

#[derive(Clone)]
pub enum Encoding {
    Float,
    /// `scales` has one factor per block of `block_shape` weights. The last blocks of a matrix may be partial.
    Fp8 {
        scales: StoredTensor,
        block_shape: [usize; 2],
    },
    /// Each byte has two consecutive E2M1 codes, the first in its low nibble. `scales` has an E8M0 exponent per block.
    Mxfp4 {
        scales: StoredTensor,
    },
}

/// Matrix `index` of a stored tensor, which is a stack of one or more matrices.
#[derive(Clone)]
pub struct StoredMatrix {
    pub tensor: StoredTensor,
    pub encoding: Encoding,
    pub index: usize,
    /// `[rows, columns]`, in weights.
    pub shape: [usize; 2],
}

impl StoredMatrix {
    fn locate_rows(&self, rows: &[usize]) -> Vec<usize> {
        rows.iter().map(|row| self.index * self.shape[0] + row).collect()
    }

    /// Returns `columns` of each of `rows`. The encoding must not be MXFP4.
    pub fn read_floats(&self, rows: &[usize], columns: Range<usize>) -> Result<Vec<f32>, FileError> {
        let mut values = self.tensor.read_floats(self.shape[1], &self.locate_rows(rows), columns.clone())?;
        if let Encoding::Fp8 { scales, block_shape } = &self.encoding {
            let grid = [0, 1].map(|axis| self.shape[axis].div_ceil(block_shape[axis]));
            let block_count = grid[0] * grid[1];
            let scales = scales.read_floats(block_count, &[self.index], 0..block_count)?;
            for (row, row_values) in rows.iter().zip(values.chunks_mut(columns.len())) {
                let row_scales = &scales[row / block_shape[0] * grid[1]..];
                for (column, value) in columns.clone().zip(row_values) {
                    *value *= row_scales[column / block_shape[1]];
                }
            }
        }
        Ok(values)
    }

    /// Returns `rows` of an MXFP4 matrix as GGUF blocks: the exponent, then 16 bytes, of which byte `i` has code `i`
    /// in its low nibble and code `i + 16` in its high one.
    pub fn read_mxfp4_blocks(&self, scales: &StoredTensor, rows: &[usize]) -> Result<Vec<u8>, FileError> {
        let (rows, byte_count, block_count) =
            (self.locate_rows(rows), self.shape[1] / 2, self.shape[1] / MXFP4_BLOCK_SIZE);
        let codes = self.tensor.read_bytes(byte_count, &rows, 0..byte_count)?;
        let exponents = scales.read_bytes(block_count, &rows, 0..block_count)?;
        if exponents.contains(&NAN_EXPONENT) {
            return Err(FileError::corrupted(
                &scales.file.path,
                format!("tensor {} contains NaN", scales.name),
            ));
        }
        let mut blocks = Vec::with_capacity(codes.len() + exponents.len());
        for (block, exponent) in codes.chunks(MXFP4_BLOCK_SIZE / 2).zip(exponents) {
            let get_code = |index: usize| (block[index / 2] >> (index % 2 * 4)) & 0xf;
            blocks.push(exponent);
            blocks
                .extend((0..block.len()).map(|index| get_code(index) | (get_code(index + block.len()) << 4)));
        }
        Ok(blocks)
    }
}
