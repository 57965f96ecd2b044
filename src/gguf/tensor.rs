//! A tensor whose data is read from its file on demand.

use std::io;
use std::sync::Arc;

use half::{bf16, f16};

use super::{FileError, WeightType, WeightsFile};

/// Invariants: no dimension is zero, the row length is a multiple of the block size, and the data lies within
/// the file.
#[derive(Clone, Debug)]
pub struct FileTensor {
    pub name: String,
    pub weight_type: WeightType,
    /// Outermost dimension first: a linear layer's weight is `[output_size, input_size]`.
    pub shape: Vec<usize>,
    file: Arc<WeightsFile>,
    file_offset: u64,
}

impl FileTensor {
    /// Validates a tensor whose data starts at byte `file_offset` of `file`.
    pub fn new(
        name: String,
        weight_type: WeightType,
        shape: Vec<usize>,
        file: Arc<WeightsFile>,
        file_offset: u64,
    ) -> Result<Self, FileError> {
        let (block_size, block_bytes) = weight_type.block_layout();
        let is_block_aligned = shape.last().is_some_and(|row_length| row_length.is_multiple_of(block_size));
        let byte_size = (shape.iter().try_fold(1_usize, |value_count, &size| value_count.checked_mul(size)))
            .and_then(|value_count| (value_count / block_size).checked_mul(block_bytes));
        let Some(byte_size) = byte_size.filter(|&byte_size| is_block_aligned && byte_size > 0) else {
            let reason = format!("tensor {name} has shape {shape:?}, which is invalid for {weight_type:?}");
            return Err(FileError::corrupted(&file.path, reason));
        };
        let end = file_offset.saturating_add(byte_size as u64);
        if end > file.byte_size {
            let reason =
                format!("it is truncated at {} bytes, and tensor {name} ends at {end}", file.byte_size);
            return Err(FileError::corrupted(&file.path, reason));
        }
        Ok(Self { name, weight_type, shape, file, file_offset })
    }

    /// The size of the tensor's data in bytes.
    pub fn byte_size(&self) -> usize {
        self.weight_type.compute_stored_bytes(self.shape.iter().product())
    }

    /// Fills `buffer` with the raw data that starts `byte_offset` bytes into the tensor.
    pub fn read_at(&self, byte_offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        assert!(byte_offset + buffer.len() <= self.byte_size(), "read past the end of {}", self.name);
        self.file.read_at(self.file_offset + byte_offset as u64, buffer)
    }

    /// Reads all values of an F32, F16 or BF16 tensor.
    pub fn read_floats(&self) -> Result<Vec<f32>, FileError> {
        let decode: fn(&[u8]) -> Vec<f32> = match self.weight_type {
            WeightType::F32 => |bytes| decode_floats(bytes, f32::from_le_bytes),
            WeightType::F16 => |bytes| decode_floats(bytes, |pair| f16::from_le_bytes(pair).to_f32()),
            WeightType::Bf16 => |bytes| decode_floats(bytes, |pair| bf16::from_le_bytes(pair).to_f32()),
            weight_type => {
                let reason = format!("tensor {} is {weight_type:?}, expected F32, F16 or BF16", self.name);
                return Err(FileError::unsupported(&self.file.path, reason));
            }
        };
        let mut bytes = vec![0; self.byte_size()];
        self.read_at(0, &mut bytes).map_err(|cause| FileError::from_io(&self.file.path, cause))?;
        Ok(decode(&bytes))
    }
}

fn decode_floats<const N: usize>(bytes: &[u8], decode_value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&chunk| decode_value(chunk)).collect()
}
