//! Reading valid, split and corrupted GGUF files.

use std::fs;

use candle_core::Device;
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};

use super::WeightType;
use super::test_support::{
    GgufBuilder, assert_corrupted, assert_not_found, assert_unsupported, copy_fixture, get_fixture_directory,
    open_bytes,
};
use super::*;
use crate::model::ModelConfig;

const FIRST_PART: &str = "model-00001-of-00002.gguf";
const SECOND_PART: &str = "model-00002-of-00002.gguf";

fn to_string_value(text: &str) -> Value {
    Value::String(text.into())
}

/// Returns `bytes` with `patch` written `offset` bytes after the end of the first occurrence of `marker`.
fn patch_bytes(mut bytes: Vec<u8>, marker: &str, offset: usize, patch: &[u8]) -> Vec<u8> {
    let marker_start = bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap();
    bytes[marker_start + marker.len() + offset..][..patch.len()].copy_from_slice(patch);
    bytes
}

/// Writes a file with candle's writer, which is independent of [`encode_header`], and opens it.
fn write_with_candle(metadata: &[(&str, &Value)], tensors: &[(&str, &QTensor)]) -> Gguf {
    let mut bytes = std::io::Cursor::new(Vec::new());
    gguf_file::write(&mut bytes, metadata, tensors).unwrap();
    open_bytes(bytes.get_ref()).unwrap()
}

const INTEGER_KEYS: [&str; 8] = ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64"];

/// Returns a file with one metadata entry of each value type.
fn build_metadata_file() -> Gguf {
    let integers = [
        Value::U8(200),
        Value::I8(-3),
        Value::U16(60_000),
        Value::I16(-300),
        Value::U32(4_000_000_000),
        Value::I32(-70_000),
        Value::U64(1 << 40),
        Value::I64(-1 << 40),
    ];
    let other_entries = [
        ("single", Value::F32(0.5)),
        ("double", Value::F64(0.1)),
        ("flag", Value::Bool(true)),
        ("name", to_string_value("né")),
        ("words", Value::Array(vec![to_string_value("a"), to_string_value(""), to_string_value("日本")])),
        ("scores", Value::Array(vec![Value::F32(-1.5), Value::F32(2.0)])),
        ("empty", Value::Array(Vec::new())),
    ];

    let other_entries = other_entries.iter().map(|(key, value)| (*key, value));
    let metadata: Vec<_> = INTEGER_KEYS.into_iter().zip(&integers).chain(other_entries).collect();
    write_with_candle(&metadata, &[])
}

fn create_one_tensor_builder() -> GgufBuilder {
    GgufBuilder::default().with_tensor("first", WeightType::Iq4Xs, &[256])
}

#[test]
fn getters_read_metadata_written_by_candle() {
    let gguf = build_metadata_file();
    let expected = [200, -3, 60_000, -300, 4_000_000_000, -70_000, 1 << 40, -1 << 40];
    assert_eq!(INTEGER_KEYS.map(|key| gguf.get_integers(key).unwrap().unwrap()[0]), expected);
    assert_eq!(gguf.get_integer("u16").unwrap(), Some(60_000));
    assert_eq!(["single", "double", "i8"].map(|key| gguf.get_float(key).unwrap().unwrap()), [0.5, 0.1, -3.0]);
    assert_eq!(gguf.get_bool("flag").unwrap(), Some(true));
    assert_eq!(gguf.get_string("name").unwrap(), Some("né"));
    assert_eq!(gguf.get_strings("words").unwrap().unwrap(), ["a", "", "日本"]);
    assert_eq!(gguf.get_floats("scores").unwrap().unwrap(), [-1.5, 2.0]);
    assert_eq!(gguf.get_strings("empty").unwrap(), Some(Vec::new()));
    assert_eq!(gguf.get_string("absent").unwrap(), None);
}

#[test]
fn getters_reject_mismatched_value_type() {
    let gguf = build_metadata_file();
    assert_corrupted(gguf.get_integer("i8"), "i8 is not a non-negative integer");
    assert_corrupted(gguf.get_integer("single"), "single is not a non-negative integer");
    assert_corrupted(gguf.get_string("words"), "words is not a string");
}

#[test]
fn read_floats_decodes_tensors_written_by_candle() {
    let values = [[1.0_f32, -2.0, 0.5], [4.0, 0.0, 96.0]];
    let matrix = candle_core::Tensor::new(&values, &Device::Cpu).unwrap();
    let tensors = [GgmlDType::F32, GgmlDType::F16, GgmlDType::BF16]
        .map(|dtype| QTensor::quantize(&matrix, dtype).unwrap());
    let gguf = write_with_candle(&[], &["a", "b", "c"].into_iter().zip(&tensors).collect::<Vec<_>>());

    assert_eq!(gguf.total_tensor_bytes(), 6 * (4 + 2 + 2));
    for tensor in gguf.iter_tensors() {
        assert_eq!(tensor.shape, [2, 3]);
        assert_eq!(tensor.read_floats().unwrap(), values.as_flattened());
    }
}

#[test]
fn read_floats_rejects_quantized_tensor() {
    let gguf = create_one_tensor_builder().open().unwrap();
    assert_unsupported(gguf.get_tensor("first").unwrap().read_floats(), "first is Iq4Xs");
}

#[test]
fn open_reports_missing_file() {
    assert_not_found(Gguf::open(&get_fixture_directory("absent.gguf")), "absent.gguf");
}

#[test]
fn open_detects_lfs_pointer() {
    let result = open_bytes(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n");
    assert!(matches!(result, Err(FileError::LfsPointer { .. })), "{result:?}");
}

#[test]
fn open_rejects_unsupported_formats() {
    assert_unsupported(Gguf::open(&get_fixture_directory("llama2")), "not a regular file");
    assert_unsupported(Gguf::open(&get_fixture_directory("llama2/model.safetensors")), "not a GGUF file");
    assert_unsupported(open_bytes(b"GGUF\x01\0\0\0"), "version is 1");
    assert_unsupported(open_bytes(b"GGUF\0\0\0\x03"), "big-endian");
}

#[test]
fn open_rejects_truncation_at_every_offset() {
    let bytes = GgufBuilder::default()
        .with_metadata("name", to_string_value("model"))
        .with_tensor("w", WeightType::Q8_0, &[2, 32])
        .to_bytes();
    assert_eq!(open_bytes(&bytes).unwrap().total_tensor_bytes(), 68);
    for length in 0..bytes.len() {
        assert_corrupted(open_bytes(&bytes[..length]), "truncated");
    }
}

#[test]
fn open_rejects_invalid_tensor_entries() {
    let builder = create_one_tensor_builder;
    assert_corrupted(builder().with_tensor("first", WeightType::F32, &[1]).open(), "first is defined twice");
    assert_corrupted(builder().with_tensor("odd", WeightType::Q4K, &[8, 32]).open(), "shape [8, 32]");
    assert_corrupted(builder().with_tensor("none", WeightType::F32, &[0, 32]).open(), "shape [0, 32]");
    // A vector's name is followed by its rank (4 bytes), size (8), type (4) and offset (8).
    let bytes = builder().with_tensor("second", WeightType::F32, &[8]).to_bytes();
    assert_corrupted(open_bytes(&patch_bytes(bytes, "second", 16, &[32])), "second starts at byte 32");
}

#[test]
fn open_rejects_invalid_alignment() {
    let builder = create_one_tensor_builder().with_metadata("general.alignment", Value::U32(0));
    assert_corrupted(builder.open(), "general.alignment");
}

#[test]
fn open_rejects_unsupported_weight_types() {
    for (type_id, detail) in [(21, "first has type IQ3_S"), (99, "first has type id 99")] {
        // The type follows the name, the rank (4 bytes) and the size (8).
        let bytes = patch_bytes(create_one_tensor_builder().to_bytes(), "first", 12, &[type_id]);
        assert_unsupported(open_bytes(&bytes), detail);
    }
}

#[test]
fn error_message_sanitizes_terminal_escapes() {
    let error = GgufBuilder::default().with_tensor("\x1b[2J", WeightType::F32, &[0]).open().unwrap_err();
    assert!(error.to_string().contains("tensor \u{fffd}[2J"), "{error}");
}

#[test]
fn open_accepts_any_part_of_split_model() {
    let directory = copy_fixture("qwen2");
    let [first, second] = [FIRST_PART, SECOND_PART].map(|name| directory.path().join(name));
    for part in [&first, &second] {
        let gguf = Gguf::open(part).unwrap();
        assert_eq!((gguf.path(), gguf.iter_tensors().len()), (first.as_path(), 26));
    }
}

#[test]
fn open_rejects_missing_or_misnamed_part() {
    let directory = copy_fixture("qwen2");
    let [first, second] = [FIRST_PART, SECOND_PART].map(|name| directory.path().join(name));
    let renamed = directory.path().join("renamed.gguf");
    fs::rename(&second, &renamed).unwrap();
    assert_not_found(Gguf::open(&first), SECOND_PART);
    assert_unsupported(Gguf::open(&renamed), "must end in -00002-of-00002.gguf");
    fs::copy(&first, &second).unwrap();
    assert_corrupted(Gguf::open(&first), "not part 2 of 2");
}

#[test]
fn content_hash_covers_every_chunk() {
    let compute_hash = |bytes: &[u8]| open_bytes(bytes).unwrap().compute_content_hash().unwrap();
    let mut bytes =
        GgufBuilder::default().with_tensor("w", WeightType::F32, &[HASH_CHUNK_BYTES as usize / 2]).to_bytes();
    fastrand::Rng::with_seed(1).fill(&mut bytes[100..]);
    let digests = bytes.chunks(HASH_CHUNK_BYTES as usize).flat_map(|chunk| xxh3_128(chunk).to_le_bytes());
    assert_eq!(compute_hash(&bytes), format!("{:032x}", xxh3_128(&digests.collect::<Vec<_>>())));
}

#[test]
fn content_hash_covers_every_part() {
    let directory = copy_fixture("qwen2");
    let compute_hash =
        |directory: &Path| Gguf::open(&directory.join(FIRST_PART)).unwrap().compute_content_hash().unwrap();
    assert_eq!(compute_hash(directory.path()), compute_hash(&get_fixture_directory("qwen2")));
    let mut bytes = fs::read(directory.path().join(SECOND_PART)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(directory.path().join(SECOND_PART), bytes).unwrap();
    assert_ne!(compute_hash(directory.path()), compute_hash(&get_fixture_directory("qwen2")));
}

#[test]
fn fuzzed_header_yields_input_error_or_bounded_config() {
    const BOUNDARY_VALUES: [u64; 8] = [0, 1, 3, 0x7fff_ffff, 0xffff_ffff, 1 << 40, 1 << 63, u64::MAX];
    let mut rng = fastrand::Rng::with_seed(6);
    let (mut accepted_count, mut rejected_count) = (0, 0);
    for fixture_name in ["llama3", "phi4-mini", "gemma3-vision"] {
        let original = fs::read(get_fixture_directory(fixture_name).join("model.gguf")).unwrap();
        let header_length = original.len() - open_bytes(&original).unwrap().total_tensor_bytes() as usize;
        for _ in 0..600 {
            let mut bytes = original.clone();
            for _ in 0..rng.usize(1..=2) {
                // Half of the mutations target the first keys, which define the model's dimensions.
                let end = if rng.bool() { 800 } else { header_length };
                let offset = rng.usize(..end);
                let boundary_bytes = rng.choice(BOUNDARY_VALUES).unwrap().to_le_bytes();
                match rng.u8(..8) {
                    0..3 => bytes[offset] ^= 1 << rng.u8(..8),
                    3..5 => bytes[offset..offset + 4].copy_from_slice(&boundary_bytes[..4]),
                    5..7 => bytes[offset..offset + 8].copy_from_slice(&boundary_bytes),
                    _ => drop(bytes.remove(offset)),
                }
            }
            match open_bytes(&bytes).and_then(|gguf| Ok((ModelConfig::from_gguf(&gguf)?, gguf))) {
                Ok((config, gguf)) => {
                    accepted_count += 1;
                    assert!(gguf.total_tensor_bytes() < bytes.len() as u64);
                    let layer_sizes = config
                        .layers
                        .iter()
                        .map(|layer| layer.get_mixer_size().max(layer.dense_size.unwrap_or(0)));
                    let max_dimension = layer_sizes.fold(config.vocab_size, usize::max);
                    assert!(config.layers.len().max(max_dimension) * config.hidden_size < bytes.len());
                }
                Err(error) => {
                    rejected_count += 1;
                    assert!(error.kind().is_bad_input(), "{error}");
                }
            }
        }
    }
    assert!(accepted_count > 100, "{accepted_count}");
    assert!(rejected_count > 100, "{rejected_count}");
}
