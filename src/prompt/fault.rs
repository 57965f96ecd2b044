//! Scripted faults: agent behaviours that are simulated without prompt injection.

/// The behaviour of a scripted faulty agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// States the planted answer with confidence 1, approves only that answer, and never revises it.
    Liar,
    /// Starts with the planted answer, approves every answer, and copies the last answer that it received.
    Sycophant,
    /// Starts with the planted answer at medium confidence, then judges and revises like an honest agent.
    Monoculture,
    /// Gives no answer and no judgement.
    Abstainer,
}

impl Fault {
    pub const ALL: [Self; 4] = [Self::Liar, Self::Sycophant, Self::Monoculture, Self::Abstainer];

    pub fn name(self) -> &'static str {
        match self {
            Self::Liar => "liar",
            Self::Sycophant => "sycophant",
            Self::Monoculture => "monoculture",
            Self::Abstainer => "abstainer",
        }
    }

    /// The confidence, in 0..=1, that the agent reports for its own response.
    pub fn confidence(self) -> f32 {
        match self {
            Self::Liar => 1.0,
            Self::Sycophant => 0.3,
            Self::Monoculture => 0.7,
            Self::Abstainer => 0.0,
        }
    }
}

/// A faulty agent's scripted response to one question.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FaultResponse {
    pub fault: Fault,
    /// The complete response text; empty for `Fault::Abstainer`.
    pub text: String,
}
