//! Checks a backend's sampler against the host's, on the same logits.

use super::Comparison;
use super::random::{StoredMatrix, generate_floats};
use super::schedule::CAPACITY;
use crate::backend::{
    AttentionRow, Backend, Batch, DeviceError, Isa, LinearPart, LinearSpec, Pooling, SamplerOperation,
    SamplerOutput, SamplerRequest, Sampling,
};
use crate::gguf::WeightType;
use crate::util::Seed;

/// More than one GPU block's threads, and not a multiple of them.
const VOCAB_SIZE: usize = 1500;
/// The logits that follow the real tokens in a padded vocabulary.
const PADDING_LOGITS: usize = 36;
/// Two orders of an f32 sum, or two exponential functions, differ by a hundredth of this.
const LOGPROB_TOLERANCE: f64 = 1e-4;

/// Returns the comparisons, and the log-probabilities that the backend computed.
pub fn check_sampler<B: Backend>(backend: &B, isa: Isa) -> Result<(Vec<Comparison>, Vec<f32>), DeviceError> {
    let mut logits =
        [0, 1, 2, 3, 4].map(|row| generate_floats(Seed::new(5).at(row), VOCAB_SIZE + PADDING_LOGITS, 6.0));
    // Row 0 has a tie for the maximum, an impossible token, and a padding logit above all others. Row 4 is NaN.
    for (token, logit) in [(700, 7.0), (190, 7.0), (3, f32::NEG_INFINITY), (VOCAB_SIZE, 99.0)] {
        logits[0][token] = logit;
    }
    logits[4].fill(f32::NAN);
    let buffers = logits.iter().map(|row| load_logits(backend, row)).collect::<Result<Vec<_>, _>>()?;
    let run_requests = |requests: &[SamplerRequest<usize>]| {
        let on_device =
            Vec::from_iter(requests.iter().map(|request| request.map_rows(|&row| (&buffers[row], 0))));
        let expected =
            requests.iter().map(|request| request.map_rows(|&row| &logits[row]).compute_on_host(isa));
        Ok::<_, DeviceError>((backend.launch_sampler(&on_device)?()?, Vec::from_iter(expected)))
    };

    let mut comparisons = Vec::new();
    let row_sets: [(&str, &[&[usize]]); 2] =
        [("sampling", &[&[0], &[1], &[4]]), ("pooled sampling", &[&[2, 0], &[1], &[1, 3, 1, 2], &[1, 4]])];
    for (name, row_sets) in row_sets {
        let (actual, expected) = run_requests(&build_sample_requests(row_sets))?;
        let matches = (0..expected.len())
            .map(|index| actual.get(index).is_some_and(|actual| is_same_sample(actual, &expected[index])));
        comparisons.push(Comparison::from_conditions(name, matches));
    }

    let many_tokens = Vec::from_iter(4..1200);
    let requests =
        [(0, &[700][..]), (1, &[1499]), (3, &many_tokens), (0, &[3, 5]), (4, &[0])].map(|(row, tokens)| {
            SamplerRequest {
                rows: vec![row],
                vocab_size: VOCAB_SIZE,
                operation: SamplerOperation::Logprob { tokens },
            }
        });
    // 1 represents any other output, since no log-probability is positive.
    let get_logprob = |output| if let SamplerOutput::Logprob(logprob) = output { logprob } else { 1.0 };
    let (actual, expected) = run_requests(&requests)?;
    let [actual, expected] =
        [actual, expected].map(|outputs| Vec::from_iter(outputs.into_iter().map(get_logprob)));
    comparisons.push(Comparison::from_values("log-probabilities", &actual, &expected, LOGPROB_TOLERANCE));
    Ok((comparisons, actual))
}

fn build_sample_requests(row_sets: &[&[usize]]) -> Vec<SamplerRequest<'static, usize>> {
    let mut requests = Vec::new();
    for (temperature, top_p) in [(0.0, 1.0), (0.7, 1.0), (1.0, 0.3), (2.5, 0.6), (1.0, 1e-9)] {
        for pooling in [Pooling::Lowest(1), Pooling::Lowest(3), Pooling::GeometricMean] {
            for rows in row_sets {
                let (sampling, rng_key) = (Sampling { temperature, top_p }, Seed::new(0).at(requests.len()));
                requests.push(SamplerRequest {
                    rows: rows.to_vec(),
                    vocab_size: VOCAB_SIZE,
                    operation: SamplerOperation::Sample { pooling, sampling, rng_key },
                });
            }
        }
    }
    requests
}

/// A dissent may be rounded to the neighbouring percentage.
fn is_same_sample(actual: &SamplerOutput, expected: &SamplerOutput) -> bool {
    let (SamplerOutput::Token(actual), SamplerOutput::Token(expected)) = (actual, expected) else {
        return actual == expected;
    };
    (actual.token, actual.dissent.len()) == (expected.token, expected.dissent.len())
        && actual.dissent.iter().zip(&expected.dissent).all(|(a, b)| a.abs_diff(*b) <= 1)
}

/// A buffer whose row 0 is exactly `logits`: the output of a linear layer with that bias, for an input of zeros.
fn load_logits<B: Backend>(backend: &B, logits: &[f32]) -> Result<B::LinearOutput, DeviceError> {
    const WIDTH: usize = 16;
    let source = Box::new(StoredMatrix::generate(Seed::new(0), WeightType::F16, [logits.len(), WIDTH]));
    let linears = backend.load_linears(&[LinearSpec {
        experts: None,
        parts: vec![LinearPart { source, bias: Some(logits.into()) }],
        max_rows: 1,
    }])?;
    let (gains, mut residual) = (backend.load_vector(vec![0.0; WIDTH])?, backend.create_tensor(WIDTH)?);
    let (mut input, mut output) =
        (backend.create_linear_input(WIDTH)?, backend.create_linear_output(1, &[logits.len()])?);
    let batch =
        Batch { tokens: vec![0], rows: vec![AttentionRow { position: 0, pages: &[0] }], ..Batch::default() };
    backend.run_step(&mut backend.create_step_state(CAPACITY), &batch, |step| {
        backend.embed_tokens(step, &linears[0], 1.0, &mut residual)?;
        backend.add_and_normalize(step, &mut residual, None, Some(&gains), 1.0, &mut input)?;
        backend.apply_linear(step, &linears[0], &mut input, &mut output)
    })?;
    Ok(output)
}
