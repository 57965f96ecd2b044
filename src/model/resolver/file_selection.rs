//! Selects a GGUF file by the quantization tag in its name, like llama.cpp's `-hf` option.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use crate::hub::RemoteFile;

/// The tags that are tried, in order, when the spec has none.
pub(super) const DEFAULT_TAGS: [&str; 4] = ["Q4_K_M", "Q8_0", "Q4_0", "MXFP4"];
/// Matches the names of GGUF files that are not language models: vision projectors, importance matrices and draft
/// heads for speculative decoding. Draft keywords are case-sensitive, as in llama.cpp: `-MTP-` marks a whole model.
static SIDECAR_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i:mmproj|imatrix)|(?:mtp|eagle3|dflash|dspark)-").unwrap());
static SPLIT_FILE_PATTERN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)-([0-9]{5})-of-([0-9]{5})\.gguf$").unwrap());
static QUANTIZATION_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(?:^|[-._/])((?:UD-)?(?:[IT]?Q[0-9]|B?FP?[0-9]{2}|(?:MX|NV)FP4)[A-Z0-9_]*)").unwrap()
});

/// Returns the paths of all parts of the model that matches `tag`, in order; the list is never empty. Without
/// a tag, selects the only model, or else the first match of [`DEFAULT_TAGS`].
pub(super) fn select_files(files: &[RemoteFile], tag: Option<&str>) -> Option<Vec<String>> {
    let model_paths = list_model_files(files);
    let find_model = |tag| find_by_tag(&model_paths, tag);
    let selected_path = match (tag, &model_paths[..]) {
        // A full path also selects a model whose name resembles a sidecar's.
        (Some(tag), _) if tag.ends_with(".gguf") && files.iter().any(|file| file.path == tag) => tag,
        (Some(tag), _) => find_model(tag)?,
        (None, [only_model]) => only_model,
        (None, _) => DEFAULT_TAGS.into_iter().find_map(find_model)?,
    };
    Some(match parse_split_name(selected_path) {
        Some((stem, _, part_count)) => (1..=part_count)
            .map(|part_number| format!("{stem}-{part_number:05}-of-{part_count:05}.gguf"))
            .collect(),
        None => vec![selected_path.into()],
    })
}

/// Returns a tag that selects each model, sorted and escaped for a message.
pub(super) fn list_tags(files: &[RemoteFile]) -> Vec<String> {
    let tags = list_tagged_models(files).into_iter().map(|(tag, _)| tag.escape_debug().to_string());
    tags.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Lists (tag, path) for each model. The tag is its quantization if that is unambiguous, otherwise its path.
pub(super) fn list_tagged_models(files: &[RemoteFile]) -> Vec<(String, &str)> {
    let model_paths = list_model_files(files);
    let find_tag = |path: &str| {
        let quantization =
            QUANTIZATION_PATTERN.captures_iter(path).last().map(|captures| captures[1].to_uppercase());
        quantization.filter(|tag| find_by_tag(&model_paths, tag) == Some(path)).unwrap_or_else(|| path.into())
    };
    model_paths.iter().map(|&path| (find_tag(path), path)).collect()
}

/// The name of a model's file, without its extension and part number.
pub(super) fn get_model_stem(path: &str) -> &str {
    let name = get_file_name(path);
    parse_split_name(name).map_or(name.trim_end_matches(".gguf"), |(stem, ..)| stem)
}

fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Lists single-file models and the first parts of split models.
fn list_model_files(files: &[RemoteFile]) -> Vec<&str> {
    let is_model = |path: &&str| {
        path.to_lowercase().ends_with(".gguf")
            && !SIDECAR_PATTERN.is_match(get_file_name(path))
            && parse_split_name(path)
                .is_none_or(|(_, part_number, part_count)| part_number == 1 && part_count > 0)
    };
    files.iter().map(|file| file.path.as_str()).filter(is_model).collect()
}

/// Finds the model whose path equals `tag`, or else the first that contains `tag` as a delimited word: `F16`
/// does not match `BF16`, and `Q4_K` does not match `Q4_K_M`.
fn find_by_tag<'a>(model_paths: &[&'a str], tag: &str) -> Option<&'a str> {
    let tag_pattern = Regex::new(&format!(r"(?i)(^|[^a-z0-9]){}([.-]|$)", regex::escape(tag))).ok()?;
    model_paths
        .iter()
        .find(|&&path| path == tag)
        .or_else(|| model_paths.iter().find(|path| tag_pattern.is_match(path)))
        .copied()
}

/// Parses a split model's file name into (stem, 1-based part number, part count).
fn parse_split_name(path: &str) -> Option<(&str, u32, u32)> {
    let (_, [stem, part_number, part_count]) = SPLIT_FILE_PATTERN.captures(path)?.extract();
    Some((stem, part_number.parse().ok()?, part_count.parse().ok()?))
}
