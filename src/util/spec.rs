//! Parses a name followed by `:name=value` settings, as in `sac:graph=merg:rounds=3`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::quote_external;

/// A name and its unparsed setting values by key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub name: String,
    pub settings: BTreeMap<String, String>,
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(':');
        let mut spec = Self { name: parts.next().unwrap_or_default().into(), settings: BTreeMap::new() };
        for part in parts {
            let (key, value) = part
                .split_once('=')
                .ok_or_else(|| format!("setting {part:?} must have the form :name=value"))?;
            if spec.settings.insert(key.into(), value.into()).is_some() {
                return Err(format!("{key:?} is set twice; list {} once for each value", spec.name));
            }
        }
        Ok(spec)
    }
}

impl Spec {
    /// Calls `build` and returns its result with every setting that it read, in canonical form and including
    /// defaults. A setting that `build` does not read is an error.
    pub fn read_settings<T>(
        &self,
        build: impl FnOnce(&mut SpecReader) -> Result<T, String>,
    ) -> Result<(T, BTreeMap<String, String>), String> {
        let mut reader = SpecReader { spec: self, resolved_settings: BTreeMap::new() };
        let value = build(&mut reader)?;
        let Some(unknown_key) = self.settings.keys().find(|key| !reader.resolved_settings.contains_key(*key))
        else {
            return Ok((value, reader.resolved_settings));
        };
        let valid_keys = Vec::from_iter(reader.resolved_settings.into_keys()).join(", ");
        let hint =
            if valid_keys.is_empty() { "it takes none".into() } else { format!("it takes {valid_keys}") };
        Err(format!("{} has no setting {unknown_key:?}; {hint}", self.name))
    }
}

/// Parses the `:name=value` settings that follow a protocol's name, and records each in canonical form.
pub struct SpecReader<'a> {
    spec: &'a Spec,
    resolved_settings: BTreeMap<String, String>,
}

impl SpecReader<'_> {
    /// Parses the setting `key`, or returns `default` if it is absent.
    pub fn get<T: FromStr<Err: Display> + Display>(&mut self, key: &str, default: T) -> Result<T, String> {
        let parse = |text: &String| {
            text.parse().map_err(|error| {
                format!("{}:{key}={} is invalid: {error}", self.spec.name, quote_external(text))
            })
        };
        let value = self.spec.settings.get(key).map_or(Ok(default), parse)?;
        self.resolved_settings.insert(key.into(), value.to_string());
        Ok(value)
    }

    /// Like [`Self::get`], but returns an error for a value outside `range`.
    pub fn within<T: FromStr<Err: Display> + Display + PartialOrd>(
        &mut self,
        key: &str,
        default: T,
        range: RangeInclusive<T>,
    ) -> Result<T, String> {
        self.get(key, default).ok().filter(|value| range.contains(value)).ok_or_else(|| {
            let actual = quote_external(self.spec.settings.get(key).map_or("its default", String::as_str));
            format!(
                "{}:{key} must be from {} to {}, not {actual}",
                self.spec.name,
                range.start(),
                range.end()
            )
        })
    }
}
