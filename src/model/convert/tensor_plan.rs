//! Matches the tensors that a configuration implies with those in the checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use candle_core::Device;
use candle_core::quantized::QTensor;
use safetensors::Dtype;

use super::checkpoint_config::CheckpointConfig;
use super::quantization::{Quantization, TensorRole};
use super::stored_tensor::{Encoding, MXFP4_BLOCK_SIZE, StoredMatrix, StoredTensor};
use super::tensor_mapping::{EMBEDDING_TENSOR, EXPERT_PLACEHOLDER, Presence, TensorMapping, list_mappings};
use crate::gguf::{FileError, WeightType};

const FLOAT_DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::BF16];

pub enum MatrixSource {
    Checkpoint(StoredMatrix),
    Computed(Vec<f32>),
}

/// An output tensor.
pub struct PlannedTensor {
    pub mapping: TensorMapping,
    pub weight_type: WeightType,
    /// One per stacked matrix.
    pub sources: Vec<MatrixSource>,
}

impl PlannedTensor {
    /// Returns the output bytes of `rows` of the matrix from `source`. `path` is used in errors.
    pub fn encode_rows(
        &self,
        source: &MatrixSource,
        rows: Range<usize>,
        path: &Path,
    ) -> Result<Vec<u8>, FileError> {
        let (transform, (_, shape)) = (&self.mapping.transform, self.mapping.get_matrix_layout());
        let values = match source {
            MatrixSource::Checkpoint(matrix @ StoredMatrix { encoding: Encoding::Mxfp4 { scales }, .. }) => {
                return matrix.read_mxfp4_blocks(scales, &transform.map_rows(rows, shape[0]));
            }
            MatrixSource::Checkpoint(matrix) => transform.read_rows(matrix, shape, rows)?,
            MatrixSource::Computed(values) => values.clone(),
        };
        let create_corrupted_error = |reason| {
            FileError::corrupted(path, format!("the weights of {} {reason}", self.mapping.gguf_name))
        };
        // Unlike `all`, a fold has no early exit, so it vectorizes.
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Err(create_corrupted_error("contain NaN or infinity".into()));
        }
        let quantize_values = || {
            let value_count = values.len();
            let values = candle_core::Tensor::from_vec(values, value_count, &Device::Cpu)?;
            let dtype = self.weight_type.to_candle_dtype().expect("candle implements every output type");
            candle_core::Result::Ok(QTensor::quantize(&values, dtype)?.data()?.into_owned())
        };
        quantize_values().map_err(|cause| create_corrupted_error(format!("cannot be quantized: {cause}")))
    }
}

/// Plans every tensor of the GGUF file, in output order. The first is the token embedding.
pub fn plan_tensors(
    checkpoint_directory: &Path,
    config: &CheckpointConfig,
    quantization: Quantization,
    tensors: &BTreeMap<String, StoredTensor>,
) -> Result<Vec<PlannedTensor>, FileError> {
    let vocab_size =
        tensors.get(EMBEDDING_TENSOR).and_then(|embedding| embedding.shape.first().copied()).unwrap_or(0);
    let mut planner =
        TensorPlanner { checkpoint_directory, config, quantization, tensors, used_names: BTreeSet::new() };
    let mut plan = Vec::new();
    for mapping in list_mappings(config, vocab_size, &|name| tensors.contains_key(name)) {
        match mapping.presence {
            Presence::Optional if !tensors.contains_key(&mapping.source_name) => {}
            Presence::Required | Presence::Optional => plan.push(planner.plan_tensor(mapping)?),
            Presence::Unused => {
                planner.used_names.extend([format_scales_name(&mapping.source_name), mapping.source_name])
            }
        }
    }
    if let Some((_, tensor)) = tensors.iter().find(|(name, _)| !planner.used_names.contains(*name)) {
        let reason = format!("tensor {} is unexpected for its config.json", tensor.name);
        return Err(FileError::unsupported(checkpoint_directory, reason));
    }
    plan.extend(config.rope_factors.iter().map(|(name, factors)| PlannedTensor {
        mapping: TensorMapping::new(name, name, &[factors.len()], TensorRole::Float),
        weight_type: WeightType::F32,
        sources: vec![MatrixSource::Computed(factors.clone())],
    }));
    Ok(plan)
}

/// The name of the scales of the FP8 tensor `name`.
fn format_scales_name(name: &str) -> String {
    format!("{name}_scale_inv")
}

struct TensorPlanner<'a> {
    checkpoint_directory: &'a Path,
    config: &'a CheckpointConfig,
    quantization: Quantization,
    tensors: &'a BTreeMap<String, StoredTensor>,
    used_names: BTreeSet<String>,
}

impl TensorPlanner<'_> {
    fn plan_tensor(&mut self, mut mapping: TensorMapping) -> Result<PlannedTensor, FileError> {
        let (matrix_count, shape) = mapping.get_matrix_layout();
        let name = &mapping.source_name;
        let is_mxfp4 = mapping.shape.len() == 3 && self.tensors.contains_key(&format!("{name}_blocks"));
        mapping.transform.is_transposed &= !is_mxfp4;
        let source_shape = mapping.transform.get_source_shape(shape);
        let matrices = if name.contains(EXPERT_PLACEHOLDER) {
            let names = (0..matrix_count).map(|index| name.replace(EXPERT_PLACEHOLDER, &index.to_string()));
            names.map(|name| self.require_float_stack(&name, 1, source_shape)).collect::<Result<_, _>>()?
        } else {
            let require_stack = if is_mxfp4 { Self::require_mxfp4_stack } else { Self::require_float_stack };
            let first = require_stack(self, name, matrix_count, source_shape)?;
            Vec::from_iter((0..matrix_count).map(|index| StoredMatrix { index, ..first.clone() }))
        };
        // Any other type would be larger or lose precision.
        let weight_type = if is_mxfp4 {
            WeightType::Mxfp4
        } else {
            self.quantization.select_weight_type(mapping.role, shape[1])
        };
        Ok(PlannedTensor {
            mapping,
            weight_type,
            sources: matrices.into_iter().map(MatrixSource::Checkpoint).collect(),
        })
    }

    /// Returns the first of `matrix_count` stacked matrices of `shape`.
    fn require_float_stack(
        &mut self,
        name: &str,
        matrix_count: usize,
        shape: [usize; 2],
    ) -> Result<StoredMatrix, FileError> {
        let stack_shape = [matrix_count, shape[0], shape[1]];
        if self.tensors.get(name).is_none_or(|tensor| tensor.dtype != Dtype::F8_E4M3) {
            let tensor = self.require_tensor(name, &FLOAT_DTYPES, &stack_shape)?;
            return Ok(StoredMatrix { tensor, encoding: Encoding::Float, index: 0, shape });
        }
        let tensor = self.require_tensor(name, &[Dtype::F8_E4M3], &stack_shape)?;
        let block_shape = self.config.fp8_block_shape.unwrap_or(shape);
        let grid = [matrix_count, shape[0].div_ceil(block_shape[0]), shape[1].div_ceil(block_shape[1])];
        let scales = self.require_tensor(&format_scales_name(name), &FLOAT_DTYPES, &grid)?;
        Ok(StoredMatrix { tensor, encoding: Encoding::Fp8 { scales, block_shape }, index: 0, shape })
    }

    /// Like [`Self::require_float_stack`].
    fn require_mxfp4_stack(
        &mut self,
        name: &str,
        matrix_count: usize,
        shape: [usize; 2],
    ) -> Result<StoredMatrix, FileError> {
        if !shape[1].is_multiple_of(MXFP4_BLOCK_SIZE) {
            let reason = format!(
                "MXFP4 tensor {name} has rows of {} weights, not a multiple of {MXFP4_BLOCK_SIZE}",
                shape[1]
            );
            return Err(FileError::corrupted(self.checkpoint_directory, reason));
        }
        let blocks_shape = [matrix_count, shape[0], shape[1] / MXFP4_BLOCK_SIZE, MXFP4_BLOCK_SIZE / 2];
        let tensor = self.require_tensor(&format!("{name}_blocks"), &[Dtype::U8], &blocks_shape)?;
        let scales = self.require_tensor(&format!("{name}_scales"), &[Dtype::U8], &blocks_shape[..3])?;
        Ok(StoredMatrix { tensor, encoding: Encoding::Mxfp4 { scales }, index: 0, shape })
    }

    fn require_tensor(
        &mut self,
        name: &str,
        dtypes: &[Dtype],
        shape: &[usize],
    ) -> Result<StoredTensor, FileError> {
        let Some(tensor) = self.tensors.get(name) else {
            return Err(FileError::corrupted(self.checkpoint_directory, format!("it has no tensor {name}")));
        };
        tensor.validate(dtypes, shape)?;
        self.used_names.insert(name.into());
        Ok(tensor.clone())
    }
}
