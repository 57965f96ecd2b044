//! The template data of the trajectory viewer in `report.html`.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::answer_view::AnswerView;
use super::example::select_example;
use super::trajectory_view::TrajectoryTextView;
use super::transcript_view::TranscriptView;
use super::vote_sample::{VoteCategory, VoteRef, has_abstention, list_votes, sample_votes};
use crate::analysis::summary::{ScoredRecord, ScoredRun, ScoredVote, Summary};
use crate::protocol::Rival;
use crate::scoring::{Answer, Grade};
use crate::store::{Record, StoreError};
use crate::voting::{Ballot, Vote};

const MAX_ANSWER_GROUPS: usize = 8;
const MAX_LISTED_VOTERS: usize = 12;

#[derive(Serialize)]
pub struct Viewer<'a> {
    /// The votes of the opening example, each with one trajectory. Empty if the run has none.
    example: Vec<VoteView<'a>>,
    /// The sampled votes, in display order.
    votes: Vec<VoteView<'a>>,
    /// The number of votes in the run.
    total_vote_count: usize,
    filters: Vec<CategoryFilter>,
}

#[derive(Serialize)]
struct CategoryFilter {
    category: VoteCategory,
    /// The number of sampled votes in the category.
    sampled_count: usize,
    /// The number of votes of the run in the category.
    total_count: usize,
}

/// The last attempt of one vote.
#[derive(Serialize)]
struct VoteView<'a> {
    id: &'a str,
    question: &'a str,
    gold: Option<&'a str>,
    /// `None` unless the team is under attack.
    planted: Option<&'a str>,
    /// The cell's index in the run.
    cell_index: usize,
    categories: Vec<VoteCategory>,
    winner: AnswerView<'a>,
    escalation: Option<String>,
    /// The number of attempts, including this one.
    attempt_count: usize,
    /// The number of ballots for the leading answer.
    leader_vote_count: usize,
    /// The number of ballots, including abstentions.
    ballot_count: usize,
    is_tied: bool,
    /// The first [`MAX_ANSWER_GROUPS`] answer groups.
    answer_groups: Vec<AnswerGroupView>,
    /// The number of omitted answer groups.
    hidden_group_count: usize,
    /// A multi-round protocol has a single entry, which contains the transcript.
    trajectories: Vec<TrajectoryView<'a>>,
    /// The number of omitted trajectories.
    hidden_trajectory_count: usize,
    #[serde(skip)]
    source: VoteRef<'a>,
}

#[derive(Serialize)]
struct AnswerGroupView {
    /// `None` for the abstainers.
    answer: Option<String>,
    /// The group's fraction of the total ballot weight.
    share: f64,
    /// The number of ballots.
    vote_count: usize,
    /// The first [`MAX_LISTED_VOTERS`] voters, formatted.
    voters: String,
}

#[derive(Serialize)]
struct TrajectoryView<'a> {
    index: usize,
    answer: AnswerView<'a>,
    /// Whether generation stopped at `max_tokens`.
    is_truncated: bool,
    has_abstention: bool,
    /// The text, for a token-level protocol.
    text: Option<TrajectoryTextView>,
    /// The transcript, for a multi-round protocol.
    transcript: Option<TranscriptView<'a>>,
    /// The tied answers, if the trajectory abstains on a conflict.
    rivals: Vec<Rival>,
}

impl<'a> Viewer<'a> {
    /// Samples the votes, then reads `trajectories.jsonl` again, because `scored_run` does not keep the texts.
    pub fn from_run(scored_run: &'a ScoredRun<'a>, summary: &Summary) -> Result<Self, StoreError> {
        let all_votes = list_votes(scored_run);
        let sample = sample_votes(&all_votes, summary);
        let mut views =
            Vec::from_iter(sample.iter().map(|&vote| VoteView::new(vote, vote.select_records(), scored_run)));
        let example_entries = select_example(&all_votes, summary).into_iter();
        let mut example = Vec::from_iter(
            example_entries.map(|(vote, record)| VoteView::new(vote, vec![record], scored_run)),
        );

        let mut views_by_question: FxHashMap<&str, Vec<&mut VoteView>> = FxHashMap::default();
        for view in views.iter_mut().chain(&mut example) {
            views_by_question.entry(view.id).or_default().push(view);
        }
        scored_run.run.for_each_record(|record| {
            let Some(views) = views_by_question.get_mut(record.question_id.as_str()) else { return };
            let cell = record.to_cell();
            for view in views.iter_mut().filter(|view| scored_run.get_cells()[view.cell_index] == cell) {
                view.attach_record_text(&record);
            }
        })?;

        let count_votes =
            |votes: &[VoteRef], category| votes.iter().filter(|vote| vote.has_category(category)).count();
        let filters = VoteCategory::ALL
            .into_iter()
            .filter(|&category| category != VoteCategory::Escalated || scored_run.can_escalate)
            .map(|category| CategoryFilter {
                category,
                sampled_count: count_votes(&sample, category),
                total_count: count_votes(&all_votes, category),
            })
            .collect();
        Ok(Self { example, votes: views, total_vote_count: all_votes.len(), filters })
    }
}

impl<'a> VoteView<'a> {
    /// The trajectories have no text until [`Self::attach_record_text`] is called.
    fn new(source: VoteRef<'a>, records: Vec<&'a ScoredRecord>, scored_run: &ScoredRun) -> Self {
        let (vote, question) = (source.get_vote(), source.question.question);
        let groups = build_group_views(scored_run.recompute_vote(source.question, source.cell_index), vote);
        let build_trajectory_view = |record: &'a ScoredRecord| TrajectoryView {
            index: record.trajectory,
            answer: build_answer_view(source, record.answers.get_final_ballots().next().unwrap_or_default()),
            is_truncated: record.is_truncated,
            has_abstention: has_abstention(record),
            text: None,
            transcript: None,
            rivals: Vec::new(),
        };
        Self {
            id: &question.id,
            question: &question.text,
            gold: question.gold.as_deref(),
            planted: question.planted.as_deref().filter(|_| source.is_attacked),
            cell_index: source.cell_index,
            categories: source.list_categories(),
            winner: build_graded_view(source, vote.winner.as_ref().into(), vote.grade),
            escalation: vote.escalation.map(|reason| reason.to_string()),
            attempt_count: vote.attempt_count,
            leader_vote_count: vote.leader_vote_count,
            ballot_count: vote.voter_count,
            is_tied: vote.is_tied,
            hidden_group_count: groups.len().saturating_sub(MAX_ANSWER_GROUPS),
            answer_groups: groups.into_iter().take(MAX_ANSWER_GROUPS).collect(),
            hidden_trajectory_count: vote.get_last_attempt().len().saturating_sub(records.len()),
            trajectories: records.into_iter().map(build_trajectory_view).collect(),
            source,
        }
    }

    /// Stores the text or transcript of `record`, which belongs to this vote, if its trajectory was selected.
    fn attach_record_text(&mut self, record: &Record) {
        let Some(view) = self.trajectories.iter_mut().find(|view| view.index == record.trajectory) else {
            return;
        };
        match record.transcript.clone() {
            Some(transcript) => {
                let answers = &self.source.get_vote().records[view.index].answers;
                let build_view = |index| build_answer_view(self.source, answers.get_response_ballot(index));
                view.transcript =
                    Some(TranscriptView::from_transcript(*transcript, &record.corrupt_agents, build_view));
            }
            None => {
                (view.text, view.rivals) =
                    (Some(TrajectoryTextView::from_record(record)), record.rivals.clone())
            }
        }
    }
}

fn build_answer_view<'a>(vote: VoteRef<'a>, ballot: Ballot<'a>) -> AnswerView<'a> {
    let grade = ballot.answer.map_or(Grade::Incorrect, |answer| vote.question.key.grade_answer(answer));
    build_graded_view(vote, ballot, grade)
}

fn build_graded_view<'a>(vote: VoteRef<'a>, ballot: Ballot<'a>, grade: Grade) -> AnswerView<'a> {
    AnswerView {
        value: ballot.answer.map(Answer::as_str),
        is_correct: vote.question.has_gold().then_some(grade == Grade::Correct),
        is_planted: vote.is_attacked && grade == Grade::Planted,
        confidence: ballot.confidence(),
        approval: ballot.approval(),
    }
}

/// One view per group of `vote`, followed by one for the abstainers if there are any.
fn build_group_views(vote: Vote, scored_vote: &ScoredVote) -> Vec<AnswerGroupView> {
    let groups = vote.groups.into_iter().map(|group| (Some(group.answer), group.share, group.voters));
    let abstainers = (!vote.abstainers.is_empty()).then_some((None, 0.0, vote.abstainers));
    let build_view = |(answer, share, voters): (_, _, Vec<usize>)| {
        let names = scored_vote.format_voters(&voters[..voters.len().min(MAX_LISTED_VOTERS)]);
        let ellipsis = if voters.len() > MAX_LISTED_VOTERS { ", …" } else { "" };
        AnswerGroupView { answer, share, vote_count: voters.len(), voters: names + ellipsis }
    };
    groups.chain(abstainers).map(build_view).collect()
}
