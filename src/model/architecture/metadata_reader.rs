//! Validated access to the metadata keys with an architecture's prefix, and to tensor shapes.

use crate::gguf::{FileError, Gguf};

pub struct MetadataReader<'a> {
    pub gguf: &'a Gguf,
    pub architecture: &'static str,
}

impl MetadataReader<'_> {
    pub fn create_corrupted_error(&self, reason: String) -> FileError {
        FileError::corrupted(self.gguf.path(), reason)
    }

    pub fn create_unsupported_error(&self, reason: String) -> FileError {
        FileError::unsupported(self.gguf.path(), reason)
    }

    /// Returns `key` with the architecture's prefix, as in `llama.block_count`.
    pub fn qualify_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get_float(&self, key: &str) -> Result<Option<f64>, FileError> {
        self.gguf.get_float(&self.qualify_key(key))
    }

    pub fn get_bool(&self, key: &str) -> Result<Option<bool>, FileError> {
        self.gguf.get_bool(&self.qualify_key(key))
    }

    /// Reads a number that must be positive and normal as an `f32`.
    pub fn get_positive_float(&self, key: &str) -> Result<Option<f64>, FileError> {
        match self.get_float(key)? {
            Some(value) if !is_positive(value as f32) => Err(self
                .create_corrupted_error(format!("{} must be positive, got {value}", self.qualify_key(key)))),
            value => Ok(value),
        }
    }

    /// Reads an integer that must be in `1..=u32::MAX`.
    pub fn get_size(&self, key: &str) -> Result<Option<usize>, FileError> {
        let size = self.gguf.get_integer(&self.qualify_key(key))?;
        size.map(|size| self.check_size(key, size as i64)).transpose()
    }

    pub fn require_value<T>(
        &self,
        key: &str,
        get_value: fn(&Self, &str) -> Result<Option<T>, FileError>,
    ) -> Result<T, FileError> {
        get_value(self, key)?.ok_or_else(|| self.create_missing_key_error(key))
    }

    pub fn require_size(&self, key: &str) -> Result<usize, FileError> {
        self.require_value(key, Self::get_size)
    }

    /// Like [`Self::get_size`], but 0 means that the key is absent.
    pub fn get_nonzero_size(&self, key: &str) -> Result<Option<usize>, FileError> {
        if self.get_float(key)? == Some(0.0) { Ok(None) } else { self.get_size(key) }
    }

    /// Like [`Self::get_positive_float`], but 0 means that the key is absent.
    pub fn get_nonzero_float(&self, key: &str) -> Result<Option<f64>, FileError> {
        if self.get_float(key)? == Some(0.0) { Ok(None) } else { self.get_positive_float(key) }
    }

    /// The context length before RoPE scaling.
    pub fn read_original_context_length(&self) -> Result<usize, FileError> {
        self.get_size("rope.scaling.original_context_length")?
            .map_or_else(|| self.require_size("context_length"), Ok)
    }

    /// Reads a key that has either one integer for all layers or one per layer.
    pub fn get_layer_values(&self, key: &'static str) -> Result<LayerValues<'_>, FileError> {
        let values = self.gguf.get_integers(&self.qualify_key(key))?;
        let block_count = self.require_size("block_count")?;
        match values.as_ref().map(Vec::len) {
            Some(value_count) if value_count != 1 && value_count != block_count => Err(self
                .create_corrupted_error(format!(
                    "{} has {value_count} values for {block_count} layers",
                    self.qualify_key(key)
                ))),
            _ => Ok(LayerValues { metadata: self, key, values }),
        }
    }

    /// Returns the row count of the matrix `name`, which must have `column_count` columns.
    pub fn get_row_count(&self, name: &str, column_count: usize) -> Result<usize, FileError> {
        let row_count = self.gguf.get_tensor(name).map_or(1, |tensor| tensor.shape[0]);
        self.gguf.require_tensor_with_shape(name, &[row_count, column_count]).map(|_| row_count)
    }

    fn check_size(&self, key: &str, size: i64) -> Result<usize, FileError> {
        u32::try_from(size).ok().filter(|&size| size > 0).map(|size| size as usize).ok_or_else(|| {
            self.create_corrupted_error(format!(
                "{} must be in 1..=2^32-1, got {size}",
                self.qualify_key(key)
            ))
        })
    }

    fn create_missing_key_error(&self, key: &str) -> FileError {
        self.create_corrupted_error(format!("it has no {}", self.qualify_key(key)))
    }
}

/// One value for all layers, or one per layer. Only the values in use are validated, since a layer without the
/// feature may have 0.
pub struct LayerValues<'a> {
    metadata: &'a MetadataReader<'a>,
    key: &'static str,
    values: Option<Vec<i64>>,
}

impl LayerValues<'_> {
    pub fn get_size(&self, layer_index: usize) -> Result<Option<usize>, FileError> {
        let size = self.values.as_ref().map(|values| values[layer_index.min(values.len() - 1)]);
        size.map(|size| self.metadata.check_size(self.key, size)).transpose()
    }

    pub fn require_size(&self, layer_index: usize) -> Result<usize, FileError> {
        self.get_size(layer_index)?.ok_or_else(|| self.metadata.create_missing_key_error(self.key))
    }
}

pub fn is_positive(value: f32) -> bool {
    value.is_normal() && value > 0.0
}
