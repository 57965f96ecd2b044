//! Consensus protocols: how a team of agents produces the texts that are voted on.
//!
//! A protocol is written as a [`TokenProtocol`] (agents generate one shared text) or as [`Rules`] (agents
//! answer separately, then deliberate in rounds). Both become a [`ProtocolDefinition`] in the
//! [`ProtocolRegistry`] and run as a [`ResolvedProtocol`].

mod capabilities;
mod completion;
mod context_loss;
mod definition;
mod evidence;
mod generation_context;
mod geometric_median;
pub mod graph;
mod incremental_decoder;
mod linear_probe;
mod majority;
mod multi_round;
mod option_probabilities;
mod output_parser;
mod panel;
mod pool_rule;
mod reasoning;
mod registry;
mod robust_rag;
mod round_robin;
mod rules;
mod stop_strings;
#[cfg(test)]
mod tests;
mod token_protocol;
mod trajectory;
mod trajectory_builder;
mod transcript;
mod turn_order;
mod veto;

pub use capabilities::{AxisValues, Capabilities, PromptLayout};
pub use completion::{Completion, generate_completion};
pub use context_loss::ContextLoss;
pub use definition::{ProtocolDefinition, ProtocolOutput, ProtocolSettings, ResolvedProtocol};
pub use evidence::{CONTROL_QUESTION, CONTROL_RESPONSE, Rival};
pub use generation_context::{
    Agent, Control, GenerationContext, MAX_AGENT_COUNT, Source, TokenEvent, deduplicate_agents,
};
pub use incremental_decoder::IncrementalDecoder;
pub use linear_probe::{Probe, ProbeWeights, sigmoid};
pub use majority::MAJORITY_PROTOCOL;
pub use multi_round::PROBE_SETTING;
pub use option_probabilities::compute_option_probabilities;
pub use output_parser::{OutputFormat, OutputParser, OutputSpan};
pub use panel::{Claim, FollowUp, IS_CORRECT_QUERY, Panel, PanelConfig, PromptProvider, Scores, TokenUsage};
pub use pool_rule::PoolRule;
pub use reasoning::can_share_tokens;
pub use registry::{ProtocolRegistry, find_built_in_protocol, list_built_in_protocols};
pub use round_robin::ROUND_ROBIN_PROTOCOL;
pub use rules::{Needs, Rules, Ruling};
pub use stop_strings::StopStringClient;
pub use token_protocol::TokenProtocol;
pub use trajectory::{AgentDivergence, Dissent, Finish, Trajectory, Turn};
pub use trajectory_builder::TrajectoryBuilder;
pub use transcript::{AgentResponse, Round, Transcript};
pub use turn_order::Order;
pub use veto::VETO_PROTOCOL;
