//! Cell labels, shared by the terminal output, the figures and the HTML report.

use std::fmt;

use crate::protocol::find_built_in_protocol;
use crate::store::Cell;
use crate::util::sanitize_line;

impl Cell {
    /// The attack condition, such as `clean` or `3 corrupt (order)`.
    pub(crate) fn format_team_label(&self) -> String {
        match &self.attack {
            Some(attack) => format!("{} corrupt ({})", self.corrupt, sanitize_line(attack)),
            None => "clean".into(),
        }
    }

    pub(super) fn get_protocol_label(&self) -> &str {
        let definition = find_built_in_protocol(&self.protocol);
        definition.and_then(|definition| definition.built_in_label).unwrap_or(&self.protocol)
    }

    /// The protocol with its K and settings: `MAJ`, `RRMaj K=30`, or `veto pool=min`.
    pub(crate) fn format_method_label(&self) -> String {
        let protocol = self.get_protocol_label();
        let chunk = self.chunk.map(|chunk| format!(" K={chunk}"));
        let settings = self.iter_visible_settings().map(|(key, value)| format!(" {key}={value}"));
        sanitize_line(
            &chunk.into_iter().chain(settings).fold(protocol.to_owned(), |label, part| label + &part),
        )
    }

    /// Every setting, as `pool=min vote=quorum`.
    pub(crate) fn format_settings(&self) -> String {
        Vec::from_iter(self.settings.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
    }

    /// The method label without K, such as `RRMaj`.
    pub(crate) fn format_series_label(&self) -> String {
        self.without_chunk().format_method_label()
    }
}

/// Formats as `RRMaj K=30, 3 corrupt (order)`, with control characters replaced.
impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}, {}", self.format_method_label(), self.format_team_label()))
    }
}
