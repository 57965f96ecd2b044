//! `rrmaj pull` and `rrmaj models`.

use std::io::{self, Write};

use clap::Args;
use indicatif::DecimalBytes;

use super::help::MODEL_SYNTAX;
use super::progress::TransferProgress;
use super::terminal::write_columns;
use crate::config::list_team_presets;
use crate::error::Error;
use crate::hub::Hub;
use crate::model::embedder::Embedder;
use crate::model::presets::DEFAULT_MODEL;
use crate::model::{ModelFile, resolver};
use crate::util::{sanitize_line, sanitize_text};

#[derive(Args)]
pub struct PullArgs {
    #[arg(value_name = "MODEL", default_value = DEFAULT_MODEL)]
    #[arg(help = format!("{MODEL_SYNTAX}, such as `{}`", Embedder::NAME))]
    models: Vec<String>,
    /// Use only cached files
    #[arg(long)]
    offline: bool,
}

impl PullArgs {
    pub fn run(self) -> Result<(), Error> {
        let hub = Hub::from_env(self.offline);
        for spec in &self.models {
            // Each model is also opened, so that an unsupported one fails while the network is available.
            let path = if [Embedder::NAME, Embedder::REPO].contains(&spec.as_str()) {
                let [.., weights] = Embedder::fetch_files(&hub, &TransferProgress::new())?;
                Embedder::load(&hub, &())?;
                weights
            } else {
                let path = resolver::resolve_model(spec, &hub, &TransferProgress::new())?;
                ModelFile::open(&path)?;
                path
            };
            writeln!(io::stdout(), "{}", sanitize_text(&path.to_string_lossy()))?;
        }
        Ok(())
    }
}

pub fn list_models() -> Result<(), Error> {
    let (hub, out) = (Hub::from_env(true), &mut io::stdout().lock());
    let mut model_rows = vec![["model", "download", "cached", "source", ""].map(String::from).to_vec()];
    let format_bool = |is_cached| String::from(if is_cached { "yes" } else { "no" });
    let listing = resolver::list_models(&hub);
    for (preset, is_cached) in listing.presets {
        model_rows.push(vec![
            preset.name,
            DecimalBytes(preset.bytes).to_string(),
            format_bool(is_cached),
            preset.source,
            preset.description,
        ]);
    }
    model_rows.push(vec![
        Embedder::NAME.into(),
        DecimalBytes(Embedder::DOWNLOAD_BYTES).to_string(),
        format_bool(Embedder::is_cached(&hub)),
        Embedder::REPO.into(),
        "Not an agent: an embedding model that groups free-text answers".into(),
    ]);
    write_columns(out, &model_rows)?;
    writeln!(out)?;
    let mut installed_rows = vec![["model", "size", "application", ""].map(String::from).to_vec()];
    for model in listing.installed {
        let (size, remark) = match model.weight_bytes {
            Ok(byte_count) => (DecimalBytes(byte_count).to_string(), String::new()),
            Err(reason) => (String::new(), format!("unsupported: {}", sanitize_line(&reason))),
        };
        installed_rows.push(vec![
            sanitize_line(&model.spec),
            size,
            model.application.get_name().into(),
            remark,
        ]);
    }
    if installed_rows.len() > 1 {
        write_columns(out, &installed_rows)?;
        writeln!(out)?;
    }
    let mut team_rows = vec![vec!["team".into(), String::new()]];
    team_rows.extend(list_team_presets().map(|(name, team)| vec![name.to_owned(), team.description]));
    Ok(write_columns(out, &team_rows)?)
}
