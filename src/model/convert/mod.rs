//! Converts a transformers checkpoint to one self-contained GGUF file, following llama.cpp's conventions.

mod checkpoint_config;
mod expert_settings;
mod feed_forward_layout;
mod layer_shape;
mod layer_type;
#[cfg(test)]
mod layout_tests;
mod model_type;
mod quantization;
mod rope;
mod shards;
mod stored_tensor;
mod tensor_mapping;
mod tensor_plan;
#[cfg(test)]
mod tests;
mod text_config;
mod transform;

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use candle_core::quantized::gguf_file::Value;
use rayon::prelude::*;

use super::ModelError;
use crate::gguf::{ALIGNMENT, FileError, encode_header};
use crate::tokenizer;
use crate::util::Progress;
use checkpoint_config::CheckpointConfig;
pub use quantization::{Quantization, UnknownQuantization};
pub use shards::{SHARD_INDEX_FILE, WEIGHTS_FILE, read_shard_names};
use tensor_plan::{MatrixSource, PlannedTensor};

/// Part of the cache key. Increment it whenever the output for a given checkpoint changes.
pub const CONVERTER_VERSION: u32 = 2;

/// The approximate number of weights that a thread converts at a time, which bounds its memory use.
const WEIGHTS_PER_CHUNK: usize = 1 << 16;
/// A chunk of a transposed matrix reads a part of every stored row, so it has this many rows to keep the reads large.
const TRANSPOSED_CHUNK_ROWS: usize = 512;

/// Checks that the `config.json` at `config_path` describes a supported model. It reads no weights.
pub fn validate_config(config_path: &Path) -> Result<(), FileError> {
    CheckpointConfig::from_file(config_path).map(drop)
}

/// Overwrites `output` with the checkpoint in GGUF format. The result depends only on `quantization` and on
/// the contents of the checkpoint's files.
pub fn convert_checkpoint(
    checkpoint_directory: &Path,
    quantization: Quantization,
    output: &mut File,
    progress: &dyn Progress,
) -> Result<(), ModelError> {
    let config = CheckpointConfig::from_file(&checkpoint_directory.join("config.json"))?;
    let tensors = shards::read_tensors(checkpoint_directory)?;
    let plan = tensor_plan::plan_tensors(checkpoint_directory, &config, quantization, &tensors)?;
    let mut metadata = build_model_metadata(&config, quantization, plan[0].mapping.shape[0]);
    metadata.extend(tokenizer::read_checkpoint_metadata(checkpoint_directory)?);

    let entries = plan.iter().map(|tensor| {
        (tensor.mapping.gguf_name.as_str(), tensor.weight_type, tensor.mapping.shape.as_slice())
    });
    let header = encode_header(&metadata, entries);
    let (mut offsets, mut file_size, mut tensor_bytes) = (Vec::new(), header.len() as u64, 0);
    for tensor in &plan {
        let byte_count =
            tensor.weight_type.compute_stored_bytes(tensor.mapping.shape.iter().product()) as u64;
        offsets.push(file_size);
        file_size = (file_size + byte_count).next_multiple_of(ALIGNMENT as u64);
        tensor_bytes += byte_count;
    }
    // Truncating and then extending the file zero-fills the padding between tensors.
    let prepared = output
        .set_len(0)
        .and_then(|()| output.set_len(file_size))
        .and_then(|()| write_at(output, 0, &header));
    prepared.map_err(ModelError::Write)?;

    progress.start(&format!("Quantizing to {quantization}"), tensor_bytes);
    let output = Mutex::new(output);
    let chunks =
        plan.iter().zip(offsets).flat_map(|(tensor, file_offset)| split_into_chunks(tensor, file_offset));
    let result = chunks.par_bridge().try_for_each(|chunk| {
        let bytes = chunk.tensor.encode_rows(chunk.source, chunk.rows, checkpoint_directory)?;
        write_at(&mut output.lock().expect("no writer panics"), chunk.file_offset, &bytes)
            .map_err(ModelError::Write)?;
        progress.advance(bytes.len() as u64);
        if progress.is_cancelled() { Err(ModelError::Cancelled) } else { Ok(()) }
    });
    progress.finish();
    result
}

fn build_model_metadata(
    config: &CheckpointConfig,
    quantization: Quantization,
    vocab_size: usize,
) -> Vec<(String, Value)> {
    let architecture = config.model_type.architecture.name;
    let mut metadata = vec![
        ("general.architecture".into(), Value::String(architecture.into())),
        ("general.file_type".into(), Value::U32(quantization.file_type)),
        ("general.quantization_version".into(), Value::U32(2)),
        (format!("{architecture}.vocab_size"), Value::U32(vocab_size as u32)),
    ];
    metadata
        .extend(config.metadata.iter().map(|(key, value)| (format!("{architecture}.{key}"), value.clone())));
    metadata
}

fn write_at(output: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    output.seek(SeekFrom::Start(offset))?;
    output.write_all(bytes)
}

/// A row range of one matrix of a tensor, and its byte offset in the output file.
struct TensorChunk<'a> {
    tensor: &'a PlannedTensor,
    source: &'a MatrixSource,
    rows: Range<usize>,
    file_offset: u64,
}

/// Splits `tensor`, which is stored from `file_offset`.
fn split_into_chunks(tensor: &PlannedTensor, file_offset: u64) -> impl Iterator<Item = TensorChunk<'_>> {
    let (_, [row_count, column_count]) = tensor.mapping.get_matrix_layout();
    let row_bytes = tensor.weight_type.compute_stored_bytes(column_count);
    let rows_per_chunk = if tensor.mapping.transform.is_transposed {
        TRANSPOSED_CHUNK_ROWS
    } else {
        WEIGHTS_PER_CHUNK.div_ceil(column_count)
    };
    tensor.sources.iter().enumerate().flat_map(move |(matrix_index, source)| {
        (0..row_count).step_by(rows_per_chunk).map(move |first_row| TensorChunk {
            tensor,
            source,
            rows: first_row..row_count.min(first_row + rows_per_chunk),
            file_offset: file_offset + ((matrix_index * row_count + first_row) * row_bytes) as u64,
        })
    })
}
