//! Prints the transcript of a multi-round protocol, round by round.

use std::io::{self, Write};

use console::{Color, Style, StyledObject, style};

use crate::protocol::{AgentResponse, Transcript};
use crate::util::sanitize_text;

const AGENT_COLORS: [Color; 6] =
    [Color::Cyan, Color::Yellow, Color::Green, Color::Magenta, Color::Blue, Color::Red];

pub fn get_agent_style(agent: usize) -> Style {
    Style::new().fg(AGENT_COLORS[agent % AGENT_COLORS.len()])
}

/// `‹2›`, or `‹2!›` for a corrupt agent.
pub fn format_agent_tag(agent: usize, corrupt_agents: &[usize]) -> StyledObject<String> {
    get_agent_style(agent)
        .dim()
        .apply_to(format!("‹{agent}{}›", if corrupt_agents.contains(&agent) { "!" } else { "" }))
}

/// Writes one line per agent and round. A response's text follows if the agent generated it and its answer
/// differs from that agent's answer in the previous round. `attempt` is 0, or the index of a retry.
pub fn write_rounds(
    out: &mut impl Write,
    transcript: &Transcript,
    attempt: usize,
    corrupt_agents: &[usize],
) -> io::Result<()> {
    // Per agent, the index in `transcript.responses` of its response in the previous round.
    let mut previous_indices: Option<&[usize]> = None;
    for (round_index, round) in transcript.rounds.iter().enumerate() {
        let prefix = if attempt > 0 { format!("Retry {attempt}, round") } else { "Round".into() };
        writeln!(
            out,
            "\n{} {}",
            style(format!("{prefix} {round_index}.")).bold(),
            sanitize_text(&round.note)
        )?;
        for (agent, &response_index) in round.response_indices.iter().enumerate() {
            let (response, previous) = (
                &transcript.responses[response_index],
                previous_indices.map(|indices| &transcript.responses[indices[agent]]),
            );
            let has_changed = previous.is_none_or(|previous| previous.answer != response.answer);
            let mut line = match previous.filter(|_| has_changed) {
                Some(previous) => format!("{} → {}", format_answer(previous), format_answer(response)),
                None => format_answer(response).to_owned(),
            };
            if response.agent != agent {
                line += &format!(", from agent {}", response.agent);
            }
            if let Some(confidence) = response.signals.confidence {
                line += &format!("  confidence {confidence:.2}");
            }
            if let Some(scores) = round.scores.get(agent) {
                let formatted =
                    scores.iter().map(|score| score.map_or("   -".into(), |score| format!("{score:.2}")));
                line += &format!("  rates the agents {}", Vec::from_iter(formatted).join(" "));
            }
            writeln!(out, "{} {}", format_agent_tag(agent, corrupt_agents), sanitize_text(&line))?;
            if has_changed && response.agent == agent {
                for line in sanitize_text(&response.text).lines() {
                    writeln!(out, "    {}", get_agent_style(agent).apply_to(line))?;
                }
            }
        }
        previous_indices = Some(&round.response_indices);
    }
    Ok(())
}

fn format_answer(response: &AgentResponse) -> &str {
    response.answer.as_deref().unwrap_or("no answer")
}
