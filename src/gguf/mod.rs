//! Reads and writes GGUF files, single or split. candle's reader is not used because it rejects IQ tensors
//! and does not validate the sizes in the header.

mod error;
mod expert_stacking;
mod file;
mod header;
mod normalization;
#[cfg(test)]
mod normalization_tests;
mod tensor;
#[cfg(test)]
pub(crate) mod test_support;
#[cfg(test)]
mod tests;
mod value;
mod weight_type;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

pub use error::FileError;
pub use file::{LFS_POINTER_PREFIX, WeightsFile};
use header::GgufHeader;
pub use tensor::FileTensor;
use value::MetadataValues;
pub use weight_type::WeightType;
pub use writer::encode_header;

pub const CHAT_TEMPLATE_KEY: &str = "tokenizer.chat_template";
const MAGIC: &[u8] = b"GGUF";
/// Alignment of tensor data in bytes, unless `general.alignment` overrides it.
pub(crate) const ALIGNMENT: usize = 32;
/// Chunk size of the content hash; changing it changes every hash. A chunk fits in the L2 cache.
const HASH_CHUNK_BYTES: u64 = 256 << 10;

/// The metadata and tensor index of one model.
///
/// Metadata getters return `None` for a missing key, and an error for a value of another type.
#[derive(Debug)]
pub struct Gguf {
    parts: Vec<Arc<WeightsFile>>,
    metadata: BTreeMap<String, MetadataValues>,
    tensors: BTreeMap<String, FileTensor>,
}

impl Gguf {
    /// Reads the header of `path`. If `path` is any part of a split model, reads the headers of all parts.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        Self::open_with(path, WeightsFile::open)
    }

    /// Like [`Self::open`], for files that `open_file` provides.
    pub fn open_with(
        path: &Path,
        open_file: impl Fn(&Path) -> Result<WeightsFile, FileError>,
    ) -> Result<Self, FileError> {
        let mut model = Self::open_parts(path, open_file)?;
        model.normalize()?;
        model.stack_expert_tensors()?;
        Ok(model)
    }

    fn open_parts(
        path: &Path,
        open_file: impl Fn(&Path) -> Result<WeightsFile, FileError>,
    ) -> Result<Self, FileError> {
        let requested_part = Self::from_part(open_file(path)?)?;
        let part_count = requested_part.get_integer("split.count")?.unwrap_or(1);
        if part_count <= 1 {
            return Ok(requested_part);
        }
        let open_sibling = |index| {
            let part = Self::from_part(open_file(&requested_part.get_part_path(index, part_count)?)?)?;
            if (part.get_integer("split.no")?, part.get_integer("split.count")?)
                != (Some(index), Some(part_count))
            {
                return Err(FileError::corrupted(
                    part.path(),
                    format!("it is not part {} of {part_count}", index + 1),
                ));
            }
            Ok(part)
        };
        let mut model = open_sibling(0)?;
        for index in 1..part_count {
            let part = open_sibling(index)?;
            model.parts.extend(part.parts);
            model.add_tensors(part.tensors.into_values())?;
        }
        let tensor_count = model.tensors.len();
        match model.get_integer("split.tensors.count")? {
            Some(expected_count) if expected_count != tensor_count => Err(FileError::corrupted(
                path,
                format!(
                    "its parts contain {tensor_count} tensors, but split.tensors.count is {expected_count}"
                ),
            )),
            _ => Ok(model),
        }
    }

    fn from_part(file: WeightsFile) -> Result<Self, FileError> {
        let file = Arc::new(file);
        let GgufHeader { metadata, tensors } = GgufHeader::from_file(&file)?;
        let mut part = Self { parts: vec![file], metadata, tensors: BTreeMap::new() };
        part.add_tensors(tensors)?;
        Ok(part)
    }

    fn add_tensors(&mut self, tensors: impl IntoIterator<Item = FileTensor>) -> Result<(), FileError> {
        for tensor in tensors {
            if let Some(duplicate) = self.tensors.insert(tensor.name.clone(), tensor) {
                return Err(FileError::corrupted(
                    self.path(),
                    format!("tensor {} is defined twice", duplicate.name),
                ));
            }
        }
        Ok(())
    }

    /// Returns the path of the part with 0-based `index`, derived from this part's file name.
    fn get_part_path(&self, index: usize, part_count: usize) -> Result<PathBuf, FileError> {
        let format_suffix = |index: usize| format!("-{:05}-of-{part_count:05}.gguf", index + 1);
        let suffix = format_suffix(self.get_integer("split.no")?.unwrap_or(0));
        let name = self.path().file_name().and_then(|name| name.to_str());
        let Some(stem) = name.and_then(|name| name.strip_suffix(&suffix)) else {
            let reason = format!("it is one of {part_count} parts, so its name must end in {suffix}");
            return Err(FileError::unsupported(self.path(), reason));
        };
        Ok(self.path().with_file_name(format!("{stem}{}", format_suffix(index))))
    }

    /// The path of the file, or of the first part of a split model.
    pub fn path(&self) -> &Path {
        &self.parts[0].path
    }

    pub fn get_string(&self, key: &str) -> Result<Option<&str>, FileError> {
        self.get_metadata(key, "a string", |values| into_single(values.to_strings()?))
    }

    pub fn get_integer(&self, key: &str) -> Result<Option<usize>, FileError> {
        self.get_metadata(key, "a non-negative integer", |values| {
            into_single(values.to_integers()?)?.try_into().ok()
        })
    }

    pub fn get_float(&self, key: &str) -> Result<Option<f64>, FileError> {
        self.get_metadata(key, "a number", |values| into_single(values.to_floats()?))
    }

    pub fn get_bool(&self, key: &str) -> Result<Option<bool>, FileError> {
        self.get_metadata(key, "a boolean", |values| Some(into_single(values.to_integers()?)? != 0))
    }

    pub fn get_strings(&self, key: &str) -> Result<Option<Vec<&str>>, FileError> {
        self.get_metadata(key, "a list of strings", MetadataValues::to_strings)
    }

    /// Booleans convert to 0 and 1, and a scalar to a one-element list.
    pub fn get_integers(&self, key: &str) -> Result<Option<Vec<i64>>, FileError> {
        self.get_metadata(key, "a list of integers", MetadataValues::to_integers)
    }

    pub fn get_floats(&self, key: &str) -> Result<Option<Vec<f32>>, FileError> {
        self.get_metadata(key, "a list of numbers", |values| {
            Some(values.to_floats()?.iter().map(|&value| value as f32).collect())
        })
    }

    fn get_metadata<'a, T>(
        &'a self,
        key: &str,
        expected_type: &str,
        convert: impl FnOnce(&'a MetadataValues) -> Option<T>,
    ) -> Result<Option<T>, FileError> {
        let create_type_error = || FileError::corrupted(self.path(), format!("{key} is not {expected_type}"));
        self.metadata.get(key).map(|values| convert(values).ok_or_else(create_type_error)).transpose()
    }

    pub fn get_tensor(&self, name: &str) -> Option<&FileTensor> {
        self.tensors.get(name)
    }

    /// Returns an error if the tensor is missing or has another shape. As in GGML, leading dimensions of 1 are optional.
    pub fn require_tensor_with_shape(&self, name: &str, shape: &[usize]) -> Result<&FileTensor, FileError> {
        let trim_shape =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&size| size == 1));
        let reason = match self.get_tensor(name) {
            Some(tensor) if trim_shape(&tensor.shape) == trim_shape(shape) => return Ok(tensor),
            Some(tensor) => {
                format!("tensor {name} has shape {:?}, but the header implies {shape:?}", tensor.shape)
            }
            None => format!("it has no tensor {name}"),
        };
        Err(FileError::corrupted(self.path(), reason))
    }

    /// Iterates over the tensors, sorted by name.
    pub fn iter_tensors(&self) -> impl ExactSizeIterator<Item = &FileTensor> {
        self.tensors.values()
    }

    /// The total size of the tensor data in bytes, excluding padding.
    pub fn total_tensor_bytes(&self) -> u64 {
        self.iter_tensors().map(|tensor| tensor.byte_size() as u64).sum()
    }

    /// Hashes every byte of every part into 32 hex digits: XXH3-128 over the XXH3-128 digests of the chunks.
    pub fn compute_content_hash(&self) -> Result<String, FileError> {
        let mut hasher = Xxh3::new();
        for part in &self.parts {
            let hash_chunk = |buffer: &mut Vec<u8>, index| {
                let offset = index as u64 * HASH_CHUNK_BYTES;
                buffer.resize(HASH_CHUNK_BYTES.min(part.byte_size - offset) as usize, 0);
                part.read_at(offset, buffer).map_err(|cause| FileError::from_io(&part.path, cause))?;
                Ok(xxh3_128(buffer).to_le_bytes())
            };
            let chunks = (0..part.byte_size.div_ceil(HASH_CHUNK_BYTES) as usize).into_par_iter();
            let digests: Result<Vec<_>, FileError> = chunks.map_init(Vec::new, hash_chunk).collect();
            hasher.update(digests?.as_flattened());
        }
        Ok(format!("{:032x}", hasher.digest128()))
    }
}

fn into_single<T>(list: Vec<T>) -> Option<T> {
    <[T; 1]>::try_from(list).ok().map(|[item]| item)
}
