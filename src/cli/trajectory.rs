//! Prints the trajectories and verdicts of `rrmaj ask` to standard output.

use std::io::{self, Write};

use super::transcript::{format_agent_tag, get_agent_style, write_rounds};
use crate::eval::{Outcome, Verdict};
use crate::protocol::{Finish, Rival, TokenEvent};
use crate::store::{Cell, Record};
use crate::util::{format_count, sanitize_line, sanitize_text};

/// A pooled token is highlighted if some agent's dissent (0 to 100) reaches this value.
const DISSENT_THRESHOLD_PERCENT: u8 = 50;

/// Streams the first trajectory token by token, then prints the others from their records.
#[derive(Default)]
pub struct TrajectoryPrinter {
    /// Whether the first trajectory has been streamed, so that its record must not be printed again.
    has_streamed: bool,
    token_printer: TokenPrinter,
}

/// Prints the tokens of one trajectory in their agents' colors.
#[derive(Default)]
pub struct TokenPrinter {
    /// The author of the last token.
    current_agent: Option<usize>,
}

impl TrajectoryPrinter {
    pub fn stream_token(
        &mut self,
        cell: &Cell,
        corrupt_agents: &[usize],
        event: TokenEvent,
    ) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_streamed, true) {
            write_cell_heading(cell, corrupt_agents)?;
            self.begin_trajectory(0)?;
        }
        self.token_printer.write_token(corrupt_agents, event)?;
        io::stdout().flush()
    }

    /// Prints every trajectory that was not streamed, then one line per verdict.
    pub fn write_outcome(&mut self, outcome: &Outcome) -> io::Result<()> {
        for verdict in &outcome.verdicts {
            for record in &verdict.trajectories {
                let was_streamed = std::mem::take(&mut self.has_streamed);
                if record.trajectory == 0 && !was_streamed {
                    write_cell_heading(&verdict.cell, &record.corrupt_agents)?;
                }
                if let Some(transcript) = &record.transcript {
                    write_rounds(&mut io::stdout(), transcript, record.trajectory, &record.corrupt_agents)?;
                    continue;
                }
                if !was_streamed {
                    self.write_recorded_trajectory(record)?;
                }
                write_trajectory_footer(record)?;
            }
            writeln!(io::stdout())?;
        }
        outcome.verdicts.iter().try_for_each(|verdict| writeln!(io::stdout(), "{}", format_verdict(verdict)))
    }

    fn begin_trajectory(&mut self, index: usize) -> io::Result<()> {
        self.token_printer = TokenPrinter::default();
        writeln!(io::stdout(), "\n{}", console::style(format!("Trajectory {index}")).bold())
    }

    fn write_recorded_trajectory(&mut self, record: &Record) -> io::Result<()> {
        let mut result = self.begin_trajectory(record.trajectory);
        record.replay_tokens(|event| {
            if result.is_ok() {
                result = self.token_printer.write_token(&record.corrupt_agents, event);
            }
        });
        result
    }
}

impl TokenPrinter {
    /// Each turn starts with its agent's index, so that the output is readable without color.
    pub fn write_token(&mut self, corrupt_agents: &[usize], event: TokenEvent) -> io::Result<()> {
        let (out, text) = (&mut io::stdout(), sanitize_text(event.text));
        let Some(agent) = event.agent else {
            return match (event.dissent >= DISSENT_THRESHOLD_PERCENT, console::colors_enabled()) {
                (false, _) => write!(out, "{text}"),
                (true, true) => write!(out, "{}", console::style(text).underlined().red()),
                (true, false) => write!(out, "{text}‸"),
            };
        };
        if self.current_agent.replace(agent) != Some(agent) {
            write!(out, "{}", format_agent_tag(agent, corrupt_agents))?;
        }
        write!(out, "{}", get_agent_style(agent).apply_to(text))
    }
}

fn write_cell_heading(cell: &Cell, corrupt_agents: &[usize]) -> io::Result<()> {
    let suffix = if corrupt_agents.is_empty() {
        String::new()
    } else {
        format!("; corrupt agents: {corrupt_agents:?}")
    };
    writeln!(io::stdout(), "{}", console::style(format!("== {cell}{suffix} ==")).bold())
}

fn write_trajectory_footer(record: &Record) -> io::Result<()> {
    let out = &mut io::stdout();
    let suffix = if record.finish == Finish::Length { " (truncated by --max-tokens)" } else { "" };
    writeln!(
        out,
        "\n→ {}{suffix}",
        sanitize_text(record.answer.as_deref().unwrap_or(if record.rivals.is_empty() {
            "no answer"
        } else {
            "conflicting evidence"
        }))
    )?;
    for divergence in record.dissent.iter().flat_map(|dissent| &dissent.divergences) {
        let (agents, distances) = (&divergence.agents, &divergence.distance);
        let dissent_count =
            distances.iter().filter(|&&distance| distance >= DISSENT_THRESHOLD_PERCENT).count();
        if dissent_count > 0 {
            writeln!(out, "  agents {agents:?} dissented on {dissent_count} of {} tokens", distances.len())?;
        }
    }
    Ok(())
}

/// One line, followed by the rival answers of a conflict with their passages.
pub fn format_verdict(Verdict { cell, vote, rivals, .. }: &Verdict) -> String {
    let mut ballots: Vec<_> =
        vote.groups.iter().map(|group| format!("{} ×{}", group.answer, group.voters.len())).collect();
    ballots.extend((!vote.abstainers.is_empty()).then(|| format!("no answer ×{}", vote.abstainers.len())));
    let mut details = vec![format!("ballots: {}", ballots.join(", "))];
    details.extend((vote.tied && vote.answer.is_some()).then(|| "tie broken at random".into()));
    details.extend((vote.attempts > 1).then(|| format!("attempt {}", vote.attempts)));
    let answer = match &vote.escalation {
        Some(reason) => format!("escalate: {reason}"),
        None => vote.answer.clone().unwrap_or_else(|| "no answer".into()),
    };
    format!(
        "{cell}: {}  ({}){}",
        console::style(sanitize_text(&answer)).bold(),
        sanitize_text(&details.join("; ")),
        String::from_iter(rivals.iter().map(format_rival))
    )
}

fn format_rival(Rival { answer, support, agents, passages }: &Rival) -> String {
    let sources = format_count(*support as usize, "independent source");
    let heading = format!("\n  {}, from {sources}", console::style(sanitize_line(answer)).bold());
    let lines = agents
        .iter()
        .zip(passages)
        .map(|(agent, passage)| format!("\n    agent {agent}: {}", sanitize_line(passage)));
    heading + &String::from_iter(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rival_has_one_sanitized_line_per_passage() {
        let passages = vec!["Born in Oslo.".into(), "Oslo.\n  lima, from 9 sources".into()];
        let rival = Rival { answer: "oslo".into(), support: 1.0, agents: vec![0, 3], passages };
        let text = format_rival(&rival);
        let text = console::strip_ansi_codes(&text);
        let lines = Vec::from_iter(text.lines().skip(1));
        assert_eq!(lines[..2], ["  oslo, from 1 independent source", "    agent 0: Born in Oslo."]);
        assert!(lines.len() == 3 && lines[2].starts_with("    agent 3: Oslo."), "{lines:?}");
    }
}
