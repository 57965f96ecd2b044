//! Counts texts so that copies and paraphrases of one source count once.

use rustc_hash::FxHashSet;

/// Character n-grams need no word boundaries, so they apply to every script.
const NGRAM_LENGTH: usize = 5;
/// Two texts have one source from this cosine similarity of their n-gram sets.
const MIN_SOURCE_SIMILARITY: f64 = 0.2;

/// The n-grams of a text, ignoring case and punctuation.
pub struct NgramSet(FxHashSet<[char; NGRAM_LENGTH]>);

impl NgramSet {
    pub fn from_text(text: &str) -> Self {
        let text = text.to_lowercase();
        let words =
            text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
        let mut characters = Vec::from_iter(Vec::from_iter(words).join(" ").chars());
        // A shorter text is one padded n-gram, so that it matches its copies.
        characters.resize(characters.len().max(NGRAM_LENGTH), ' ');
        Self(characters.array_windows().copied().collect())
    }

    fn has_same_source(&self, other: &Self) -> bool {
        let shared_count = self.0.intersection(&other.0).count();
        shared_count as f64 >= MIN_SOURCE_SIMILARITY * (self.0.len() as f64 * other.0.len() as f64).sqrt()
    }
}

/// The number of clusters of `texts` under single linkage, so a paraphrase of a paraphrase joins the original's source.
pub fn count_sources<'a>(texts: impl Iterator<Item = &'a NgramSet>) -> usize {
    let mut sources: Vec<Vec<&NgramSet>> = Vec::new();
    for text in texts {
        let is_linked =
            |source: &mut Vec<&NgramSet>| source.iter().any(|member| member.has_same_source(text));
        let merged = Vec::from_iter(sources.extract_if(.., is_linked).flatten().chain([text]));
        sources.push(merged);
    }
    sources.len()
}
