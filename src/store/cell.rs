//! A cell, one point of a grid, in its stored form, and the conversion to and from its typed form.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::protocol::{
    AxisValues, MAJORITY_PROTOCOL, PROBE_SETTING, PoolRule, PromptLayout, ProtocolRegistry, ProtocolSettings,
    ResolvedProtocol, find_built_in_protocol,
};
use crate::util::Seed;
use crate::voting::{EarlyStop, VotePolicy, VoteRule};

/// The protocol that every other protocol is compared with.
pub const BASELINE_PROTOCOL: &str = MAJORITY_PROTOCOL;
/// The key in [`Cell::settings`] of an early-stop criterion other than `off`.
pub const EARLY_STOP_SETTING: &str = "early_stop";
const POOL_SETTING: &str = "pool";
/// The entry of [`Cell::settings`] that marks a user-defined protocol as token-level, so that a program
/// without that protocol can still read its records.
const TOKEN_LEVEL_MARKER: (&str, &str) = ("granularity", "token");

/// The parameters that identify one row of the results. The sort order is that of the results table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cell {
    /// The number of corrupt agents.
    pub corrupt: usize,
    /// The name of the attack, or `None` for a clean team.
    pub attack: Option<String>,
    /// The name of the protocol, such as `maj`, `rrmaj` or `sac`.
    pub protocol: String,
    /// K, or `None` for a protocol that does not use it.
    pub chunk: Option<usize>,
    /// All other parameters, such as `pool`, `early_stop`, `vote` and the protocol's own settings.
    pub settings: BTreeMap<String, String>,
}

impl Cell {
    /// Whether the protocol is multi-round, so that each attempt is one record with a transcript.
    pub fn has_rounds(&self) -> bool {
        match find_built_in_protocol(&self.protocol) {
            Some(definition) => definition.capabilities.has_rounds,
            None => !self.is_user_token_protocol(),
        }
    }

    /// The maximum number of records per question when M is `trajectory_count`, including retries.
    pub fn most_records(&self, trajectory_count: usize) -> usize {
        self.parse_vote_policy().count_max_records(trajectory_count)
    }

    /// The cell of `protocol` for a clean team, with no vote rule and no early stopping.
    pub(crate) fn from_protocol(protocol: &ResolvedProtocol) -> Self {
        let (AxisValues { chunk, pooling }, definition) = (protocol.axis_values, &protocol.definition);
        let mut settings = protocol.settings.clone();
        settings.extend(pooling.map(|pooling| (POOL_SETTING.into(), pooling.to_string())));
        if !definition.is_built_in() && !definition.capabilities.has_rounds {
            settings.insert(TOKEN_LEVEL_MARKER.0.into(), TOKEN_LEVEL_MARKER.1.into());
        }
        Self { corrupt: 0, attack: None, protocol: definition.name.to_string(), chunk, settings }
    }

    /// Whether the cell selects one agent's response by the `evidence` rule.
    pub(crate) fn uses_evidence(&self) -> bool {
        self.parse_setting(POOL_SETTING) == Ok(Some(PoolRule::Evidence))
    }

    /// Whether the protocol is a built-in one without rounds whose agents have MAJ's prompts, so that its trajectory
    /// can be compared with MAJ's. A user-defined protocol may select other speakers or stop earlier.
    pub(crate) fn is_comparable_with_maj(&self) -> bool {
        find_built_in_protocol(&self.protocol).is_some_and(|definition| {
            !definition.capabilities.has_rounds
                && definition.capabilities.prompt_layout == PromptLayout::Private
        })
    }

    pub(crate) fn is_user_token_protocol(&self) -> bool {
        self.settings.get(TOKEN_LEVEL_MARKER.0).is_some_and(|value| value == TOKEN_LEVEL_MARKER.1)
    }

    /// The entries of [`Self::settings`] that labels show.
    pub(crate) fn iter_visible_settings(&self) -> impl Iterator<Item = (&String, &String)> {
        self.settings.iter().filter(|&(key, value)| (key.as_str(), value.as_str()) != TOKEN_LEVEL_MARKER)
    }

    /// In a stored cell, which has passed [`Self::check_values`], an entry that does not parse can only be a
    /// user-defined protocol's own setting of the same name.
    pub(crate) fn parse_vote_policy(&self) -> VotePolicy {
        VotePolicy {
            rule: VoteRule::from_settings(&self.settings).unwrap_or_default(),
            early_stop: self.parse_setting(EARLY_STOP_SETTING).ok().flatten().unwrap_or_default(),
            has_rounds: self.has_rounds(),
        }
    }

    /// Checks every value that a report interprets, so that none is replaced with a default.
    pub(super) fn check_values(&self) -> Result<(), String> {
        if (self.corrupt > 0) != self.attack.is_some() {
            return Err("it must have an attack exactly if it has corrupt agents".into());
        }
        match find_built_in_protocol(&self.protocol) {
            Some(definition) if definition.capabilities.uses_chunk != self.chunk.is_some() => {
                return Err("\"chunk\" does not match its protocol".into());
            }
            // No setting key is reserved in a user-defined multi-round protocol.
            None if self.has_rounds() => return Ok(()),
            _ => {}
        }
        self.parse_setting::<PoolRule>(POOL_SETTING)?;
        match (VoteRule::from_settings(&self.settings)?, self.parse_setting::<EarlyStop>(EARLY_STOP_SETTING)?)
        {
            (Some(_), Some(_)) => Err("it has both a vote rule and early stopping".into()),
            _ => Ok(()),
        }
    }

    fn parse_setting<T: FromStr<Err = String>>(&self, key: &str) -> Result<Option<T>, String> {
        let parse_value = |text: &String| text.parse().map_err(|cause| format!("{key} is {text:?}: {cause}"));
        self.settings.get(key).map(parse_value).transpose()
    }

    /// [`Self::settings`] without the entries of the vote policy.
    pub(crate) fn get_protocol_settings(&self) -> ProtocolSettings {
        let rule_settings = self.parse_vote_policy().rule.map(|rule| rule.settings()).unwrap_or_default();
        let mut settings = self.settings.clone();
        settings.retain(|key, _| key != EARLY_STOP_SETTING && !rule_settings.contains_key(key));
        settings
    }
}

/// A cell with its protocol and vote policy in typed form.
#[derive(Clone)]
pub struct ResolvedCell {
    pub cell: Cell,
    pub protocol: ResolvedProtocol,
    pub vote_policy: VotePolicy,
}

impl ResolvedCell {
    /// Fails if a setting of `protocol` would be misread as part of the cell's own encoding.
    pub fn new(
        corrupt_count: usize,
        attack: Option<String>,
        protocol: ResolvedProtocol,
        vote_policy: VotePolicy,
    ) -> Result<Self, String> {
        let mut cell = Cell { corrupt: corrupt_count, attack, ..Cell::from_protocol(&protocol) };
        let is_reserved = |key: &str| {
            if protocol.capabilities().has_rounds {
                return key == TOKEN_LEVEL_MARKER.0 && cell.is_user_token_protocol();
            }
            [EARLY_STOP_SETTING, POOL_SETTING, PROBE_SETTING, TOKEN_LEVEL_MARKER.0].contains(&key)
                || VoteRule::SETTING_KEYS.contains(&key)
        };
        if let Some(key) = protocol.settings.keys().find(|key| is_reserved(key)) {
            return Err(format!("protocol {:?} uses the reserved setting {key:?}; rename it", cell.protocol));
        }
        cell.settings.extend(vote_policy.rule.iter().flat_map(VoteRule::settings));
        if vote_policy.early_stop != EarlyStop::Off {
            cell.settings.insert(EARLY_STOP_SETTING.into(), vote_policy.early_stop.to_string());
        }
        Ok(Self { cell, protocol, vote_policy })
    }

    /// Parses a stored cell, for a team of `agent_count`. Fails unless `registry` can construct its protocol.
    pub fn parse(
        cell: Cell,
        registry: &ProtocolRegistry,
        agent_count: usize,
        run_seed: Seed,
    ) -> Result<Self, String> {
        let (vote_policy, mut settings) = (cell.parse_vote_policy(), cell.get_protocol_settings());
        let mut axis_values = AxisValues { chunk: cell.chunk, pooling: None };
        if !vote_policy.has_rounds {
            settings.remove(TOKEN_LEVEL_MARKER.0);
            axis_values.pooling = settings.remove(POOL_SETTING).map(|text| text.parse()).transpose()?;
        }
        let protocol =
            registry.resolve_protocol(&cell.protocol, &settings, axis_values, agent_count, run_seed)?;
        if protocol.capabilities().has_rounds != vote_policy.has_rounds {
            return Err(format!("protocol {:?} changed between token-level and multi-round", cell.protocol));
        }
        Ok(Self { cell, protocol, vote_policy })
    }
}
