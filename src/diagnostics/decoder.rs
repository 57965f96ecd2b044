//! Checks a whole decoder through the engine.

use std::ops::ControlFlow;

use futures::future::try_join;

use super::Comparison;
use super::workload::{RandomTeam, generate_tokens};
use crate::backend::{Device, cuda};
use crate::config::Machine;
use crate::engine::{EngineConfig, ModelClient, Sequence};
use crate::error::Error;
use crate::eval::{MemoryPlan, Placement};

/// A GPU rounds the input of each of 9 products to f16, by up to 4.9e-4.
const FLOAT_TOLERANCE: f64 = 5e-3;
/// The CPU rounds the input of each of those products to 8 bits, by 0.4% to 0.8%.
const QUANTIZED_TOLERANCE: f64 = 0.05;
const PROMPT_TOKENS: usize = 21;

/// What the engine returns for one sequence.
#[derive(PartialEq)]
struct SequenceOutput {
    logprobs: Vec<f32>,
    hidden_state: Vec<f32>,
}

fn plan_small_cache(team: &RandomTeam, machine: Machine) -> Result<MemoryPlan, Error> {
    Machine { cache_mb: Some(16), ..machine }.plan_memory(&team.setup, &[64, 64])
}

/// Scores two texts together, two tokens per request. They share a prompt, so they fork inside a page. The first text
/// is always the same, and `seed` selects the second.
fn score_texts(
    team: &RandomTeam,
    machine: Machine,
    plan: &MemoryPlan,
    seed: usize,
) -> Result<(SequenceOutput, SequenceOutput), Error> {
    let (engine, prompt) =
        (machine.load_engine(&team.setup, plan, EngineConfig::SWEEP)?, generate_tokens(0, PROMPT_TOKENS));
    let score_both = async {
        let group = engine.open_group(0, 0).await;
        let score_text = async |index, seed| {
            let (client, text, mut logprobs) =
                (group.create_client(index), generate_tokens(seed, 30), Vec::new());
            let get_prefix = |len| Sequence { model: 0, prompt: &prompt, completion: &text[..len] };
            for (tokens, start) in text.chunks(2).zip((0..).step_by(2)) {
                logprobs.extend(client.compute_logprobs(get_prefix(start), tokens, false).await?);
            }
            let hidden_state = client.compute_mean_hidden_state(get_prefix(0), &text).await?;
            Ok(SequenceOutput { logprobs, hidden_state })
        };
        try_join(score_text(0, 1), score_text(1, seed)).await
    };
    engine.block_on(score_both, || ControlFlow::Continue(()))?
}

pub fn compare_with_cpu(team: &RandomTeam, machine: Machine) -> Result<[Comparison; 2], Error> {
    let score_on =
        |machine| Ok::<_, Error>(score_texts(team, machine, &plan_small_cache(team, machine)?, 2)?.1);
    let (actual, expected) =
        (score_on(machine)?, score_on(Machine { device: Device::Cpu, threads: Some(1), ..machine })?);
    let weight_type = team.model.weight_type;
    let tolerance = if weight_type.is_quantized() { QUANTIZED_TOLERANCE } else { FLOAT_TOLERANCE };
    Ok([
        Comparison::from_values(
            format!("decoder log-probabilities, {weight_type:?}"),
            &actual.logprobs,
            &expected.logprobs,
            tolerance,
        ),
        Comparison::from_values(
            format!("decoder hidden states, {weight_type:?}"),
            &actual.hidden_state,
            &expected.hidden_state,
            tolerance,
        ),
    ])
}

pub fn check_invariance(team: &RandomTeam, machine: Machine) -> Result<Vec<Comparison>, Error> {
    let plan = plan_small_cache(team, machine)?;
    let (expected, beside_other) =
        (score_texts(team, machine, &plan, 2)?, score_texts(team, machine, &plan, 3)?);
    let is_isolated = [beside_other.0 == expected.0, beside_other.1 != expected.1];
    let mut comparisons =
        vec![Comparison::from_conditions("same bits beside a different sequence", is_isolated)];

    if let Device::Cuda(ordinal) = machine.device {
        // The next GPU if it can run the same kernels with the same bits, else two stages on this one.
        let get_fingerprint = |ordinal| cuda::get_fingerprint(ordinal, &team.setup.models.files[0].kernels);
        let has_peer = get_fingerprint(ordinal + 1).ok() == Some(get_fingerprint(ordinal)?);
        let second = Device::Cuda(ordinal + usize::from(has_peer));
        let stages = vec![
            Placement { device: machine.device, layers: 0..1 },
            Placement { device: second, layers: 1..team.model.layer_count },
        ];
        let split = score_texts(team, machine, &MemoryPlan { placements: vec![stages], ..plan }, 2)?;
        comparisons.push(Comparison::from_conditions(
            format!("same bits with layers on {} and {second}", machine.device),
            [split == expected],
        ));
    }
    Ok(comparisons)
}
