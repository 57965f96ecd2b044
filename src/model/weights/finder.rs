//! Looks up tensors by name, checks their shapes, and records which ones are used.

use std::collections::HashSet;

use super::tensor_rows::TensorRows;
use super::{LinearIndex, VectorIndex};
use crate::backend::{ExpertShape, LinearPart, LinearSpec};
use crate::gguf::{FileError, FileTensor, Gguf};

/// Appends each tensor that it finds to `vectors` or `linears`, and returns its index there.
///
/// Every name is relative to `prefix`. A matrix's name omits the suffixes `.weight` and `.bias`.
pub struct TensorFinder<'a> {
    gguf: &'a Gguf,
    pub prefix: String,
    pub vectors: Vec<Vec<f32>>,
    pub linears: Vec<LinearSpec<'a>>,
    /// See `Architecture::required_tensors`.
    required_names: Vec<&'static str>,
    used_names: HashSet<&'a str>,
}

/// The dimensions that the parts of a linear layer share.
#[derive(Clone, Copy)]
pub struct LinearShape {
    pub input_size: usize,
    pub max_rows: usize,
    pub experts: Option<ExpertShape>,
}

impl<'a> TensorFinder<'a> {
    pub fn new(gguf: &'a Gguf, required_names: Vec<&'static str>) -> Self {
        Self {
            gguf,
            prefix: String::new(),
            vectors: Vec::new(),
            linears: Vec::new(),
            required_names,
            used_names: HashSet::new(),
        }
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.gguf.get_tensor(&format!("{}{name}", self.prefix)).is_some()
    }

    /// Whether an optional tensor exists, or the architecture requires it.
    pub fn expects_tensor(&self, name: &str) -> bool {
        self.required_names.contains(&name) || self.has_tensor(name)
    }

    /// Exempts a tensor from [`Self::reject_unused_tensors`], if it exists.
    pub fn ignore_tensor(&mut self, name: &str) {
        let tensor = self.gguf.get_tensor(&format!("{}{name}", self.prefix));
        self.used_names.extend(tensor.map(|tensor| tensor.name.as_str()));
    }

    pub fn read_values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, FileError> {
        self.find_tensor(name, shape)?.read_floats()
    }

    pub fn add_vector(&mut self, values: Vec<f32>) -> VectorIndex {
        self.vectors.push(values);
        self.vectors.len() - 1
    }

    pub fn find_vector(&mut self, name: &str, len: usize) -> Result<VectorIndex, FileError> {
        self.find_scaled_vector(name, len, 1.0)
    }

    /// Multiplies the stored values by `scale`.
    pub fn find_scaled_vector(
        &mut self,
        name: &str,
        len: usize,
        scale: f32,
    ) -> Result<VectorIndex, FileError> {
        let values = self.read_values(name, &[len])?;
        Ok(self.add_vector(values.into_iter().map(|value| value * scale).collect()))
    }

    pub fn find_optional_vector(&mut self, name: &str, len: usize) -> Result<Option<VectorIndex>, FileError> {
        self.expects_tensor(name).then(|| self.find_vector(name, len)).transpose()
    }

    pub fn add_linear(&mut self, parts: Vec<LinearPart<'a>>, shape: LinearShape) -> LinearIndex {
        self.linears.push(LinearSpec { parts, max_rows: shape.max_rows, experts: shape.experts });
        self.linears.len() - 1
    }

    pub fn find_linear(
        &mut self,
        name: &str,
        output_size: usize,
        shape: LinearShape,
    ) -> Result<LinearIndex, FileError> {
        let parts = self.find_parts(name, &[output_size], shape)?;
        Ok(self.add_linear(parts, shape))
    }

    /// Matrices that are stored either as the one tensor `fused_name` or as the tensors `names`.
    pub fn find_stacked_parts(
        &mut self,
        fused_name: &str,
        names: &[&str],
        output_sizes: &[usize],
        shape: LinearShape,
    ) -> Result<Vec<LinearPart<'a>>, FileError> {
        if self.has_tensor(&format!("{fused_name}.weight"))
            && !self.has_tensor(&format!("{}.weight", names[0]))
        {
            return self.find_parts(fused_name, output_sizes, shape);
        }
        let mut parts = Vec::new();
        for (name, &output_size) in names.iter().zip(output_sizes) {
            parts.extend(self.find_parts(name, &[output_size], shape)?);
        }
        Ok(parts)
    }

    /// Splits one tensor and its optional bias into parts with `output_sizes` rows, for each expert if it has any.
    pub fn find_parts(
        &mut self,
        name: &str,
        output_sizes: &[usize],
        shape: LinearShape,
    ) -> Result<Vec<LinearPart<'a>>, FileError> {
        let expert_count = shape.experts.map(|experts| experts.expert_count);
        let row_shape = Vec::from_iter(expert_count.into_iter().chain([output_sizes.iter().sum()]));
        self.split_tensor(name, &row_shape, shape.input_size, expert_count.unwrap_or(1), output_sizes)
    }

    /// Splits each of the `group_count` groups of a tensor's rows into parts with `part_sizes` rows. `row_shape` is the
    /// shape of the optional bias.
    pub fn split_tensor(
        &mut self,
        name: &str,
        row_shape: &[usize],
        input_size: usize,
        group_count: usize,
        part_sizes: &[usize],
    ) -> Result<Vec<LinearPart<'a>>, FileError> {
        let tensor = self.find_tensor(&format!("{name}.weight"), &[row_shape, &[input_size]].concat())?;
        let bias_name = format!("{name}.bias");
        let bias =
            self.expects_tensor(&bias_name).then(|| self.read_values(&bias_name, row_shape)).transpose()?;
        let mut rows = 0..0;
        let create_part = |&part_size: &usize| {
            rows = rows.end..rows.end + part_size;
            let source = TensorRows { tensor, group_count, rows: rows.clone() };
            LinearPart {
                bias: bias.as_ref().map(|bias| source.select_values(bias)),
                source: Box::new(source),
            }
        };
        Ok(part_sizes.iter().map(create_part).collect())
    }

    fn find_tensor(&mut self, name: &str, shape: &[usize]) -> Result<&'a FileTensor, FileError> {
        let tensor = self.gguf.require_tensor_with_shape(&format!("{}{name}", self.prefix), shape)?;
        self.used_names.insert(&tensor.name);
        Ok(tensor)
    }

    /// An unused tensor means an architecture feature that the decoder would silently ignore.
    pub fn reject_unused_tensors(&self, is_ignored: impl Fn(&str) -> bool) -> Result<(), FileError> {
        let is_unused = |name: &str| !self.used_names.contains(name) && !is_ignored(name);
        match self.gguf.iter_tensors().find(|tensor| is_unused(&tensor.name)) {
            Some(tensor) => Err(FileError::unsupported(
                self.gguf.path(),
                format!("the decoder does not use its tensor {}", tensor.name),
            )),
            None => Ok(()),
        }
    }
}
