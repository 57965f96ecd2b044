//! Element-wise and normalization kernels, each for one row of activations.

use super::Isa;
use super::simd::{LANES, Simd, dispatch};
use crate::backend::{Activation, RopePairs};

/// Extends `remainder`, which has at most [`LANES`] values, to a full vector with `padding`.
#[inline(always)]
pub(super) fn pad_to_vector(remainder: &[f32], padding: f32) -> [f32; LANES] {
    let mut vector = [padding; LANES];
    vector[..remainder.len()].copy_from_slice(remainder);
    vector
}

pub fn add_in_place(isa: Isa, row: &mut [f32], other: &[f32]) {
    dispatch!(isa, |_simd| {
        for (value, other) in row.iter_mut().zip(other) {
            *value += other;
        }
    });
}

/// `row = (row + other × other_scale) × sum_scale`.
pub fn add_scaled(isa: Isa, row: &mut [f32], other: &[f32], other_scale: f32, sum_scale: f32) {
    dispatch!(isa, |_simd| {
        for (value, other) in row.iter_mut().zip(other) {
            *value = (*value + other * other_scale) * sum_scale;
        }
    });
}

/// `row[i] *= sigmoid(gates[i])`.
pub fn multiply_by_sigmoid(isa: Isa, row: &mut [f32], gates: &[f32]) {
    dispatch!(isa, |simd| {
        for (values, gates) in row.chunks_mut(LANES).zip(gates.chunks(LANES)) {
            let exponent = simd.mul(simd.load(&pad_to_vector(gates, 0.0)), simd.splat(-1.0));
            let gated = simd
                .div(simd.load(&pad_to_vector(values, 0.0)), simd.add(simd.splat(1.0), simd.exp(exponent)));
            values.copy_from_slice(&simd.to_array(gated)[..values.len()]);
        }
    });
}

/// `row[i] = limit × tanh(row[i] / limit)`.
pub fn apply_soft_cap(isa: Isa, row: &mut [f32], limit: f32) {
    dispatch!(isa, |simd| {
        let (vectors, remainder) = row.as_chunks_mut();
        let mut last_vector = pad_to_vector(remainder, 0.0);
        for vector in vectors.iter_mut().chain([&mut last_vector]) {
            // `tanh y = 1 - 2 / (1 + exp(2y))`.
            let divisor =
                simd.add(simd.splat(1.0), simd.exp(simd.mul(simd.load(vector), simd.splat(2.0 / limit))));
            *vector = simd.to_array(simd.add(simd.splat(limit), simd.div(simd.splat(-2.0 * limit), divisor)));
        }
        remainder.copy_from_slice(&last_vector[..remainder.len()]);
    });
}

/// RMSNorm in place: `row[i] *= weights[i] / sqrt(mean(row²) + epsilon)`.
pub fn rms_norm(isa: Isa, row: &mut [f32], weights: &[f32], epsilon: f32) {
    dispatch!(isa, |simd| {
        let (vectors, remainder) = row.as_chunks();
        let remainder = simd.load(&pad_to_vector(remainder, 0.0));
        let mut square_sums = simd.mul(remainder, remainder);
        for vector in vectors {
            square_sums = simd.mul_add(simd.load(vector), simd.load(vector), square_sums);
        }
        let scale = 1.0 / (simd.sum_lanes(square_sums) / row.len() as f32 + epsilon).sqrt();
        for (value, weight) in row.iter_mut().zip(weights) {
            *value = *value * scale * weight;
        }
    });
}

/// The gate of SwiGLU and GeGLU: `output[i] = activation(gates[i]) × ups[i]`.
pub fn apply_gated_activation(
    isa: Isa,
    activation: Activation,
    gates: &[f32],
    ups: &[f32],
    output: &mut [f32],
) {
    dispatch!(isa, |simd| {
        let ((gates, gate_remainder), (ups, up_remainder)) = (gates.as_chunks(), ups.as_chunks());
        let (output, output_remainder) = output.as_chunks_mut();
        for ((gate, up), output) in gates.iter().zip(ups).zip(output) {
            *output = compute_gated_vector(simd, activation, gate, up);
        }
        if !output_remainder.is_empty() {
            let gated = compute_gated_vector(
                simd,
                activation,
                &pad_to_vector(gate_remainder, 0.0),
                &pad_to_vector(up_remainder, 0.0),
            );
            output_remainder.copy_from_slice(&gated[..gate_remainder.len()]);
        }
    });
}

#[inline(always)]
fn compute_gated_vector<S: Simd>(
    simd: S,
    activation: Activation,
    gate: &[f32; LANES],
    up: &[f32; LANES],
) -> [f32; LANES] {
    // Every activation is `x × sigmoid(slope × x)`, because `(1 + tanh y) / 2 = sigmoid(2y)`. SiLU has slope
    // 1, and GELU's tanh approximation has `GELU_SLOPE × (1 + 0.044715 x²)` with `GELU_SLOPE = 2 sqrt(2 /
    // π)`.
    const GELU_SLOPE: f32 = 1.595_769_2;
    const CLAMP_LIMIT: f32 = 7.0;
    let (mut x, mut up) = (simd.load(gate), simd.load(up));
    let negative_slope = match activation {
        Activation::Silu => simd.splat(-1.0),
        Activation::ClampedSilu => {
            x = simd.min(simd.splat(CLAMP_LIMIT), x);
            up = simd.add(
                simd.max(simd.splat(-CLAMP_LIMIT), simd.min(simd.splat(CLAMP_LIMIT), up)),
                simd.splat(1.0),
            );
            simd.splat(-1.702)
        }
        Activation::Gelu => {
            simd.mul_add(simd.mul(x, x), simd.splat(-0.044_715 * GELU_SLOPE), simd.splat(-GELU_SLOPE))
        }
    };
    let divisor = simd.add(simd.splat(1.0), simd.exp(simd.mul(x, negative_slope)));
    simd.to_array(simd.mul(simd.div(x, divisor), up))
}

/// Applies RoPE in place to `heads`, which is `[head][head_size]`. `cosines` and `sines` have one entry per
/// rotated pair; the dimensions after those pairs are unchanged.
pub fn apply_rope(
    isa: Isa,
    pairs: RopePairs,
    heads: &mut [f32],
    head_size: usize,
    cosines: &[f32],
    sines: &[f32],
) {
    dispatch!(isa, |_simd| {
        for head in heads.chunks_exact_mut(head_size) {
            let angles = cosines.iter().zip(sines);
            match pairs {
                RopePairs::Interleaved => {
                    for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                    }
                }
                RopePairs::Halves => {
                    let (first, second) = head.split_at_mut(cosines.len());
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                    }
                }
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::test_support::{assert_close, generate_random_floats, run_on_every_isa};

    #[test]
    fn rms_norm_matches_reference() {
        for len in [1, 15, 16, 17, 100] {
            let (x, w) = (generate_random_floats(1, len, 12.0), generate_random_floats(2, len, 2.0));
            let iter_pairs = || x.iter().zip(&w).map(|(&x, &w)| (f64::from(x), f64::from(w)));

            let rms = (iter_pairs().map(|(x, _)| x * x).sum::<f64>() / len as f64 + 1e-5).sqrt();
            let actual = run_on_every_isa(|isa| {
                let mut row = x.clone();
                rms_norm(isa, &mut row, &w, 1e-5);
                row
            });
            assert_close(&actual, iter_pairs().map(|(x, w)| x / rms * w), 1e-5);
        }
    }

    #[test]
    fn gated_activations_match_reference() {
        for len in [1, 15, 16, 17, 100] {
            let (x, w) = (generate_random_floats(1, len, 12.0), generate_random_floats(2, len, 2.0));
            let iter_pairs = || x.iter().zip(&w).map(|(&x, &w)| (f64::from(x), f64::from(w)));

            let silu: fn(f64) -> f64 = |x| x / (1.0 + (-x).exp());
            let gelu = |x: f64| {
                0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            };
            for (activation, reference) in [(Activation::Silu, silu), (Activation::Gelu, gelu)] {
                let gated = run_on_every_isa(|isa| {
                    let mut output = vec![0.0; len];
                    apply_gated_activation(isa, activation, &x, &w, &mut output);
                    output
                });
                assert_close(&gated, iter_pairs().map(|(x, w)| reference(x) * w), 1e-5);
            }
        }
    }

    #[test]
    fn clamped_gate_limits_both_inputs() {
        let (gates, ups) = (generate_random_floats(1, 100, 12.0), generate_random_floats(2, 100, 12.0));
        let gated = run_on_every_isa(|isa| {
            let mut output = vec![0.0; gates.len()];
            apply_gated_activation(isa, Activation::ClampedSilu, &gates, &ups, &mut output);
            output
        });
        let expected = gates.iter().zip(&ups).map(|(&gate, &up)| {
            let gate = f64::from(gate).min(7.0);
            gate / (1.0 + (-1.702 * gate).exp()) * (f64::from(up).clamp(-7.0, 7.0) + 1.0)
        });
        assert_close(&gated, expected, 1e-4);
    }

    #[test]
    fn sigmoid_gate_matches_reference() {
        let (values, gates) = (generate_random_floats(1, 37, 2.0), generate_random_floats(2, 37, 12.0));
        let gated = run_on_every_isa(|isa| {
            let mut row = values.clone();
            multiply_by_sigmoid(isa, &mut row, &gates);
            row
        });
        let expected = values
            .iter()
            .zip(&gates)
            .map(|(&value, &gate)| f64::from(value) / (1.0 + f64::from(-gate).exp()));
        assert_close(&gated, expected, 1e-5);
    }

    #[test]
    fn soft_cap_matches_reference() {
        let logits = [generate_random_floats(1, 35, 100.0), vec![1e9, -1e9]].concat();
        let capped = run_on_every_isa(|isa| {
            let mut row = logits.clone();
            apply_soft_cap(isa, &mut row, 30.0);
            row
        });
        assert_close(&capped, logits.iter().map(|&logit| 30.0 * (f64::from(logit) / 30.0).tanh()), 2e-5);
    }

    #[test]
    fn rope_rotates_only_leading_pairs() {
        let rotate_head = |pairs| {
            run_on_every_isa(|isa| {
                let mut head = vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
                apply_rope(isa, pairs, &mut head, 6, &[0.0, 1.0], &[1.0, 0.0]);
                head
            })
        };
        assert_eq!(rotate_head(RopePairs::Interleaved), [-2.0, 1.0, 3.0, 4.0, 5.0, 6.0]);
        assert_eq!(rotate_head(RopePairs::Halves), [-3.0, 2.0, 1.0, 4.0, 5.0, 6.0]);
    }
}
