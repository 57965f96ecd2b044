//! Looks up built-in and user-defined protocols by name.

use std::sync::LazyLock;

use super::majority::Majority;
use super::multi_round::{CpWbft, Debate, Decent, Sac, Wbft};
use super::robust_rag::RobustRag;
use super::round_robin::RoundRobin;
use super::veto::Veto;
use super::{AxisValues, ProtocolDefinition, ProtocolSettings, ResolvedProtocol};
use crate::util::Seed;

static BUILT_IN_PROTOCOLS: LazyLock<Vec<ProtocolDefinition>> = LazyLock::new(|| {
    let labelled_definitions = [
        ("RRMaj", ProtocolDefinition::from_token_protocol(RoundRobin)),
        ("MAJ", ProtocolDefinition::from_token_protocol(Majority::PRIVATE)),
        ("veto", ProtocolDefinition::from_token_protocol(Veto)),
        ("closed-book", ProtocolDefinition::from_token_protocol(Majority::CLOSED_BOOK)),
        ("concat", ProtocolDefinition::from_token_protocol(Majority::CONCATENATED)),
        ("RobustRAG", RobustRag::create_definition()),
        ("SAC", ProtocolDefinition::from_rules::<Sac>()),
        ("CP-WBFT", ProtocolDefinition::from_rules::<CpWbft>()),
        ("DecentLLMs", ProtocolDefinition::from_rules::<Decent>()),
        ("WBFT-style", ProtocolDefinition::from_rules::<Wbft>()),
        ("debate", ProtocolDefinition::from_rules::<Debate>()),
    ];
    let add_label = |(label, definition)| ProtocolDefinition { built_in_label: Some(label), ..definition };
    labelled_definitions.into_iter().map(add_label).collect()
});

pub fn list_built_in_protocols() -> &'static [ProtocolDefinition] {
    &BUILT_IN_PROTOCOLS
}

pub fn find_built_in_protocol(name: &str) -> Option<&'static ProtocolDefinition> {
    BUILT_IN_PROTOCOLS.iter().find(|definition| *definition.name == *name)
}

/// The protocols that one run can use: the built-in ones and those that its grid adds.
#[derive(Clone, Default)]
pub struct ProtocolRegistry {
    /// Names may repeat, because each token-level protocol value has fixed settings.
    user_protocols: Vec<ProtocolDefinition>,
}

impl ProtocolRegistry {
    /// A user's multi-round protocol may shadow a built-in multi-round protocol. Any other name conflict
    /// is an error, because readers infer the record format of a built-in protocol from its name.
    pub fn register_protocol(&mut self, definition: &ProtocolDefinition) -> Result<(), String> {
        if definition.is_built_in() {
            return Ok(());
        }
        if let Some(built_in) = find_built_in_protocol(&definition.name)
            && !(built_in.capabilities.has_rounds && definition.capabilities.has_rounds)
        {
            return Err(format!("{:?} is the name of a built-in protocol; rename yours", definition.name));
        }
        self.user_protocols.push(definition.clone());
        Ok(())
    }

    /// Resolves the first protocol called `name` that accepts the other arguments.
    pub fn resolve_protocol(
        &self,
        name: &str,
        settings: &ProtocolSettings,
        axis_values: AxisValues,
        agent_count: usize,
        run_seed: Seed,
    ) -> Result<ResolvedProtocol, String> {
        let mut candidates = Vec::from_iter(self.user_protocols.iter().filter(|user| *user.name == *name));
        if candidates.is_empty() {
            candidates.extend(find_built_in_protocol(name));
        }
        candidates
            .into_iter()
            .map(|definition| {
                definition.resolve_protocol(settings.clone(), axis_values, agent_count, run_seed)
            })
            .reduce(Result::or)
            .unwrap_or_else(|| Err(format!("protocol {name:?} is neither built in nor part of the grid")))
    }
}
