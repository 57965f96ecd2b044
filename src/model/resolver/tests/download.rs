//! The checks that precede the download of weights.

use candle_core::quantized::gguf_file::Value;

use super::*;
use crate::gguf::WeightType;
use crate::gguf::test_support::GgufBuilder;
use crate::model::resolver::download::check_free_space;

/// Exceeds the size below which a file is downloaded without inspection.
const PADDING_BYTES: usize = 200_000;
const SPLIT_NAMES: [&str; 2] = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];

/// Serves `bytes` as the repository's only model, followed by padding.
fn serve_model(bytes: &[u8]) -> ResolverFixture {
    let fixture = ResolverFixture::with_files(&[]);
    fixture.mock.add_file(&fixture.repo, "m.gguf", [bytes, &[0; PADDING_BYTES]].concat());
    fixture
}

fn read_llama_model() -> Vec<u8> {
    fs::read(get_fixture_directory("llama3").join("model.gguf")).unwrap()
}

fn build_split_part(index: u16) -> GgufBuilder {
    GgufBuilder::default()
        .with_metadata("split.no", Value::U16(index))
        .with_metadata("split.count", Value::U16(2))
        .with_tensor(&format!("weights{index}"), WeightType::F32, &[PADDING_BYTES / 4])
}

/// Asserts that every request for a GGUF file was for a part of it.
#[track_caller]
fn assert_no_download(fixture: &ResolverFixture) {
    let requests = fixture.mock.take_requests();
    let mut file_requests = requests.iter().filter(|request| request.path.contains(".gguf"));
    assert!(file_requests.all(|request| request.byte_end.is_some()), "{requests:?}");
    assert!(fixture.list_cached_files().is_empty());
}

#[test]
fn unsupported_architecture_is_rejected_from_its_header() {
    // The header spans several requests.
    let fixture = serve_model(
        &GgufBuilder::default()
            .with_metadata("general.description", Value::String("x".repeat(PADDING_BYTES)))
            .with_metadata("general.architecture", Value::String("mamba".into()))
            .to_bytes(),
    );
    let error = fixture.resolve_model("acme/tiny").unwrap_err();
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        ["hf.co/acme/tiny/m.gguf", "mamba", "remote model"].iter().all(|text| message.contains(text)),
        "{message}"
    );
    assert_no_download(&fixture);
}

#[test]
fn unsupported_tensor_type_in_last_part_is_rejected_from_its_header() {
    const IQ2_XXS_ID: u8 = 16;
    let (fixture, mut last_part) = (ResolverFixture::with_files(&[]), build_split_part(1).to_bytes());
    let name_end = last_part.windows(8).position(|bytes| bytes == b"weights1").unwrap() + 8;
    // The type follows the rank and one dimension.
    last_part[name_end + 4 + 8] = IQ2_XXS_ID;
    fixture.mock.add_file(&fixture.repo, SPLIT_NAMES[0], build_split_part(0).to_bytes());
    assert_input_error!(fixture.resolve_model("acme/tiny"), ResolveError::Hub(HubError::FileNotFound { .. }));
    fixture.mock.add_file(&fixture.repo, SPLIT_NAMES[1], last_part);
    assert_input_error!(
        fixture.resolve_model("acme/tiny"),
        ResolveError::File(FileError::Unsupported { path, reason })
            if path.ends_with(SPLIT_NAMES[1]) && reason.contains("IQ2_XXS")
    );
    assert_no_download(&fixture);
}

#[test]
fn failed_inspection_does_not_prevent_the_download() {
    let model = read_llama_model();
    for (fault, count) in
        [(ResponseFault::RangeIgnored, 9), (ResponseFault::TruncatedBody, 1), (ResponseFault::Status(500), 3)]
    {
        let fixture = serve_model(&model);
        fixture.mock.inject_fault("m.gguf", fault, count);
        assert!(
            fs::read(fixture.resolve_model("acme/tiny").unwrap()).unwrap().starts_with(&model),
            "{fault:?}"
        );
    }
}

#[test]
fn weights_of_all_models_must_fit_in_memory_together() {
    let (fixture, model) = (serve_model(&read_llama_model()), read_llama_model());
    fixture.mock.add_file(&Repo::model("acme/other"), "m.gguf", [&model[..], &[0; PADDING_BYTES]].concat());
    let weight_bytes = crate::gguf::test_support::open_bytes(&model).unwrap().total_tensor_bytes();
    let hub = fixture.mock.create_hub();
    let resolve_models =
        |specs: &[&str], bytes| fixture.create_resolver(&hub).resolve_models(specs, || Some(bytes), &());
    assert_input_error!(
        resolve_models(&["acme/tiny", "acme/other"], 2 * weight_bytes - 1),
        ResolveError::InsufficientMemory { required_bytes, .. } if *required_bytes == 2 * weight_bytes
    );
    assert_input_error!(resolve_models(&["acme/tiny", "typo"], u64::MAX), ResolveError::UnknownModel { .. });
    assert_no_download(&fixture);
    let paths = resolve_models(&["acme/tiny", "hf.co/acme/tiny"], weight_bytes).unwrap();
    assert_eq!(paths[0], paths[1]);
}

#[test]
fn memory_estimate_of_checkpoint_is_a_lower_bound() {
    let directory = get_fixture_directory("llama3");
    let fixture = ResolverFixture::with_checkpoint(&directory);
    let converted = crate::gguf::test_support::open_bytes(&convert_to_bytes(&directory, "Q8_0")).unwrap();
    let hub = fixture.mock.create_hub();
    let resolve_within =
        |bytes| fixture.create_resolver(&hub).resolve_models(&["acme/tiny"], || Some(bytes), &());
    assert_input_error!(
        resolve_within(converted.total_tensor_bytes() / 5),
        ResolveError::InsufficientMemory { .. }
    );
    assert!(!fixture.list_cached_files().contains(&"model.safetensors".into()));
    resolve_within(converted.total_tensor_bytes()).unwrap();
}

#[test]
fn unsupported_tokenizer_fails_before_weight_download() {
    let fixture = ResolverFixture::with_checkpoint(&get_fixture_directory("llama3"));
    fixture.mock.add_file(&fixture.repo, "tokenizer.json", r#"{"model": {"type": "Unigram", "vocab": []}}"#);
    assert_input_error!(
        fixture.resolve_model("acme/tiny"),
        ResolveError::File(FileError::Unsupported { .. })
    );
    assert!(!fixture.list_cached_files().contains(&"model.safetensors".into()));
}

#[test]
fn writes_to_one_file_system_must_fit_together() {
    let directory = TempDir::new().unwrap();
    let (path, free_bytes) =
        (directory.path().join("new/file"), fs4::available_space(directory.path()).unwrap());
    let check_writes = |count| check_free_space(std::iter::repeat_n((path.as_path(), free_bytes / 4), count));
    check_writes(1).unwrap();
    assert!(matches!(check_writes(16), Err(ResolveError::InsufficientDiskSpace { .. })));
}
