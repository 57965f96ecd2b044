//! Presents a file with one tensor per expert, as llama.cpp wrote Mixtral until April 2024, with stacked tensors.

use std::sync::Arc;

use super::{FileError, FileTensor, Gguf, WeightsFile};

const EXPERT_MODULE_SUFFIXES: [&str; 3] = [".ffn_gate", ".ffn_up", ".ffn_down"];

impl Gguf {
    /// Replaces `MODULE.0.weight`, `MODULE.1.weight` and so on with `MODULE_exps.weight`. It reads no data.
    pub(super) fn stack_expert_tensors(&mut self) -> Result<(), FileError> {
        let modules = (self.tensors.keys().filter_map(|name| name.strip_suffix(".0.weight")))
            .filter(|module| EXPERT_MODULE_SUFFIXES.iter().any(|suffix| module.ends_with(suffix)));
        for module in Vec::from_iter(modules.map(str::to_owned)) {
            let experts =
                (0..).map_while(|index| self.tensors.remove(&format!("{module}.{index}.weight"))).collect();
            let stack = self.stack_tensors(format!("{module}_exps.weight"), experts)?;
            self.add_tensors([stack])?;
        }
        Ok(())
    }

    /// `experts` must not be empty.
    fn stack_tensors(&self, name: String, experts: Vec<FileTensor>) -> Result<FileTensor, FileError> {
        let first = &experts[0];
        let (weight_type, expert_bytes) = (first.weight_type, first.byte_size());
        if let Some(expert) =
            experts.iter().find(|expert| expert.weight_type != weight_type || expert.shape != first.shape)
        {
            let reason = format!("tensor {} differs from {} in type or shape", expert.name, first.name);
            return Err(FileError::unsupported(self.path(), reason));
        }
        let shape = [&[experts.len()], &first.shape[..]].concat();
        let byte_size = (experts.len() * expert_bytes) as u64;
        let file = WeightsFile::from_reader(self.path(), byte_size, move |offset, buffer| {
            let (start, mut bytes_read) = (offset as usize, 0);
            while bytes_read < buffer.len() {
                let (index, expert_offset) =
                    ((start + bytes_read) / expert_bytes, (start + bytes_read) % expert_bytes);
                let byte_count = (buffer.len() - bytes_read).min(expert_bytes - expert_offset);
                experts[index].read_at(expert_offset, &mut buffer[bytes_read..][..byte_count])?;
                bytes_read += byte_count;
            }
            Ok(())
        });
        FileTensor::new(name, weight_type, shape, Arc::new(file), 0)
    }
}

#[cfg(test)]
mod tests {
    use crate::gguf::WeightType;
    use crate::gguf::test_support::{GgufBuilder, assert_unsupported, open_bytes};

    /// Stores 11 experts of 32 bytes each, in descending order.
    fn build_expert_file() -> GgufBuilder {
        (0..11).rev().fold(GgufBuilder::default(), |builder, index| {
            builder.with_tensor(&format!("blk.0.ffn_up.{index}.weight"), WeightType::F32, &[2, 4])
        })
    }

    #[test]
    fn experts_are_stacked_in_index_order() {
        let values = Vec::from_iter((0..88_u8).map(f32::from));
        let mut bytes = build_expert_file().to_bytes();
        bytes.truncate(bytes.len() - size_of_val(&values[..]));
        bytes.extend(values.rchunks(8).flatten().flat_map(|value| value.to_le_bytes()));
        let gguf = open_bytes(&bytes).unwrap();
        let stack = gguf.require_tensor_with_shape("blk.0.ffn_up_exps.weight", &[11, 2, 4]).unwrap();
        assert_eq!((gguf.iter_tensors().len(), stack.read_floats().unwrap()), (1, values));

        let mut buffer = [0; 8];
        stack.read_at(60, &mut buffer).unwrap();
        assert_eq!(buffer, [15_f32, 16.0].map(f32::to_le_bytes).as_flattened());
    }

    #[test]
    fn experts_of_different_types_or_shapes_are_rejected() {
        for (weight_type, shape) in [(WeightType::F16, [2, 4]), (WeightType::F32, [4, 2])] {
            let builder = build_expert_file().with_tensor("blk.0.ffn_up.11.weight", weight_type, &shape);
            assert_unsupported(builder.open(), "blk.0.ffn_up.11.weight differs");
        }
    }
}
