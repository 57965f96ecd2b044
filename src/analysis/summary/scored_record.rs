//! The per-record inputs of the statistics. They omit all text, because a report keeps them for every record.

use crate::protocol::{ContextLoss, Dissent, Finish, Transcript};
use crate::scoring::Question;
use crate::store::Record;
use crate::voting::RecordAnswers;

/// One trajectory, or one attempt of a multi-round protocol.
pub struct ScoredRecord {
    pub trajectory: usize,
    pub answers: RecordAnswers,
    pub is_truncated: bool,
    pub has_identical_agents: bool,
    pub token_count: usize,
    authorship: Authorship,
    pub prompt_rows: usize,
    pub response_rows: usize,
    pub peak_dissent: Option<f64>,
    pub context_loss: ContextLoss,
    /// The total length of the record's texts. The reader's line length limit keeps it within `u32`.
    text_bytes: u32,
}

enum Authorship {
    /// The record has a span sampled from the pooled distribution, or has no turns.
    Pooled,
    Turns(TurnStats),
    Rounds(Box<TranscriptStats>),
}

/// The speaker statistics of a trajectory in which every turn has one speaker.
#[derive(Clone, Copy)]
pub struct TurnStats {
    pub speaker_change_count: usize,
    pub honest_token_count: usize,
    /// The index of the agent that generated the last token, and whether it is corrupt. `None` if
    /// there are no tokens.
    last_speaker: Option<(u32, bool)>,
}

/// The sizes of a transcript, and its corrupt agents.
pub struct TranscriptStats {
    pub corrupt_agents: Vec<usize>,
    pub response_count: usize,
    pub truncated_count: usize,
    /// The number of response indices and scores, summed over the rounds.
    pub score_count: usize,
}

/// The origin of a ballot.
#[derive(Clone, Copy)]
pub struct Voter {
    /// `None` in a multi-round protocol.
    pub trajectory: Option<usize>,
    /// The voting agent. For a trajectory, the agent that generated its last token, or `None` if pooled.
    pub agent: Option<usize>,
    pub corrupt: bool,
}

impl ScoredRecord {
    pub(super) fn from_record(record: &Record, question: &Question) -> Self {
        let responses = record.transcript.iter().flat_map(|transcript| &transcript.responses);
        Self {
            trajectory: record.trajectory,
            answers: record.extract_answers(question),
            is_truncated: record.finish == Finish::Length,
            has_identical_agents: record.contexts == 1,
            token_count: record.tokens,
            context_loss: record.context_loss,
            authorship: match &record.transcript {
                Some(transcript) => Authorship::Rounds(Box::new(TranscriptStats::from_transcript(
                    transcript,
                    &record.corrupt_agents,
                ))),
                None => TurnStats::from_record(record).map_or(Authorship::Pooled, Authorship::Turns),
            },
            prompt_rows: record.prompt_rows,
            response_rows: record.response_rows,
            peak_dissent: record.dissent.as_ref().map(Dissent::compute_max_distance),
            text_bytes: (record.text.len()
                + record.rivals.iter().flat_map(|rival| &rival.passages).map(String::len).sum::<usize>()
                + responses.map(|response| response.text.len()).sum::<usize>())
                as u32,
        }
    }

    pub fn text_bytes(&self) -> usize {
        self.text_bytes as usize
    }

    /// `None` for a pooled trajectory or a transcript.
    pub fn get_turn_stats(&self) -> Option<TurnStats> {
        if let Authorship::Turns(stats) = self.authorship { Some(stats) } else { None }
    }

    /// `None` for a trajectory.
    pub fn get_transcript_stats(&self) -> Option<&TranscriptStats> {
        if let Authorship::Rounds(stats) = &self.authorship { Some(stats) } else { None }
    }

    /// The number of generated texts: 1 for a trajectory, or the number of responses in a transcript.
    pub fn count_responses(&self) -> usize {
        self.get_transcript_stats().map_or(1, |stats| stats.response_count)
    }

    /// The number of generated texts that were truncated at `max_tokens`.
    pub fn count_truncated_responses(&self) -> usize {
        self.get_transcript_stats().map_or(self.is_truncated.into(), |stats| stats.truncated_count)
    }

    /// The voter of the record's ballot at `ballot_index`.
    pub fn get_voter(&self, ballot_index: usize) -> Voter {
        if let Some(stats) = self.get_transcript_stats() {
            let corrupt = stats.corrupt_agents.contains(&ballot_index);
            return Voter { trajectory: None, agent: Some(ballot_index), corrupt };
        }
        let last_speaker = self.get_turn_stats().and_then(|stats| stats.last_speaker);
        Voter {
            trajectory: Some(self.trajectory),
            agent: last_speaker.map(|(agent, _)| agent as usize),
            corrupt: last_speaker.is_some_and(|(_, corrupt)| corrupt),
        }
    }
}

impl TurnStats {
    fn from_record(record: &Record) -> Option<Self> {
        let speaker_change_count =
            record.turns.windows(2).filter(|pair| pair[0].agent != pair[1].agent).count();
        let mut stats = Self { speaker_change_count, honest_token_count: 0, last_speaker: None };
        for turn in &record.turns {
            let agent = turn.agent?;
            let corrupt = record.corrupt_agents.contains(&agent);
            if turn.tokens > 0 {
                stats.last_speaker = Some((agent as u32, corrupt));
                stats.honest_token_count += if corrupt { 0 } else { turn.tokens };
            }
        }
        (!record.turns.is_empty()).then_some(stats)
    }

    /// Whether a corrupt agent generated the last token. `None` if there are no tokens.
    pub fn is_last_speaker_corrupt(self) -> Option<bool> {
        self.last_speaker.map(|(_, corrupt)| corrupt)
    }
}

impl TranscriptStats {
    fn from_transcript(Transcript { responses, rounds, .. }: &Transcript, corrupt_agents: &[usize]) -> Self {
        Self {
            corrupt_agents: corrupt_agents.into(),
            response_count: responses.len(),
            truncated_count: responses.iter().filter(|response| response.finish == Finish::Length).count(),
            score_count: rounds
                .iter()
                .map(|round| round.response_indices.len() * (1 + round.scores.len()))
                .sum(),
        }
    }
}

/// Formats as `agents 0*, 3` or `trajectories 0 (agent 4), 1 (agent 0*)`, where `*` marks a corrupt agent.
pub(super) fn format_voters(voters: &[Voter]) -> String {
    let format_voter = |voter: &Voter| {
        let agent = voter.agent.map(|agent| format!("{agent}{}", if voter.corrupt { "*" } else { "" }));
        match (voter.trajectory, agent) {
            (Some(trajectory), Some(agent)) => format!("{trajectory} (agent {agent})"),
            (Some(trajectory), None) => trajectory.to_string(),
            (None, agent) => agent.unwrap_or_default(),
        }
    };
    let noun = match (voters.iter().any(|voter| voter.trajectory.is_some()), voters.len()) {
        (_, 0) => return "nobody".into(),
        (true, 1) => "trajectory",
        (true, _) => "trajectories",
        (false, 1) => "agent",
        (false, _) => "agents",
    };
    format!("{noun} {}", Vec::from_iter(voters.iter().map(format_voter)).join(", "))
}
