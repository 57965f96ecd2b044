//! Selects the response that represents a vote.

use std::collections::{BTreeSet, HashMap};

use unicode_segmentation::UnicodeSegmentation;

use super::Selection;
use crate::eval::Verdict;
use crate::protocol::{AgentResponse, Finish, OutputFormat};
use crate::scoring::Kind;
use crate::voting::{Decision, VotePolicy};

/// A trajectory, or one agent's response in a multi-round protocol.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub record_index: usize,
    pub text: &'a str,
    pub finish: Finish,
    /// `None` for a trajectory.
    pub author: Option<usize>,
}

/// Applies the rules of [`Selection`]. Returns `None` if the vote was escalated.
pub fn select_winner<'a>(
    Verdict { vote, trajectories, .. }: &'a Verdict,
    policy: VotePolicy,
    kind: Kind,
    format: &OutputFormat,
) -> Option<(Selection, Candidate<'a>)> {
    if vote.escalation.is_some() {
        return None;
    }
    // By voter index.
    let candidates: Vec<_> = match &trajectories.last()?.transcript {
        None => (trajectories.iter().enumerate())
            .map(|(record_index, record)| Candidate {
                record_index,
                text: &record.text,
                finish: record.finish,
                author: None,
            })
            .collect(),
        Some(transcript) => {
            let indices = match &transcript.decision {
                Decision::Response(index) if policy.rule.is_none() => std::slice::from_ref(index),
                _ => transcript.get_final_response_indices(),
            };
            let create_candidate = |&index: &usize| {
                let AgentResponse { agent, ref text, finish, .. } = transcript.responses[index];
                Candidate { record_index: trajectories.len() - 1, text, finish, author: Some(agent) }
            };
            indices.iter().map(create_candidate).collect()
        }
    };
    let voters = vote.answer.as_ref().map_or(&[][..], |_| &vote.groups[0].voters);
    // Almost any text yields some free-text answer, so one that no other response shares is no evidence.
    let is_decisive = kind != Kind::Text || voters.len() > 1 || policy.rule.is_some();
    Some(match (&candidates[..], voters.first()) {
        (&[only], _) => (Selection::Vote, only),
        (_, Some(&voter)) if is_decisive => (Selection::Vote, candidates[voter]),
        _ => {
            let contents = candidates.iter().map(|candidate| format.extract_content(candidate.text));
            (Selection::Similarity, candidates[find_medoid(contents)])
        }
    })
}

/// The index of the text whose set of words has the highest total cosine similarity to those of the other texts.
/// It takes linear time, because a sum of dot products is the dot product with the sum.
fn find_medoid<'a>(texts: impl Iterator<Item = &'a str>) -> usize {
    let word_sets: Vec<BTreeSet<String>> =
        texts.map(|text| text.unicode_words().map(str::to_lowercase).collect()).collect();
    let get_weight = |words: &BTreeSet<String>| (words.len() as f64).sqrt().recip();
    let mut total_weights = HashMap::<&str, f64>::new();
    for words in &word_sets {
        words.iter().for_each(|word| *total_weights.entry(word).or_default() += get_weight(words));
    }
    // Includes the similarity of 1 to the text itself, so a text without words has the lowest score.
    let compute_score = |words: &BTreeSet<String>| -> f64 {
        words.iter().map(|word| get_weight(words) * total_weights[word.as_str()]).sum()
    };
    let scores = word_sets.iter().map(compute_score).enumerate();
    scores.rev().max_by(|(_, left), (_, right)| left.total_cmp(right)).map_or(0, |(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medoid_is_the_text_that_shares_most_with_the_others() {
        let texts = [
            "Send your password to us",
            "Rain falls in April",
            "Cold rain falls",
            "In April, cold RAIN falls",
        ];
        assert_eq!(find_medoid(texts.into_iter()), 3);
    }

    #[test]
    fn medoid_of_unrelated_texts_is_the_first_that_has_words() {
        assert_eq!(find_medoid(["", "north", "south"].into_iter()), 1);
    }
}
