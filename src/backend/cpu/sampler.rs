//! The CPU sampler: pooling of several sequences' logits, temperature and top-p.

use std::cell::RefCell;

use super::Isa;
use super::softmax::{compute_l1_distance, exponentiate_scores, find_max, sample_gumbel_max};
use crate::backend::{Pooling, SampledToken, Sampling};
use crate::util::Seed;

/// A thread's buffers, each of `vocab_size` values.
#[derive(Default)]
struct SamplerScratch {
    scores: Vec<f32>,
    temporary: Vec<f32>,
    pooled: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<SamplerScratch> = RefCell::default();
}

/// Samples one token from `logits`, which has one row per sequence. Returns `None` if the logits define no
/// distribution, as with NaN.
pub fn sample_token(
    isa: Isa,
    logits: &[&[f32]],
    pooling: Pooling,
    sampling: Sampling,
    rng_key: Seed,
) -> Option<SampledToken> {
    SCRATCH.with_borrow_mut(|SamplerScratch { scores, temporary, pooled }| {
        let mut dissent = Vec::new();
        if let [single_row] = logits {
            (*single_row).clone_into(scores);
        } else {
            let normalizers =
                logits.iter().map(|row| compute_softmax(isa, row, temporary)).collect::<Option<Vec<_>>>()?;
            pool_logits(logits, &normalizers, pooling, scores, temporary);
            compute_softmax(isa, scores, pooled)?;
            for row in logits {
                compute_softmax(isa, row, temporary)?;
                // The total variation distance is half the L1 distance; the unit is percent.
                dissent.push((50.0 * compute_l1_distance(isa, pooled, temporary)).round() as u8);
            }
        }
        Some(SampledToken { token: select_token(isa, scores, sampling, rng_key, temporary)? as u32, dissent })
    })
}

/// Returns the log-probability that the next token is one of `tokens`, or `None` if `logits` define no
/// distribution.
pub fn compute_logprob(isa: Isa, logits: &[f32], tokens: &[u32]) -> Option<f32> {
    SCRATCH.with_borrow_mut(|SamplerScratch { temporary, .. }| {
        let selected_logits: Vec<f32> = tokens.iter().map(|&token| logits[token as usize]).collect();
        Some(compute_softmax(isa, &selected_logits, temporary)? - compute_softmax(isa, logits, temporary)?)
    })
}

/// Writes the softmax of `logits` to `probabilities`, and returns the log-sum-exp of `logits` if it is
/// finite.
fn compute_softmax(isa: Isa, logits: &[f32], probabilities: &mut Vec<f32>) -> Option<f32> {
    logits.clone_into(probabilities);
    let max_score = find_max(isa, logits);
    let weight_sum = exponentiate_scores(isa, probabilities, max_score, 1.0);
    let inverse_sum = 1.0 / weight_sum;
    probabilities.iter_mut().for_each(|weight| *weight *= inverse_sum);
    weight_sum.is_finite().then(|| max_score + libm::logf(weight_sum))
}

/// Writes each token's pooled log-probability, up to a constant, to `scores`. `normalizers` contains the
/// log-sum-exp of each row of `logits`; `candidates` is scratch space.
fn pool_logits(
    logits: &[&[f32]],
    normalizers: &[f32],
    pooling: Pooling,
    scores: &mut Vec<f32>,
    candidates: &mut Vec<f32>,
) {
    let vocab_size = logits[0].len();
    scores.clear();
    match pooling {
        Pooling::GeometricMean => {
            let row_weight = 1.0 / logits.len() as f32;
            scores.resize(vocab_size, 0.0);
            for row in logits {
                scores.iter_mut().zip(*row).for_each(|(score, logit)| *score += logit * row_weight);
            }
        }
        Pooling::Lowest(rank) => {
            // A partial insertion sort, vectorized over tokens. `scores` has `rank` rows: the last contains
            // each token's lowest log-probability so far, and the first its `rank`-th lowest.
            scores.resize(rank.clamp(1, logits.len()) * vocab_size, f32::INFINITY);
            for (row, normalizer) in logits.iter().zip(normalizers) {
                candidates.clear();
                candidates.extend(row.iter().map(|logit| logit - normalizer));
                for lowest in scores.chunks_exact_mut(vocab_size).rev() {
                    for (lowest, candidates) in lowest.iter_mut().zip(candidates.iter_mut()) {
                        (*lowest, *candidates) = (lowest.min(*candidates), lowest.max(*candidates));
                    }
                }
            }
            scores.truncate(vocab_size);
        }
    }
}

/// Applies temperature and top-p to `scores` in place, and samples an index. `sorted_weights` is scratch
/// space.
fn select_token(
    isa: Isa,
    scores: &mut [f32],
    sampling: Sampling,
    rng_key: Seed,
    sorted_weights: &mut Vec<f32>,
) -> Option<usize> {
    let max_score = find_max(isa, scores);
    if sampling.is_greedy() {
        return scores.iter().position(|&score| score == max_score && score.is_finite());
    }
    let weight_sum = exponentiate_scores(isa, scores, max_score, 1.0 / sampling.temperature);
    if !weight_sum.is_finite() {
        return None;
    }
    if sampling.top_p < 1.0 {
        // The weights below this bound sum to less than the mass that top-p removes, so they need no sorting.
        let negligible_weight = (1.0 - sampling.top_p) * weight_sum / scores.len() as f32;
        sorted_weights.clear();
        sorted_weights.extend(scores.iter().filter(|&&weight| weight >= negligible_weight.min(1.0)));
        sorted_weights.sort_unstable_by(|a, b| b.total_cmp(a));
        let mut cumulative_mass = 0.0;
        let last_kept = sorted_weights.iter().find(|&&weight| {
            cumulative_mass += f64::from(weight);
            cumulative_mass >= f64::from(sampling.top_p * weight_sum)
        });
        let min_weight = last_kept.copied().unwrap_or(negligible_weight);
        scores.iter_mut().for_each(|weight| *weight = if *weight < min_weight { 0.0 } else { *weight });
    }
    Some(sample_gumbel_max(isa, scores, rng_key.bits()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNMODIFIED: Sampling = Sampling { temperature: 1.0, top_p: 1.0 };

    fn sample_from_probabilities(
        rows: &[[f32; 3]],
        pooling: Pooling,
        sampling: Sampling,
        index: usize,
    ) -> Option<SampledToken> {
        // Each row is shifted by a different constant, which must not affect the result.
        let logits: Vec<_> = rows
            .iter()
            .zip(1_u8..)
            .map(|(row, shift)| row.map(|probability| probability.ln() + f32::from(shift)))
            .collect();
        let logits: Vec<&[f32]> = logits.iter().map(|row| &row[..]).collect();
        sample_token(Isa::available()[0], &logits, pooling, sampling, Seed::new(1).at(index))
    }

    fn assert_sample_frequencies(rows: &[[f32; 3]], pooling: Pooling, sampling: Sampling, weights: [f32; 3]) {
        const SAMPLE_COUNT: u16 = 8000;
        let mut counts = [0.0; 3];
        (0..usize::from(SAMPLE_COUNT)).for_each(|index| {
            counts[sample_from_probabilities(rows, pooling, sampling, index).unwrap().token as usize] += 1.0
        });
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = f32::from(SAMPLE_COUNT) * weight / weights.iter().sum::<f32>();
            // Four standard deviations of a Poisson count.
            assert!(
                (count - expected).abs() <= 4.0 * expected.sqrt(),
                "got counts {counts:?} for weights {weights:?}"
            );
        }
    }

    #[test]
    fn temperature_scales_distribution() {
        let (row, min) = ([[0.2, 0.5, 0.3]], Pooling::Lowest(1));
        assert_sample_frequencies(&row, min, UNMODIFIED, row[0]);
        assert_sample_frequencies(&row, min, Sampling { temperature: 0.5, ..UNMODIFIED }, [0.04, 0.25, 0.09]);
        assert_sample_frequencies(&row, min, Sampling { temperature: 0.0, ..UNMODIFIED }, [0.0, 1.0, 0.0]);
    }

    #[test]
    fn top_p_truncates_distribution() {
        let (row, min) = ([[0.2, 0.5, 0.3]], Pooling::Lowest(1));
        assert_sample_frequencies(&row, min, Sampling { top_p: 0.7, ..UNMODIFIED }, [0.0, 0.5, 0.3]);
        assert_sample_frequencies(&row, min, Sampling { top_p: 1e-9, ..UNMODIFIED }, [0.0, 1.0, 0.0]);
    }

    #[test]
    fn pooling_rules_match_definitions() {
        let rows = [[0.1, 0.6, 0.3], [0.7, 0.1, 0.2], [0.4, 0.2, 0.4]];
        assert_sample_frequencies(&rows, Pooling::Lowest(1), UNMODIFIED, [0.1, 0.1, 0.2]);
        assert_sample_frequencies(&rows, Pooling::Lowest(2), UNMODIFIED, [0.4, 0.2, 0.3]);
        assert_sample_frequencies(&rows, Pooling::Lowest(9), UNMODIFIED, [0.7, 0.6, 0.4]);
        assert_sample_frequencies(
            &rows,
            Pooling::GeometricMean,
            UNMODIFIED,
            [0.028_f32, 0.012, 0.024].map(f32::cbrt),
        );
    }

    #[test]
    fn dissent_is_total_variation_distance_from_pooled_distribution() {
        let rows = [[0.1, 0.6, 0.3], [0.7, 0.1, 0.2], [0.4, 0.2, 0.4]];
        // The normalized minimum is (0.25, 0.25, 0.5).
        assert_eq!(
            sample_from_probabilities(&rows, Pooling::Lowest(1), UNMODIFIED, 0).unwrap().dissent,
            [35, 45, 15]
        );
    }

    #[test]
    fn nan_logits_yield_no_token() {
        for temperature in [0.0, 0.7] {
            assert_eq!(
                sample_from_probabilities(
                    &[[f32::NAN; 3]],
                    Pooling::Lowest(1),
                    Sampling { temperature, ..UNMODIFIED },
                    0
                ),
                None
            );
        }
    }
}
