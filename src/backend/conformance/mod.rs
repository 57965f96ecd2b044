//! Checks of a backend's operations: against the CPU backend, and for batch invariance.
//!
//! They use only the [`Backend`] trait, so the same cases serve the tests, `rrmaj check` and a GPU's self-check.

mod attention;
mod case;
mod comparison;
mod delta_rule;
mod experts;
mod feed_forward;
mod pipeline;
mod random;
mod sampler;
mod schedule;

use xxhash_rust::xxh3::Xxh3;

pub use self::attention::AttentionCase;
pub use self::case::{Case, KernelSelection};
pub use self::comparison::Comparison;
pub use self::delta_rule::DeltaRuleCase;
pub use self::experts::ExpertCase;
#[cfg(test)]
pub use self::random::StoredMatrix;
pub use self::random::generate_floats;
use super::{Backend, CpuBackend, DeviceError};

/// The step sizes that are compared with a single step. They reach every route of a GPU's matrix product, and
/// replay a graph.
const STEP_SIZES: [usize; 8] = [1, 1, 3, 3, 13, 30, 40, usize::MAX];

/// Collects comparisons, and a hash of every value that the checked backends computed.
pub struct ConformanceRun<'a> {
    reference: &'a CpuBackend,
    pub comparisons: Vec<Comparison>,
    hasher: Xxh3,
}

impl<'a> ConformanceRun<'a> {
    pub fn new(reference: &'a CpuBackend) -> Self {
        Self { reference, comparisons: Vec::new(), hasher: Xxh3::new() }
    }

    /// Adds two comparisons per case: its accuracy, and its batch invariance.
    pub fn check_operations(&mut self, backend: &impl Backend, cases: &[Case]) -> Result<(), DeviceError> {
        for case in cases {
            let expected = case.run_on_backend(self.reference, &[&[usize::MAX]])?.remove(0);
            let results = case.run_on_backend(backend, &[&[usize::MAX], &STEP_SIZES])?;
            self.hasher.update(bytemuck::cast_slice(&results[0]));
            let name = case.to_string();
            self.comparisons.push(Comparison::from_values(
                &name,
                &results[0],
                &expected,
                case.get_tolerance(),
            ));
            self.comparisons.push(Comparison::from_bits(
                format!("{name}, batch invariance"),
                &results[1],
                &results[0],
            ));
        }
        Ok(())
    }

    pub fn check_sampler(&mut self, backend: &impl Backend) -> Result<(), DeviceError> {
        let (comparisons, logprobs) = sampler::check_sampler(backend, self.reference.isa())?;
        self.hasher.update(bytemuck::cast_slice(&logprobs));
        self.comparisons.extend(comparisons);
        Ok(())
    }

    /// Equal for two backends that computed the same bits in the same checks.
    pub fn get_fingerprint(&self) -> u64 {
        self.hasher.digest()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Isa;

    #[test]
    fn cpu_backend_conforms_across_instruction_sets() {
        let reference = CpuBackend::with_isa(*Isa::available().last().unwrap(), 1).unwrap();
        let (mut run, backend) = (ConformanceRun::new(&reference), CpuBackend::new(2).unwrap());
        run.check_operations(&backend, &Case::list_all()).unwrap();
        run.check_sampler(&backend).unwrap();
        for comparison in run.comparisons {
            assert_eq!(comparison.error, 0.0, "{}", comparison.name);
        }
    }
}
