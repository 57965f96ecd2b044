//! The threads, memory, device and network access that a run may use.

use crate::backend::{Device, DeviceError, Host, MAX_THREADS};
use crate::error::Error;
use crate::hub::Hub;

/// Resource limits and device placement. Of these, only the kind of device can change generated tokens.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Machine {
    /// The CPU thread count. Defaults to every core that the process may use, within the allocation of
    /// a Slurm job.
    pub threads: Option<usize>,
    /// The limit of the KV cache and recurrent states over all devices, in MB. Defaults to half of the host
    /// memory that remains after the weights, or to 90% of a GPU's.
    pub cache_mb: Option<usize>,
    /// The device of each model for which the team names none.
    pub device: Device,
    /// Forbids downloads and remote models.
    pub offline: bool,
}

impl Machine {
    /// If `device` is [`Device::Auto`] in a build with GPU support, describes the selected device.
    pub fn collect_warnings(&self) -> Vec<String> {
        if self.device != Device::Auto {
            return Vec::new();
        }
        match Device::Cuda(0).resolve() {
            Ok(gpu) => vec![format!("using {gpu}; set `device` to cpu to use the CPU")],
            Err(DeviceError::NotBuilt) => Vec::new(),
            Err(cause) => vec![format!("using the CPU, since {cause}")],
        }
    }

    /// The value of `threads`, or else its default.
    pub fn resolve_thread_count(self) -> usize {
        self.threads.unwrap_or_else(Host::count_usable_cpus)
    }

    pub(crate) fn create_hub(self) -> Hub {
        Hub::from_env(self.offline)
    }

    /// Checks `threads` and `device`, as [`Lab::new`](crate::Lab::new) does.
    pub fn validate(self) -> Result<(), Error> {
        self.device.resolve()?;
        let Some(threads) = self.threads else { return Ok(()) };
        Error::ensure((1..=MAX_THREADS).contains(&threads), || {
            format!("`threads` must be from 1 to {MAX_THREADS}, got {threads}")
        })
    }
}
