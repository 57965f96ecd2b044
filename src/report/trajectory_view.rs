//! Splits the text of a trajectory into spans that the viewer colors by agent or by dissent.

use std::cmp::Reverse;

use serde::Serialize;

use crate::protocol::{AgentDivergence, Dissent};
use crate::store::Record;

/// The total variation distances, in percent, at which shades 1, 2 and 3 start.
const SHADE_THRESHOLDS: [u8; 3] = [15, 40, 70];

#[derive(Serialize)]
pub struct TrajectoryTextView {
    /// The spans, whose texts concatenate to the text of the trajectory.
    pub spans: Vec<TextSpan>,
    /// One entry per group of identical agents, by descending peak distance. Empty if the record has no dissent.
    pub dissent_groups: Vec<DivergenceView>,
}

#[derive(Default, Serialize)]
pub struct TextSpan {
    pub text: String,
    /// The index of the agent that generated the span. `None` for pooled tokens.
    pub agent: Option<usize>,
    /// The number of [`SHADE_THRESHOLDS`] that `distance` reaches.
    pub shade: usize,
    /// The index in [`TrajectoryTextView::dissent_groups`] of the group with the largest distance. `None` at shade 0.
    pub group_index: Option<usize>,
    /// The largest distance within the span, in percent.
    pub distance: u8,
    /// Whether `agent`, or a member of the group at `group_index`, is corrupt.
    pub corrupt: bool,
}

#[derive(Serialize)]
pub struct DivergenceView {
    pub agents: Vec<usize>,
    pub corrupt: bool,
    /// The largest distance from the pooled distribution over all tokens, in percent.
    pub peak: u8,
}

/// A span whose `text` is still empty, and the character offset at which it ends.
type PendingSpan = (usize, TextSpan);

impl TrajectoryTextView {
    pub fn from_record(record: &Record) -> Self {
        let is_corrupt = |agent: &usize| record.corrupt_agents.contains(agent);
        let Some(mut dissent) = record.dissent.clone() else {
            let turn_spans = record.turns.iter().map(|turn| {
                let corrupt = turn.agent.iter().any(is_corrupt);
                (turn.end, TextSpan { agent: turn.agent, corrupt, ..TextSpan::default() })
            });
            return Self { spans: split_text(&record.text, turn_spans), dissent_groups: Vec::new() };
        };
        dissent.divergences.sort_by_key(|divergence| Reverse(find_peak_distance(divergence)));
        let groups = Vec::from_iter(dissent.divergences.iter().map(|divergence| DivergenceView {
            agents: divergence.agents.clone(),
            corrupt: divergence.agents.iter().any(is_corrupt),
            peak: find_peak_distance(divergence),
        }));
        Self {
            spans: split_text(&record.text, build_dissent_spans(&dissent, &groups)),
            dissent_groups: groups,
        }
    }
}

fn find_peak_distance(divergence: &AgentDivergence) -> u8 {
    divergence.distance.iter().copied().max().unwrap_or(0)
}

/// Fills each span with its part of `text`. Text after the last span becomes an unstyled span.
fn split_text(text: &str, pending_spans: impl IntoIterator<Item = PendingSpan>) -> Vec<TextSpan> {
    let (mut characters, mut offset) = (text.chars(), 0);
    let mut spans = Vec::new();
    for (end, span) in pending_spans {
        spans.push(TextSpan { text: characters.by_ref().take(end.saturating_sub(offset)).collect(), ..span });
        offset = offset.max(end);
    }
    if !characters.as_str().is_empty() {
        spans.push(TextSpan { text: characters.collect(), ..TextSpan::default() });
    }
    spans
}

/// Merges consecutive tokens that have the same shade and the same most distant group. `groups` is parallel to
/// `dissent.divergences`.
fn build_dissent_spans(dissent: &Dissent, groups: &[DivergenceView]) -> Vec<PendingSpan> {
    let mut spans: Vec<PendingSpan> = Vec::new();
    for (token_index, &token_end) in dissent.token_ends.iter().enumerate() {
        let distances = dissent
            .divergences
            .iter()
            .map(|divergence| divergence.distance.get(token_index).copied().unwrap_or(0));
        let (distance, group_index) = distances.zip(0..).max().unwrap_or_default();
        let shade = SHADE_THRESHOLDS.partition_point(|&threshold| threshold <= distance);
        let group_index = (shade > 0).then_some(group_index);
        match spans.last_mut() {
            Some((span_end, span)) if (span.shade, span.group_index) == (shade, group_index) => {
                *span_end = token_end;
                span.distance = span.distance.max(distance);
            }
            _ => {
                let corrupt = group_index.is_some_and(|index| groups[index].corrupt);
                spans.push((
                    token_end,
                    TextSpan { shade, group_index, distance, corrupt, ..TextSpan::default() },
                ));
            }
        }
    }
    spans
}
