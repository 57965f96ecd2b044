//! The interface for protocols in which the team generates one shared text per trajectory.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::LocalBoxFuture;

use super::definition::{DynProtocol, ProtocolArguments};
use super::evidence::generate_from_evidence;
use super::{
    AxisValues, Capabilities, GenerationContext, Panel, PoolRule, PromptLayout, ProtocolDefinition,
    ProtocolOutput, TrajectoryBuilder,
};
use crate::engine::EngineError;
use crate::util::Seed;

/// A protocol that decides which agents generate each token of a trajectory. It runs M times per
/// question, and each trajectory is one ballot.
///
/// Many trajectories run concurrently in shared batches. To resume reproducibly, an implementation must
/// keep no state between calls and take all randomness from the seeds that it is given.
pub trait TokenProtocol: Send + Sync + 'static {
    /// The name of the protocol in results and run directories.
    fn name(&self) -> &str;

    /// Every parameter that affects the output. The name and these settings identify the protocol's cells,
    /// so change one of them when its behaviour changes.
    fn settings(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// The features that [`Self::generate`] uses. The default is turns and K, as for round-robin.
    fn capabilities(&self) -> Capabilities {
        Capabilities::SINGLE_AGENT.with_turns().with_chunk()
    }

    /// One cycle of speakers for [`TrajectoryBuilder::next_speaker`]; agents may repeat or be left out.
    /// `default_order` is the trajectory's permutation of the agents under the run's
    /// [`Order`](super::Order), and `seed` is unique to the question and trajectory index.
    fn order_speakers(&self, default_order: Vec<usize>, seed: Seed) -> Vec<usize> {
        let _ = seed;
        default_order
    }

    /// Generates one trajectory. Returning before it is finished marks the text as truncated.
    fn generate(
        &self,
        trajectory: &mut TrajectoryBuilder<'_>,
    ) -> impl Future<Output = Result<(), EngineError>>;
}

impl ProtocolDefinition {
    pub(crate) fn from_token_protocol(protocol: impl TokenProtocol) -> Self {
        let protocol = Arc::new(protocol);
        let (name, capabilities) = (protocol.name().into(), protocol.capabilities());
        let constructor = move |ProtocolArguments { settings, axis_values, .. }| {
            let own_settings = protocol.settings();
            if settings != own_settings {
                return Err(format!(
                    "{} has the settings {own_settings:?}, not {settings:?}",
                    protocol.name()
                ));
            }
            let adapter = TokenProtocolAdapter { protocol: Arc::clone(&protocol), capabilities, axis_values };
            Ok((Arc::new(adapter) as Arc<dyn DynProtocol>, settings))
        };
        Self {
            name,
            capabilities,
            prompt_texts: &[],
            built_in_label: None,
            constructor: Arc::new(constructor),
        }
    }
}

struct TokenProtocolAdapter<P> {
    protocol: Arc<P>,
    capabilities: Capabilities,
    axis_values: AxisValues,
}

impl<P: TokenProtocol> DynProtocol for TokenProtocolAdapter<P> {
    fn run_protocol<'a>(
        &'a self,
        context: GenerationContext<'a>,
        panel: &'a Panel,
    ) -> LocalBoxFuture<'a, Result<ProtocolOutput, EngineError>> {
        Box::pin(async move {
            if self.axis_values.pooling == Some(PoolRule::Evidence) {
                return generate_from_evidence(context, panel.prompt_provider())
                    .await
                    .map(ProtocolOutput::Trajectory);
            }
            let mut builder = TrajectoryBuilder::new(context, self.capabilities, self.axis_values);
            self.protocol.generate(&mut builder).await?;
            let mut trajectory = builder.into_trajectory();
            if matches!(
                self.capabilities.prompt_layout,
                PromptLayout::ClosedBook | PromptLayout::Concatenated
            ) {
                trajectory.clear_speakers();
            }
            Ok(ProtocolOutput::Trajectory(trajectory))
        })
    }

    fn order_speakers(&self, default_order: Vec<usize>, seed: Seed) -> Vec<usize> {
        self.protocol.order_speakers(default_order, seed)
    }
}
