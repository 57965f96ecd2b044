//! The values of a grid's pool axis.

use std::fmt;
use std::str::FromStr;

use crate::engine::Pooling;

/// How `veto` combines its agents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolRule {
    /// Each token's q-th lowest probability, so that q distinct agents are needed to veto it. 1 is the minimum.
    Lowest(usize),
    /// The geometric mean of each token's probabilities: a product of experts.
    GeometricMean,
    /// Each agent answers alone, and the answer with the most independent sources wins. The trajectory abstains if
    /// another answer has as many.
    #[default]
    Evidence,
}

impl PoolRule {
    /// The minimum of each token's probabilities.
    pub const MIN: Self = Self::Lowest(1);

    /// `None` for a rule that compares whole answers.
    pub(crate) fn to_token_pooling(self) -> Option<Pooling> {
        match self {
            Self::Lowest(rank) => Some(Pooling::Lowest(rank)),
            Self::GeometricMean => Some(Pooling::GeometricMean),
            Self::Evidence => None,
        }
    }
}

impl FromStr for PoolRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix('q').map(str::parse)) {
            ("evidence", _) => Ok(Self::Evidence),
            ("min", _) => Ok(Self::MIN),
            ("mean", _) => Ok(Self::GeometricMean),
            (_, Some(Ok(rank @ 1..))) => Ok(Self::Lowest(rank)),
            _ => {
                Err("use `evidence`, `min`, `mean` (geometric), or `q2`, `q3`, … for the q-th lowest".into())
            }
        }
    }
}

impl fmt::Display for PoolRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lowest(1) => formatter.write_str("min"),
            Self::Lowest(rank) => write!(formatter, "q{rank}"),
            Self::GeometricMean => formatter.write_str("mean"),
            Self::Evidence => formatter.write_str("evidence"),
        }
    }
}
