//! `rrmaj check`.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use clap::Args;

use super::machine_args::MachineArgs;
use crate::backend::{Device, DeviceError};
use crate::diagnostics::{Comparison, DeviceCheck, Measurement};
use crate::error::Error;
use crate::gguf::WeightType;
use crate::util::sanitize_text;

const SANITIZER: &str = "compute-sanitizer";
/// Each tool with the flag of the checks that it runs. racecheck reports hazards inside cuBLASLt, and crashes if a name
/// filter excludes those kernels, so the race and barrier checks do not launch them.
const SANITIZER_RUNS: [(&str, &str); 3] = [
    ("memcheck", "--operations-only"),
    ("racecheck", "--own-kernels-only"),
    ("synccheck", "--own-kernels-only"),
];
/// Of a failed run; enough to name the first kernels at fault.
const MAX_SANITIZER_LINES: usize = 12;

#[derive(Args)]
pub struct Check {
    /// Only check results. On a GPU the benchmark takes minutes, and writes a temporary model of 9 GB
    #[arg(long)]
    no_benchmark: bool,
    /// Only run each kernel, as under compute-sanitizer
    #[arg(long, hide = true)]
    operations_only: bool,
    /// Only run a sample of those checks, without cuBLASLt
    #[arg(long, hide = true)]
    own_kernels_only: bool,
    #[command(flatten)]
    machine: MachineArgs,
}

/// The result table, which is printed row by row.
#[derive(Default)]
struct CheckTable {
    failure_count: usize,
}

impl CheckTable {
    fn write_row(&mut self, status: &str, name: &str, result: &str) -> io::Result<()> {
        writeln!(io::stdout(), "{status:<8}  {name:<66}  {result}")
    }

    fn write_verdict(&mut self, is_passing: bool, name: &str, result: &str) -> io::Result<()> {
        self.failure_count += usize::from(!is_passing);
        self.write_row(if is_passing { "ok" } else { "FAILED" }, name, result)
    }

    fn write_comparisons(&mut self, comparisons: &[Comparison]) -> io::Result<()> {
        comparisons.iter().try_for_each(|comparison @ Comparison { name, error, tolerance }| {
            self.write_verdict(
                comparison.is_passing(),
                name,
                &format!("error {error:.1e}, tolerance {tolerance:.0e}"),
            )
        })
    }

    fn write_measurements(&mut self, measurements: &[Measurement]) -> io::Result<()> {
        measurements.iter().try_for_each(|Measurement { name, value, unit }| {
            self.write_row("measured", name, &format!("{value:.0} {unit}"))
        })
    }

    fn ensure_no_failure(&self) -> Result<(), DeviceError> {
        match self.failure_count {
            0 => Ok(()),
            count => Err(DeviceError::Failed(format!(
                "{count} check(s) failed, so its results cannot be trusted; change `device`"
            ))),
        }
    }
}

impl Check {
    pub fn run(self) -> Result<(), Error> {
        let (check, mut table) = (DeviceCheck::new(self.machine.build_machine()?)?, CheckTable::default());
        writeln!(io::stdout(), "Device: {}\n", sanitize_text(&check.describe_device()?))?;
        table.write_row("Status", "Check", "Result")?;
        if self.operations_only || self.own_kernels_only {
            let comparisons =
                if self.own_kernels_only { check.check_own_kernels() } else { check.check_operations() };
            table.write_comparisons(&comparisons?)?;
            return Ok(table.ensure_no_failure()?);
        }
        match check.time_self_check() {
            Ok(measurement) => table.write_measurements(measurement.as_slice())?,
            // The operations below show every failure, of which this is only the first.
            Err(Error::Device(DeviceError::SelfCheckFailed { operation, .. })) => {
                table.write_verdict(false, "self-check", &operation)?
            }
            Err(error) => return Err(error),
        }
        table.write_comparisons(&check.check_operations()?)?;
        table.ensure_no_failure()?;
        table.write_comparisons(&check.check_decoder()?)?;
        table.write_comparisons(&check.check_determinism()?)?;
        if let device @ Device::Cuda(_) = check.get_device() {
            run_sanitizer(device, &mut table)?;
        }
        table.ensure_no_failure()?;
        for weight_type in [WeightType::Q8_0, WeightType::Q4K].into_iter().filter(|_| !self.no_benchmark) {
            match check.run_benchmark(weight_type) {
                Err(Error::Device(DeviceError::InsufficientMemory { .. })) => {
                    table.write_row("skipped", &format!("benchmark, {weight_type:?}"), "not enough memory")?
                }
                measurements => table.write_measurements(&measurements?)?,
            }
        }
        Ok(writeln!(io::stdout(), "\nEvery check passed.")?)
    }
}

/// Runs this program's operation checks under each of the sanitizer's tools, in parallel.
fn run_sanitizer(device: Device, table: &mut CheckTable) -> io::Result<()> {
    let program = std::env::current_exe()?;
    let children = SANITIZER_RUNS.map(|(tool, flag)| {
        let mut command = Command::new(SANITIZER);
        command.args(["--tool", tool, "--error-exitcode", "1"]).arg(&program);
        command.args(["check", flag, "--device", &device.to_string()]);
        (tool, command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn())
    });
    for (tool, child) in children {
        let name = format!("{SANITIZER} {tool}");
        match child {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                table.write_row("skipped", &name, "not on PATH")?
            }
            child => {
                let output = child?.wait_with_output()?;
                let report = String::from_utf8_lossy(&output.stdout);
                let summary = report.lines().last().unwrap_or_default().trim_start_matches(['=', ' ']);
                table.write_verdict(output.status.success(), &name, &sanitize_text(summary))?;
                if !output.status.success() {
                    let diagnostics = report.lines().filter(|line| line.starts_with("====="));
                    for line in diagnostics.take(MAX_SANITIZER_LINES) {
                        writeln!(io::stderr(), "{}", sanitize_text(line))?;
                    }
                }
            }
        }
    }
    Ok(())
}
