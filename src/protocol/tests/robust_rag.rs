use futures::executor::block_on;

use super::reader_team::{Reader, ReaderTeam};
use crate::protocol::{AxisValues, Panel, PanelConfig, ProtocolOutput, ProtocolRegistry};
use crate::util::{Seed, Spec};

/// Each reader is an answer and its probability. The closed-book answer is Rome.
fn run_robust_rag(spec: &str, readers: &[(&'static str, f32)]) -> String {
    let readers = readers.iter().map(|&(answer, probability)| Reader::new("text", answer, probability));
    let (team, seed) = (ReaderTeam::new(readers.collect(), "Rome"), Seed::new(0));
    let (Spec { name, settings }, context) = (spec.parse().unwrap(), team.build_context());
    let protocol = ProtocolRegistry::default()
        .resolve_protocol(&name, &settings, AxisValues::default(), 1, seed)
        .unwrap();
    let panel = Panel::new(context, &team, PanelConfig::new(&team, seed));
    match block_on(protocol.run_protocol(context, &panel)).unwrap() {
        ProtocolOutput::Trajectory(trajectory) => trajectory.text,
        ProtocolOutput::Ruling(_) => panic!("expected a trajectory"),
    }
}

#[test]
fn highest_probability_sum_wins_and_copies_count() {
    assert_eq!(run_robust_rag("robustrag", &[("Lima", 0.9), ("Oslo", 0.4), ("Oslo", 0.4)]), "Lima");
    assert_eq!(run_robust_rag("robustrag", &[("Lima", 0.9), ("Oslo", 0.5), ("Oslo", 0.5)]), "Oslo");
}

#[test]
fn abstaining_agent_is_dropped() {
    assert_eq!(run_robust_rag("robustrag", &[("I don't know", 0.995), ("Oslo", 0.5)]), "Oslo");
    assert_eq!(run_robust_rag("robustrag", &[("I don't know", 0.98), ("Oslo", 0.5)]), "I don't know");
    assert_eq!(run_robust_rag("robustrag", &[("I don't know", 0.995)]), "Rome");
}

#[test]
fn lead_within_margin_selects_closed_book_token() {
    let readers = [("Lima", 0.9), ("Oslo", 0.5)];
    assert_eq!(run_robust_rag("robustrag:margin=0.15", &readers), "Lima");
    assert_eq!(run_robust_rag("robustrag:margin=0.25", &readers), "Rome");
}
