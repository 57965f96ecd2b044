//! The type-erased form of a protocol, which is all that code outside this module handles.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use futures::future::LocalBoxFuture;

use super::multi_round::{PROBE_SETTING, PROMPT_PROBE};
use super::{AxisValues, Capabilities, GenerationContext, Needs, Order, Panel, PoolRule, Ruling, Trajectory};
use crate::engine::EngineError;
use crate::util::Seed;

const CUSTOM_ORDER_RNG_LABEL: &str = "turn order";

/// A protocol's own settings, in the canonical text form that identifies a cell.
pub type ProtocolSettings = BTreeMap<String, String>;

/// The result of running a protocol once.
pub enum ProtocolOutput {
    Trajectory(Trajectory),
    /// The decision of a multi-round protocol, whose rounds are recorded in the [`Panel`].
    Ruling(Ruling),
}

/// A configured protocol. Adapters implement it for every `TokenProtocol` and every `Rules`.
pub(super) trait DynProtocol: Send + Sync {
    fn run_protocol<'a>(
        &'a self,
        context: GenerationContext<'a>,
        panel: &'a Panel,
    ) -> LocalBoxFuture<'a, Result<ProtocolOutput, EngineError>>;

    fn order_speakers(&self, default_order: Vec<usize>, _seed: Seed) -> Vec<usize> {
        default_order
    }

    fn needs(&self) -> Needs {
        Needs::default()
    }
}

/// The inputs from which a definition constructs its [`DynProtocol`].
pub(super) struct ProtocolArguments {
    pub settings: ProtocolSettings,
    pub axis_values: AxisValues,
    pub agent_count: usize,
    pub run_seed: Seed,
}

/// Returns the protocol and its complete settings, including defaults.
type Constructor =
    dyn Fn(ProtocolArguments) -> Result<(Arc<dyn DynProtocol>, ProtocolSettings), String> + Send + Sync;

/// A registry entry: the name, capabilities and constructor of a protocol. Equality compares names.
#[derive(Clone)]
pub struct ProtocolDefinition {
    pub(crate) name: Arc<str>,
    pub(crate) capabilities: Capabilities,
    /// The fixed texts that the protocol adds to prompts.
    pub(crate) prompt_texts: &'static [&'static str],
    /// The name shown in tables and charts. `Some` exactly for built-in protocols.
    pub(crate) built_in_label: Option<&'static str>,
    pub(super) constructor: Arc<Constructor>,
}

impl ProtocolDefinition {
    /// Validates `settings` and `axis_values`, and constructs the protocol for a team of `agent_count`.
    pub(crate) fn resolve_protocol(
        &self,
        settings: ProtocolSettings,
        axis_values: AxisValues,
        agent_count: usize,
        run_seed: Seed,
    ) -> Result<ResolvedProtocol, String> {
        if !self.capabilities.accepts_axis_values(axis_values) {
            return Err(format!("K or the pooling rule does not match the capabilities of {}", self.name));
        }
        let arguments = ProtocolArguments { settings, axis_values, agent_count, run_seed };
        let (implementation, settings) = (self.constructor)(arguments)?;
        let needs = implementation.needs();
        Ok(ResolvedProtocol { definition: self.clone(), settings, axis_values, needs, implementation })
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.built_in_label.is_some()
    }
}

// `Protocol` and `Grid` are unwind safe in the public API. The trait object alone would revoke that,
// although a protocol must keep no state between calls.
impl UnwindSafe for ProtocolDefinition {}
impl RefUnwindSafe for ProtocolDefinition {}

impl PartialEq for ProtocolDefinition {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for ProtocolDefinition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// A protocol with all of its parameters fixed, ready to run.
#[derive(Clone)]
pub struct ResolvedProtocol {
    pub definition: ProtocolDefinition,
    /// The protocol's own settings, including default values.
    pub settings: ProtocolSettings,
    pub axis_values: AxisValues,
    /// `Needs::default()` for a token-level protocol.
    pub needs: Needs,
    implementation: Arc<dyn DynProtocol>,
}

impl ResolvedProtocol {
    pub fn capabilities(&self) -> Capabilities {
        self.definition.capabilities
    }

    /// Whether the protocol needs the agents' logits, which remote models do not provide.
    pub fn reads_logits(&self) -> bool {
        self.capabilities().pools_logits || (self.capabilities().has_rounds && !self.needs.text_only)
    }

    /// Whether the protocol reads [`GenerationContext::sources`].
    pub fn needs_sources(&self) -> bool {
        self.capabilities().pools_logits
            && self.axis_values.pooling.and_then(PoolRule::to_token_pooling).is_none()
    }

    pub fn uses_evidence(&self) -> bool {
        self.axis_values.pooling == Some(PoolRule::Evidence)
    }

    /// The hidden-state probe file that the protocol's settings name, if any.
    pub fn get_probe_name(&self) -> Option<&str> {
        let name = self.settings.get(PROBE_SETTING)?;
        (self.capabilities().has_rounds && name != PROMPT_PROBE).then_some(name)
    }

    /// One cycle of speakers for a trajectory: a non-empty list of indices below `agent_count`.
    pub fn sample_turn_order(
        &self,
        order: Order,
        question_seed: Seed,
        agent_count: usize,
        trajectory_index: usize,
    ) -> Result<Vec<usize>, EngineError> {
        let default_order = order.sample_speaker_order(question_seed, agent_count, trajectory_index);
        let seed = question_seed.with(CUSTOM_ORDER_RNG_LABEL).at(trajectory_index);
        let turn_order = self.implementation.order_speakers(default_order, seed);
        if turn_order.iter().max().is_some_and(|&max_index| max_index < agent_count) {
            return Ok(turn_order);
        }
        Err(EngineError::Protocol(format!(
            "order_speakers of {} must return one or more indices below {agent_count}, got {turn_order:?}",
            self.definition.name
        )))
    }

    /// Generates one trajectory from `context`, or runs one multi-round attempt on `panel`.
    pub async fn run_protocol(
        &self,
        context: GenerationContext<'_>,
        panel: &Panel<'_>,
    ) -> Result<ProtocolOutput, EngineError> {
        self.implementation.run_protocol(context, panel).await
    }
}
