//! Semantic equality of free-text answers, from lexical features and sentence embeddings.

mod lexical;
#[cfg(test)]
mod tests;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use self::lexical::{LexicalFeatures, LexicalRelation};
use super::Answer;

/// Minimum cosine similarity for `LexicalRelation::Superset`. Both thresholds were tuned on
/// tests/fixtures/meaning/tuning.txt.
const MIN_SUPERSET_SIMILARITY: f64 = 0.82;
/// Minimum cosine similarity for `LexicalRelation::Substitution`.
const MIN_SUBSTITUTION_SIMILARITY: f64 = 0.9;

/// An answer's sentence embedding, quantized to `i8` and serialized as base64. It is stored in the run
/// directory, so that votes can be recounted without the embedding model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Embedding(Vec<i8>);

impl Embedding {
    /// Quantizes `embedding` so that its largest absolute value is 127, which preserves its direction.
    pub fn new(embedding: &[f32]) -> Self {
        let max_abs = embedding.iter().fold(f32::MIN_POSITIVE, |max_abs, value| max_abs.max(value.abs()));
        Self(embedding.iter().map(|value| (value / max_abs * 127.0).round() as i8).collect())
    }

    /// Uses exact integer dot products, so the result is identical on every machine. It is 0 for a zero
    /// vector.
    fn compute_cosine_similarity(&self, other: &Self) -> f64 {
        let compute_dot = |a: &Self, b: &Self| {
            a.0.iter().zip(&b.0).map(|(&a, &b)| i64::from(a) * i64::from(b)).sum::<i64>() as f64
        };
        compute_dot(self, other) / (compute_dot(self, self) * compute_dot(other, other)).sqrt().max(1.0)
    }
}

impl From<Embedding> for String {
    fn from(embedding: Embedding) -> Self {
        BASE64_STANDARD.encode(bytemuck::cast_slice::<i8, u8>(&embedding.0))
    }
}

impl TryFrom<String> for Embedding {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(BASE64_STANDARD.decode(text)?.into_iter().map(u8::cast_signed).collect()))
    }
}

/// Whether two `Kind::Text` answers have the same meaning. The relation is symmetric but not transitive.
pub fn is_semantically_equal(
    (left, left_embedding): (&Answer, &Embedding),
    (right, right_embedding): (&Answer, &Embedding),
) -> bool {
    if left == right {
        return true;
    }
    let compute_similarity = || left_embedding.compute_cosine_similarity(right_embedding);
    match LexicalFeatures::from_answer(left).classify_relation(&LexicalFeatures::from_answer(right)) {
        LexicalRelation::SameValue => true,
        LexicalRelation::Superset => compute_similarity() >= MIN_SUPERSET_SIMILARITY,
        LexicalRelation::Substitution => compute_similarity() >= MIN_SUBSTITUTION_SIMILARITY,
        LexicalRelation::Conflict => false,
    }
}
