//! The flags for threads, device, memory and network access.

use clap::Args;

use super::terminal::print_warnings;
use crate::backend::{CpuError, Device};
use crate::config::Machine;
use crate::error::Error;

#[derive(Args)]
#[command(next_help_heading = "Machine")]
pub struct MachineArgs {
    /// The number of CPU threads [default: all cores, or the allocation of a Slurm job]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The device of the models: auto, cpu, cuda or cuda:N. A team file may override it per model
    #[arg(long, default_value_t)]
    device: Device,
    /// The limit of the KV cache and recurrent states [default: half of the memory that remains after the weights; 90% on a GPU]
    #[arg(long, value_name = "MB")]
    cache_mb: Option<usize>,
    /// Never use the network. HF_HUB_OFFLINE=1 forbids downloads but allows servers
    #[arg(long)]
    offline: bool,
}

impl MachineArgs {
    /// Validates the flags, prints their warnings, and sizes the global rayon pool.
    pub fn build_machine(&self) -> Result<Machine, Error> {
        let Self { threads, device, cache_mb, offline } = *self;
        let machine = Machine { threads, cache_mb, device, offline };
        machine.validate()?;
        print_warnings(&machine.collect_warnings());
        start_global_pool(machine)?;
        Ok(machine)
    }
}

/// Starts the rayon pool on which conversion, tokenization and grading run, unless it is already running.
pub fn start_global_pool(machine: Machine) -> Result<(), Error> {
    let threads = machine.resolve_thread_count();
    match rayon::ThreadPoolBuilder::new().num_threads(threads).build_global() {
        // Only a failure to spawn a thread has a source.
        Err(error) if std::error::Error::source(&error).is_some() => {
            Err(CpuError::Threads { threads, source: std::io::Error::other(error) }.into())
        }
        _ => Ok(()),
    }
}
