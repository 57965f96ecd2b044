//! Reads LM Studio's store, in which `PUBLISHER/REPOSITORY/` has files of that Hub repository.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Application, InstalledModel, format_hub_name, list_files};
use crate::hub::RemoteFile;
use crate::model::resolver::file_selection::{get_model_stem, list_tagged_models};
use crate::util::format_path;
use crate::util::fs::{MAX_CONFIG_BYTES, decode_text, read_file};

/// `configured_home` is the value of `LMSTUDIO_HOME`. Like the pointer file, it names LM Studio's own directory.
/// Settings that cannot be parsed are reported in `problems`.
pub(super) fn list_directories(
    home: &Path,
    configured_home: Option<PathBuf>,
    problems: &mut Vec<String>,
) -> Vec<PathBuf> {
    let read_text =
        |path: PathBuf| read_file(&path, MAX_CONFIG_BYTES).and_then(|bytes| decode_text(&bytes)).ok();
    let pointed_home = read_text(home.join(".lmstudio-home-pointer")).map(|text| PathBuf::from(text.trim()));
    let application_homes = [
        configured_home,
        pointed_home.filter(|path| path.is_absolute()),
        Some(home.join(".lmstudio")),
        Some(home.join(".cache/lm-studio")),
    ];
    let mut directories = Vec::new();
    for application_home in application_homes.into_iter().flatten() {
        let settings_path = application_home.join("settings.json");
        let settings = serde_json::from_str(read_text(settings_path.clone()).as_deref().unwrap_or("{}"));
        let settings: serde_json::Value = settings.unwrap_or_else(|error| {
            problems.push(format!("{} is invalid: {error}", format_path(&settings_path)));
            serde_json::Value::Null
        });
        let custom_directory = settings["downloadsFolder"].as_str().map(PathBuf::from);
        for directory in custom_directory.into_iter().chain([application_home.join("models")]) {
            if !directories.contains(&directory) {
                directories.push(directory);
            }
        }
    }
    directories
}

pub(super) fn list_models(store: &Path) -> Vec<InstalledModel> {
    // The parts of a split model may be in a subdirectory of their repository.
    let paths = list_files(store, 4);
    let mut files_by_repo = BTreeMap::<(&str, &str), Vec<RemoteFile>>::new();
    for path in &paths {
        if let [publisher, repo, path] = Vec::from_iter(path.splitn(3, '/'))[..] {
            files_by_repo
                .entry((publisher, repo))
                .or_default()
                .push(RemoteFile { path: path.into(), size: 0 });
        }
    }
    let mut models = Vec::new();
    for ((publisher, repo), files) in &files_by_repo {
        let id = format!("{publisher}/{repo}");
        // LM Studio displays a repository's name without its suffix.
        let short_name = repo.to_lowercase().trim_end_matches("-gguf").to_owned();
        models.extend(list_tagged_models(files).into_iter().map(|(tag, path)| InstalledModel {
            application: Application::LmStudio,
            names: vec![
                id.clone(),
                format_hub_name(&id),
                (*repo).into(),
                short_name.clone(),
                get_model_stem(path).into(),
            ],
            tag,
            path: Ok(store.join(&id).join(path)),
        }));
    }
    models
}
