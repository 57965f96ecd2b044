//! Parses the header of one GGUF file. Every length is validated before memory is allocated for it.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::sync::Arc;

use super::file::SequentialReader;
use super::value::{ARRAY_TYPE_ID, MetadataValues, STRING_TYPE_ID, ScalarType};
use super::{ALIGNMENT, FileError, FileTensor, MAGIC, WeightType, WeightsFile};

/// Over ten times the header size of a model with 262,144 tokens.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// Limit on the key count and on the tensor count. A 126-layer model has about 1,100 tensors.
const MAX_ENTRY_COUNT: u64 = 1 << 16;
const MAX_TENSOR_RANK: u32 = 4;

/// Ids and names of the GGML tensor types without a kernel, for error messages.
const UNSUPPORTED_TYPES: [(u32, &str); 18] = [
    (4, "MXFP4 in Ollama's first layout"),
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
];

pub struct GgufHeader {
    pub metadata: BTreeMap<String, MetadataValues>,
    pub tensors: Vec<FileTensor>,
}

impl GgufHeader {
    pub fn from_file(file: &Arc<WeightsFile>) -> Result<Self, FileError> {
        let input = BufReader::with_capacity(1 << 16, SequentialReader::new(file));
        let mut reader = HeaderReader { file, input, position: 0, buffer: Vec::new() };
        reader.check_signature()?;
        let (tensor_count, key_count) = (reader.read_u64()?, reader.read_u64()?);
        if tensor_count.max(key_count) > MAX_ENTRY_COUNT {
            return Err(reader.create_corrupted_error(format!(
                "its header declares {tensor_count} tensors and {key_count} keys"
            )));
        }
        let metadata = reader.read_metadata(key_count)?;
        let entries = (0..tensor_count).map(|_| reader.read_tensor_entry()).collect::<Result<Vec<_>, _>>()?;

        let declared_alignment = metadata.get("general.alignment").map(MetadataValues::to_integers);
        let alignment = match declared_alignment.as_ref().map(Option::as_deref) {
            None => ALIGNMENT as u64,
            Some(Some(&[alignment])) if alignment > 0 && alignment.count_ones() == 1 => alignment as u64,
            Some(_) => return Err(reader.create_corrupted_error("general.alignment is not a power of two")),
        };
        let data_start = reader.position.next_multiple_of(alignment);
        let tensors = resolve_tensors(entries, data_start, alignment, file)?;
        Ok(Self { metadata, tensors })
    }
}

struct TensorEntry {
    name: String,
    shape: Vec<usize>,
    weight_type: WeightType,
    /// Byte offset from the start of the data section.
    offset: u64,
}

/// Converts header entries to tensors, and requires them to be contiguous apart from alignment padding. This
/// detects an incorrect shape, type or offset, and bounds the total tensor size by the file size.
fn resolve_tensors(
    mut entries: Vec<TensorEntry>,
    data_start: u64,
    alignment: u64,
    file: &Arc<WeightsFile>,
) -> Result<Vec<FileTensor>, FileError> {
    entries.sort_by_key(|entry| entry.offset);
    let mut expected_offset = 0;
    let tensors = entries.into_iter().map(|TensorEntry { name, shape, weight_type, offset }| {
        if offset != expected_offset {
            let reason = format!(
                "tensor {name} starts at byte {offset} of the data section, expected {expected_offset}"
            );
            return Err(FileError::corrupted(&file.path, reason));
        }
        let tensor =
            FileTensor::new(name, weight_type, shape, file.clone(), data_start.saturating_add(offset))?;
        expected_offset += (tensor.byte_size() as u64).next_multiple_of(alignment);
        Ok(tensor)
    });
    tensors.collect()
}

struct HeaderReader<'a> {
    file: &'a WeightsFile,
    input: BufReader<SequentialReader<'a>>,
    position: u64,
    buffer: Vec<u8>,
}

impl HeaderReader<'_> {
    fn create_corrupted_error(&self, reason: impl Into<String>) -> FileError {
        FileError::corrupted(&self.file.path, reason)
    }

    fn create_unsupported_error(&self, reason: impl Into<String>) -> FileError {
        FileError::unsupported(&self.file.path, reason)
    }

    /// Checks that `byte_count` more bytes fit in the file and in [`MAX_HEADER_BYTES`].
    fn ensure_bytes_available(&self, byte_count: u64) -> Result<(), FileError> {
        let (end, file_size) = (self.position.saturating_add(byte_count), self.file.byte_size);
        if end > file_size {
            Err(self
                .create_corrupted_error(format!("it is truncated at {file_size} bytes, inside its header")))
        } else if end > MAX_HEADER_BYTES {
            Err(self.create_corrupted_error(format!(
                "its header declares more than {} MiB",
                MAX_HEADER_BYTES >> 20
            )))
        } else {
            Ok(())
        }
    }

    fn read_bytes(&mut self, byte_count: u64) -> Result<&[u8], FileError> {
        self.ensure_bytes_available(byte_count)?;
        self.buffer.resize(byte_count as usize, 0);
        self.input
            .read_exact(&mut self.buffer)
            .map_err(|cause| FileError::from_io(&self.file.path, cause))?;
        self.position += byte_count;
        Ok(&self.buffer)
    }

    fn read_u32(&mut self) -> Result<u32, FileError> {
        self.read_bytes(4).map(|bytes| u32::from_le_bytes(bytemuck::pod_read_unaligned(bytes)))
    }

    fn read_u64(&mut self) -> Result<u64, FileError> {
        self.read_bytes(8).map(|bytes| u64::from_le_bytes(bytemuck::pod_read_unaligned(bytes)))
    }

    fn read_string(&mut self) -> Result<std::borrow::Cow<'_, str>, FileError> {
        let length = self.read_u64()?;
        self.read_bytes(length).map(String::from_utf8_lossy)
    }

    fn check_signature(&mut self) -> Result<(), FileError> {
        if self.read_bytes(4)? != MAGIC {
            return Err(
                self.create_unsupported_error("it is not a GGUF file (for safetensors, pass the directory)")
            );
        }
        match self.read_u32()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() == 3 => {
                Err(self.create_unsupported_error("it is a big-endian GGUF file"))
            }
            version => {
                Err(self.create_unsupported_error(format!("its GGUF version is {version}, not 2 or 3")))
            }
        }
    }

    fn read_metadata(&mut self, key_count: u64) -> Result<BTreeMap<String, MetadataValues>, FileError> {
        let mut metadata = BTreeMap::new();
        for _ in 0..key_count {
            let key = self.read_string()?.into_owned();
            if metadata.contains_key(&key) {
                return Err(self.create_corrupted_error(format!("key {key} is defined twice")));
            }
            let values = self.read_values(&key)?;
            metadata.insert(key, values);
        }
        Ok(metadata)
    }

    fn read_values(&mut self, key: &str) -> Result<MetadataValues, FileError> {
        let (type_id, value_count) = match self.read_u32()? {
            ARRAY_TYPE_ID => (self.read_u32()?, self.read_u64()?),
            type_id => (type_id, 1),
        };
        if type_id == STRING_TYPE_ID {
            self.ensure_bytes_available(value_count.saturating_mul(8))?;
            let (mut text, mut end_offsets) = (String::new(), Vec::new());
            for _ in 0..value_count {
                text.push_str(&self.read_string()?);
                end_offsets.push(text.len());
            }
            return Ok(MetadataValues::Strings { text, end_offsets });
        }
        let Some(scalar_type) = ScalarType::from_id(type_id) else {
            return Err(self.create_corrupted_error(format!("key {key} has invalid value type {type_id}")));
        };
        self.read_bytes(value_count.saturating_mul(scalar_type.byte_size() as u64))?;
        Ok(MetadataValues::Scalars { scalar_type, bytes: std::mem::take(&mut self.buffer) })
    }

    fn read_tensor_entry(&mut self) -> Result<TensorEntry, FileError> {
        let name = self.read_string()?.into_owned();
        let rank = self.read_u32()?;
        if rank > MAX_TENSOR_RANK {
            return Err(self
                .create_corrupted_error(format!("tensor {name} has rank {rank}, above {MAX_TENSOR_RANK}")));
        }
        // A scalar, as in Ollama's vision encoders, has rank 0.
        let mut shape = if rank == 0 { vec![1] } else { Vec::new() };
        for _ in 0..rank {
            shape.insert(0, self.read_u64()?.try_into().unwrap_or(usize::MAX));
        }
        let type_id = self.read_u32()?;
        let Some(weight_type) = WeightType::from_id(type_id) else {
            let entry = UNSUPPORTED_TYPES.iter().find(|(id, _)| *id == type_id);
            let type_name = entry.map_or_else(|| format!("id {type_id}"), |(_, name)| name.to_string());
            let reason =
                format!("tensor {name} has type {type_name}, which has no kernel (use Q8_0 or Q4_K_M)");
            return Err(self.create_unsupported_error(reason));
        };
        Ok(TensorEntry { name, shape, weight_type, offset: self.read_u64()? })
    }
}
