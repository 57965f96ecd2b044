//! Device selection, and `rrmaj check`.

use serde_json::Value;

use crate::support::{SMALL_RUN, Sandbox, assert_contains_all};

fn read_recorded_device(sandbox: &Sandbox, run_directory: &str) -> Value {
    sandbox.read_json(&format!("{run_directory}/run.json"))["settings"]["device"].clone()
}

#[test]
fn check_passes_on_the_cpu() {
    let report = Sandbox::new().run_command("check --device cpu --threads 1").stdout;
    let rows = [
        "matrix product, Q4K",
        "attention",
        "batch invariance",
        "experts, Q4K",
        "delta rule",
        "dense: decoder log-probabilities",
        "experts: decoder log-probabilities",
        "hybrid: decoder log-probabilities",
        "dense: same tokens after a resume",
        "experts: same tokens after a resume",
        "hybrid: same tokens after a resume",
    ];
    assert_contains_all(&report, &rows);
    assert_contains_all(&report, &["not a GPU", "tokens/s", "Every check passed"]);
}

#[test]
fn run_records_the_device_kind_of_a_team_file() {
    let sandbox = Sandbox::new();
    sandbox.write_file("team.toml", "[[agent]]\ndevice = 'cpu'\n[[agent]]\n");
    sandbox.run_command(&format!("sweep {SMALL_RUN} --team team.toml --corrupt 0 --limit 1 -k 5 -o run"));
    assert_eq!(read_recorded_device(&sandbox, "run"), "cpu");
}

#[test]
fn one_model_on_two_devices_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.write_file("team.toml", "[[agent]]\ndevice = 'cpu'\n[[agent]]\ndevice = 'auto'\n");
    sandbox
        .assert_input_error(&format!("ask 1+1 {SMALL_RUN} --team team.toml"), &["tiny.gguf", "cpu", "auto"]);
}

#[test]
fn invalid_device_name_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.write_file("team.toml", "[[agent]]\ndevice = 'cuda:x'\n");
    sandbox.assert_input_error(&format!("ask 1+1 {SMALL_RUN} --team team.toml"), &["team.toml", "cuda:N"]);
}

#[cfg(not(feature = "cuda"))]
#[test]
fn build_without_cuda_rejects_a_gpu() {
    let sandbox = Sandbox::new();
    sandbox.write_file("team.toml", "[[agent]]\ndevice = 'cuda:1'\n");
    for arguments in
        ["check --device cuda", "ask 1+1 --device cuda:1", "sweep -o run --team team.toml --corrupt 0"]
    {
        sandbox.assert_input_error(arguments, &["feature \"cuda\"", "--device"]);
    }
    assert!(!sandbox.get_path("run").exists());
}

/// With mocks of NVIDIA's libraries, which need a C compiler.
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod with_cuda {
    use std::process::Command;

    use super::*;
    use crate::support::{assert_exit_code, assert_success, get_fixture_path};

    const USABLE_GPU: [&str; 4] =
        ["INIT_STATUS=0", "DRIVER_VERSION=13000", "CAPABILITY_DIGIT=8", "NVRTC_MAJOR=13"];

    /// A sweep that finds the mocks first. `definition` overrides one of [`USABLE_GPU`]; without it, libcuda cannot be loaded.
    fn build_sweep(sandbox: &Sandbox, definition: Option<&str>, device: &str) -> Command {
        sandbox.write_file("libcuda.so.1", "");
        sandbox.write_file("libcuda.so", "");
        if let Some(definition) = definition {
            let mut compiler = Command::new("cc");
            compiler
                .args(USABLE_GPU.into_iter().chain([definition]).map(|definition| format!("-D{definition}")));
            compiler.args(["-w", "-shared", "-fPIC", "-o"]).arg(sandbox.get_path("libcuda.so"));
            assert_success(compiler.arg(get_fixture_path("driver.c")));
            for name in ["libnvrtc.so", "libcublasLt.so"] {
                std::fs::copy(sandbox.get_path("libcuda.so"), sandbox.get_path(name)).unwrap();
            }
        }
        let mut command = sandbox
            .build_command(&format!("sweep {SMALL_RUN} --limit 1 -k 5 --corrupt 0 --device {device} -o run"));
        command.env("LD_LIBRARY_PATH", sandbox.get_path(""));
        command
    }

    #[test]
    fn unusable_gpu_is_rejected_with_its_cause() {
        for (definition, device, expected) in [
            (None, "cuda", ["libcuda", "nvidia-smi"]),
            (Some("INIT_STATUS=803"), "cuda", ["SYSTEM_DRIVER_MISMATCH", "nvidia-smi"]),
            (Some("INIT_STATUS=100"), "cuda", ["0 GPU(s)", "CUDA_VISIBLE_DEVICES"]),
            (Some("INIT_STATUS=0"), "cuda:1", ["cuda:1", "1 GPU(s)"]),
            (Some("DRIVER_VERSION=11020"), "cuda", ["CUDA 11.2", "12.0"]),
            (Some("DRIVER_VERSION=12040"), "cuda", ["CUDA 12.4", "13.0"]),
            (Some("CAPABILITY_DIGIT=7"), "cuda", ["sm_77", "sm_80"]),
            (Some("NVRTC_MAJOR=11"), "cuda", ["libnvrtc", "LD_LIBRARY_PATH"]),
        ] {
            let sandbox = Sandbox::new();
            assert_contains_all(
                &assert_exit_code(&mut build_sweep(&sandbox, definition, device), 2).stderr,
                &expected,
            );
            assert!(!sandbox.get_path("run").exists());
        }
    }

    #[test]
    fn cpu_runs_without_a_driver_and_auto_gives_the_cause() {
        for device in ["cpu", "auto"] {
            let sandbox = Sandbox::new();
            let message = assert_success(&mut build_sweep(&sandbox, None, device)).stderr;
            assert_eq!(message.contains("libcuda"), device == "auto", "{message}");
            assert_eq!(read_recorded_device(&sandbox, "run"), "cpu");
        }
    }
}
