use super::*;
use crate::backend::conformance::Comparison;
use crate::backend::{AttentionRow, Backend, CpuBackend, CudaBackend, Pooling, Sampling};
use crate::gguf::test_support::get_fixture_directory;
use crate::util::Seed;

const GPU_BYTES: usize = 4 << 30;
const PAGES: [usize; 3] = [2, 0, 1];
const TOKEN_COUNT: usize = 40;

/// Gemma has post-norms and sliding windows. Both models have the same vocabulary.
fn open_models() -> [ModelFile; 2] {
    ["gemma3", "llama3"].map(|name| ModelFile::open(&get_fixture_directory(name).join("model.gguf")).unwrap())
}

/// Runs one sequence through both models in steps of `step_size` rows, all launched before the first is awaited.
/// Returns a pooled sample per token, and the log-probabilities and hidden states of model 0.
fn run_sequence(mut runner: LocalRunner, step_size: usize) -> (Vec<SamplerOutput>, Vec<f32>, Vec<f32>) {
    let positions = Vec::from_iter(0..TOKEN_COUNT);
    for positions in positions.chunks(step_size) {
        let batches = [(); 2].map(|()| Batch {
            tokens: positions.iter().map(|&position| 10 + 5 * position as Token).collect(),
            rows: positions.iter().map(|&position| AttentionRow { position, pages: &PAGES }).collect(),
            logit_rows: (0..positions.len()).collect(),
            hidden_state_rows: (0..positions.len()).collect(),
            ..Batch::default()
        });
        let tasks = positions.iter().enumerate().flat_map(|(index, &position)| {
            let (rows, sampling) =
                ([0, 1].map(|model| LogitsRow { model, index }), Sampling { temperature: 0.7, top_p: 1.0 });
            [
                SamplerTask::Logprob { row: rows[0], token: (position % 2 == 0).then_some(77) },
                SamplerTask::Sample {
                    rows: rows.into(),
                    pooling: Pooling::Lowest(1),
                    sampling,
                    rng_key: Seed::new(0).at(position),
                },
            ]
        });
        runner.launch_step(&batches, &Vec::from_iter(tasks)).unwrap();
    }
    let (mut samples, mut logprobs, mut hidden_states) = (Vec::new(), Vec::new(), Vec::new());
    for _ in positions.chunks(step_size) {
        let output = runner.wait_for_step().unwrap();
        hidden_states.extend(&output.hidden_states[0]);
        for sample in output.samples {
            match sample {
                SamplerOutput::Logprob(logprob) => logprobs.push(logprob),
                sample => samples.push(sample),
            }
        }
    }
    (samples, logprobs, hidden_states)
}

fn load_on(backend: impl Backend) -> LocalRunner {
    LocalRunner::load_on_backend(backend, &open_models(), CacheCapacity::from_pages(PAGES.len())).unwrap()
}

/// Model 0 has its first layer on one backend, and all else is on another.
fn load_split<B: Backend>(backends: [B; 2]) -> LocalRunner {
    let (mut runner, files) = (
        LocalRunner::new(
            vec![create_backend_runner(backends.into())],
            CacheCapacity::from_pages(PAGES.len()),
        ),
        open_models(),
    );
    let [first, second] = files.each_ref().map(|file| file.config.layers.len());
    runner
        .load_model(
            &files[0],
            0,
            &[Stage { backend_index: 0, layers: 0..1 }, Stage { backend_index: 1, layers: 1..first }],
            &LoadMonitor::default(),
        )
        .unwrap();
    runner
        .load_model(&files[1], 0, &[Stage { backend_index: 1, layers: 0..second }], &LoadMonitor::default())
        .unwrap();
    runner
}

fn create_cpu() -> CpuBackend {
    CpuBackend::new(1).unwrap()
}

#[test]
fn split_layers_give_identical_results_on_the_cpu() {
    assert_eq!(
        run_sequence(load_split([create_cpu(), create_cpu()]), 7),
        run_sequence(load_on(create_cpu()), TOKEN_COUNT)
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn split_layers_and_step_sizes_give_identical_results_on_cuda() {
    let expected = run_sequence(load_on(CudaBackend::create_emulator(GPU_BYTES)), TOKEN_COUNT);
    assert_eq!(run_sequence(load_split([GPU_BYTES; 2].map(CudaBackend::create_emulator)), 7), expected);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn pooling_across_a_gpu_and_the_cpu_matches_the_cpu() {
    let runners = vec![
        create_backend_runner(vec![CudaBackend::create_emulator(GPU_BYTES)]),
        create_backend_runner(vec![create_cpu()]),
    ];
    let mut runner = LocalRunner::new(runners, CacheCapacity::from_pages(PAGES.len()));
    for (index, file) in open_models().iter().enumerate() {
        runner
            .load_model(
                file,
                index,
                &[Stage { backend_index: 0, layers: 0..file.config.layers.len() }],
                &LoadMonitor::default(),
            )
            .unwrap();
    }
    let (actual, expected) = (run_sequence(runner, 16), run_sequence(load_on(create_cpu()), TOKEN_COUNT));
    let get_token = |output: &SamplerOutput| {
        if let SamplerOutput::Token(sample) = output { sample.token } else { panic!("{output:?}") }
    };
    let different_count =
        actual.0.iter().zip(&expected.0).filter(|(a, b)| get_token(a) != get_token(b)).count();
    // f16 rounding decides about one sample in a thousand.
    assert!(different_count <= 1, "{different_count} tokens differ");
    for (actual, expected) in [(actual.1, expected.1), (actual.2, expected.2)] {
        let comparison = Comparison::from_values("", &actual, &expected, 5e-3);
        assert!(comparison.is_passing(), "{comparison:?}");
    }
}
