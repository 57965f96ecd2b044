//! The result of a chat, and the events that precede it.

use serde::Serialize;

use crate::eval::Verdict;
use crate::protocol::Finish;
use crate::scoring::Kind;

/// The result of a [`ChatRequest`](crate::chat::ChatRequest).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChatResponse {
    /// One per requested choice.
    pub choices: Vec<Choice>,
    /// The token counts of all choices.
    pub usage: Usage,
    /// The kind of answer that was voted on.
    pub kind: Kind,
    /// The seed that reproduces the response.
    pub seed: u64,
    /// Warnings about the request and the team.
    pub notes: Vec<String>,
}

/// One vote, and the text that it selected.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// The winner's text without its reasoning. If the team abstained, one sentence that gives the reason.
    pub content: String,
    /// The winner's reasoning without its markers; empty if it has none.
    pub reasoning: String,
    /// The winner's finish reason. A stop string counts as [`Finish::Stop`].
    pub finish: Finish,
    /// How the winner was selected.
    pub selection: Selection,
    /// The winner's index in [`Verdict::trajectories`]; `None` if the team abstained.
    pub winner: Option<usize>,
    /// The vote and all its trajectories.
    pub verdict: Verdict,
}

/// The rule that selected the text of a [`Choice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Selection {
    /// The first response with the winning answer, the protocol's own selection, or the only response.
    Vote,
    /// No response has an answer, or no two free-text answers agree. The winner is the response whose words are
    /// most similar to those of the others.
    Similarity,
    /// The vote was escalated, so there is no winner.
    Abstention,
}

/// Token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the longest prompt of any agent.
    pub prompt_tokens: usize,
    /// The generated tokens of all trajectories, whether or not they won.
    pub completion_tokens: usize,
}

/// A non-empty increment of a choice. Their concatenation is its `reasoning`, followed by its `content`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Delta {
    /// The index of the choice.
    pub choice: usize,
    /// The speaker. `None` for pooled tokens, a closed-book response and an abstention.
    pub agent: Option<usize>,
    /// Whole characters.
    pub text: String,
    /// Whether `text` belongs to [`Choice::reasoning`].
    pub is_reasoning: bool,
    /// For pooled tokens, the maximum total variation distance of an agent from the pool, in percent.
    pub dissent: u8,
}

/// An item of a [`ChatStream`](crate::chat::ChatStream).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ChatEvent {
    /// Sent as tokens are sampled if the choice has one trajectory that no rule can reject, and otherwise after
    /// its vote.
    Delta(Delta),
    /// One trajectory of a vote is complete.
    TrajectoryFinished {
        /// The index of the choice.
        choice: usize,
        /// The trajectory's generated tokens.
        token_count: usize,
    },
    /// The last event.
    Finished(ChatResponse),
}
