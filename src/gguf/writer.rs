//! Encodes a GGUF header. candle's writer is not used because it needs every tensor in memory at once.

use candle_core::quantized::gguf_file::Value;

use super::value::{ARRAY_TYPE_ID, STRING_TYPE_ID, ScalarType};
use super::{ALIGNMENT, MAGIC, WeightType};

/// Encodes a version 3 header for `tensors`, given as (name, weight type, shape). The caller must append each
/// tensor's data in the same order, padded to a multiple of [`ALIGNMENT`].
pub fn encode_header<'a>(
    metadata: &[(String, Value)],
    tensors: impl ExactSizeIterator<Item = (&'a str, WeightType, &'a [usize])>,
) -> Vec<u8> {
    let mut output = MAGIC.to_vec();
    output.extend(3_u32.to_le_bytes());
    write_size(&mut output, tensors.len());
    write_size(&mut output, metadata.len());
    for (key, value) in metadata {
        write_string(&mut output, key);
        output.extend(get_type_id(value).to_le_bytes());
        write_value(&mut output, value);
    }
    let mut offset = 0;
    for (name, weight_type, shape) in tensors {
        write_string(&mut output, name);
        output.extend((shape.len() as u32).to_le_bytes());
        shape.iter().rev().for_each(|&size| write_size(&mut output, size));
        output.extend((weight_type as u32).to_le_bytes());
        write_size(&mut output, offset);
        offset += weight_type.compute_stored_bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }
    output.resize(output.len().next_multiple_of(ALIGNMENT), 0);
    output
}

fn write_size(output: &mut Vec<u8>, size: usize) {
    output.extend((size as u64).to_le_bytes());
}

fn write_string(output: &mut Vec<u8>, text: &str) {
    write_size(output, text.len());
    output.extend(text.as_bytes());
}

fn write_value(output: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(number) => output.push(*number),
        Value::I8(number) => output.extend(number.to_le_bytes()),
        Value::U16(number) => output.extend(number.to_le_bytes()),
        Value::I16(number) => output.extend(number.to_le_bytes()),
        Value::U32(number) => output.extend(number.to_le_bytes()),
        Value::I32(number) => output.extend(number.to_le_bytes()),
        Value::U64(number) => output.extend(number.to_le_bytes()),
        Value::I64(number) => output.extend(number.to_le_bytes()),
        Value::F32(number) => output.extend(number.to_le_bytes()),
        Value::F64(number) => output.extend(number.to_le_bytes()),
        Value::Bool(flag) => output.push(u8::from(*flag)),
        Value::String(text) => write_string(output, text),
        Value::Array(items) => {
            output.extend(items.first().map_or(STRING_TYPE_ID, get_type_id).to_le_bytes());
            write_size(output, items.len());
            items.iter().for_each(|item| write_value(output, item));
        }
    }
}

fn get_type_id(value: &Value) -> u32 {
    let scalar_type = match value {
        Value::U8(_) => ScalarType::U8,
        Value::I8(_) => ScalarType::I8,
        Value::U16(_) => ScalarType::U16,
        Value::I16(_) => ScalarType::I16,
        Value::U32(_) => ScalarType::U32,
        Value::I32(_) => ScalarType::I32,
        Value::U64(_) => ScalarType::U64,
        Value::I64(_) => ScalarType::I64,
        Value::F32(_) => ScalarType::F32,
        Value::F64(_) => ScalarType::F64,
        Value::Bool(_) => ScalarType::Bool,
        Value::String(_) => return STRING_TYPE_ID,
        Value::Array(_) => return ARRAY_TYPE_ID,
    };
    scalar_type as u32
}
