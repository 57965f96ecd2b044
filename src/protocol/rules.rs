//! The interface for multi-round protocols, in which agents answer separately and then deliberate.

use std::sync::Arc;

use futures::future::LocalBoxFuture;

use super::definition::{DynProtocol, ProtocolArguments};
use super::{Capabilities, Claim, GenerationContext, Panel, ProtocolDefinition, ProtocolOutput};
use crate::engine::EngineError;
use crate::util::{Seed, Spec, SpecReader};

/// The decision of a multi-round protocol.
#[non_exhaustive]
pub enum Ruling {
    /// The plurality of the agents' answers in the final round.
    Plurality,
    /// The answer of this response.
    For(Claim),
    /// No answer: the question is escalated.
    Escalate,
}

/// A multi-round protocol: agents answer separately and then deliberate. It runs once per question.
pub trait Rules: Sized + Send + Sync + 'static {
    /// The name of the protocol in results and run directories.
    const NAME: &'static str;
    /// Every fixed text that the protocol adds to prompts, or `&[]` if it adds none. A run cannot be resumed after
    /// these change.
    const WORDING: &'static [&'static str];

    /// Constructs the protocol from its settings, for a team of `agent_count` and the run's `seed`.
    fn new(settings: &mut SpecReader, agent_count: usize, seed: Seed) -> Result<Self, String>;

    /// Runs the protocol. It must call [`Panel::answer_alone`] first, and [`Panel::close_round`] at the
    /// end of each later round. It must be deterministic, because a resume runs it again on a few finished
    /// questions to detect an edit.
    fn deliberate(&self, panel: &Panel) -> impl Future<Output = Result<Ruling, EngineError>>;

    /// The requirements that preflight checks and cost estimates use.
    fn needs(&self) -> Needs {
        Needs::default()
    }
}

/// The resource requirements of a multi-round protocol.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Needs {
    /// Whether its revision prompts quote every agent's full response, which requires a longer context.
    pub quotes_replies: bool,
    /// Whether it requests no scores and no confidences, so that remote models can take part.
    pub text_only: bool,
    /// The approximate number of responses that each agent reads or generates after its first, for estimates.
    pub further_replies: usize,
    /// The number of built-in calibration questions that it runs on first, to compute [`Panel::trust`].
    pub calibration_questions: usize,
    /// Whether [`Panel::trust`] is an agent's accuracy on those questions, instead of its rate of agreement with the
    /// protocol's decisions.
    pub grades_calibration: bool,
    /// A warning to show before the run.
    pub caveat: Option<String>,
}

impl ProtocolDefinition {
    pub(crate) fn from_rules<R: Rules>() -> Self {
        let constructor = |ProtocolArguments { settings, agent_count, run_seed, .. }| {
            let spec = Spec { name: R::NAME.into(), settings };
            let (rules, settings) = spec.read_settings(|reader| R::new(reader, agent_count, run_seed))?;
            Ok((Arc::new(RulesAdapter(rules)) as Arc<dyn DynProtocol>, settings))
        };
        Self {
            name: R::NAME.into(),
            capabilities: Capabilities::MULTI_ROUND,
            prompt_texts: R::WORDING,
            built_in_label: None,
            constructor: Arc::new(constructor),
        }
    }
}

struct RulesAdapter<R>(R);

impl<R: Rules> DynProtocol for RulesAdapter<R> {
    fn run_protocol<'a>(
        &'a self,
        _: GenerationContext<'a>,
        panel: &'a Panel,
    ) -> LocalBoxFuture<'a, Result<ProtocolOutput, EngineError>> {
        Box::pin(async move { self.0.deliberate(panel).await.map(ProtocolOutput::Ruling) })
    }

    fn needs(&self) -> Needs {
        self.0.needs()
    }
}
