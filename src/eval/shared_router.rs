//! The loaded models that successive and concurrent questions share.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use super::engine_loader::validate_servers;
use super::memory_plan::check_cache_limit;
use super::{EvalSetup, Observer, Status};
use crate::backend::{CacheCapacity, PAGE_TOKENS};
use crate::config::Machine;
use crate::engine::{EngineConfig, EngineError, EngineStats, MEGABYTE};
use crate::error::Error;
use crate::remote::ModelRouter;

/// How often a caller that must replace the router checks for its other users and for an interruption.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The default KV cache capacity for chats on a CPU. Cached prefixes eventually fill the whole cache, which should
/// not take half of the host's memory.
const DEFAULT_CHAT_CAPACITY: CacheCapacity =
    CacheCapacity { page_count: 65_536 / PAGE_TOKENS, state_count: 64 };

/// The counters of a running engine. Page counts are summed over its models.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineStatus {
    pub stats: EngineStats,
    pub page_count: usize,
    pub referenced_page_count: usize,
    pub allocated_page_count: usize,
}

/// Empty until the first question. Dropping it unloads the models once no question is using them.
#[derive(Default)]
pub struct SharedRouter {
    /// Stays locked while models load.
    slot: Mutex<Option<ActiveRouter>>,
    /// The router in `slot`, for status queries. It is upgraded only while locked, so a query cannot keep a
    /// replaced router loaded.
    status_router: Mutex<Weak<ModelRouter>>,
}

struct ActiveRouter {
    router: Arc<ModelRouter>,
    /// The longest sequence that the servers have accepted, in tokens.
    validated_length: usize,
}

impl SharedRouter {
    /// Returns the current router whatever the size of its KV cache, or starts one if none is running.
    pub fn get_for_chat(
        &self,
        setup: &EvalSetup,
        mut machine: Machine,
        observer: &dyn Observer,
    ) -> Result<Arc<ModelRouter>, Error> {
        if let Some(router) = self.get_running() {
            return Ok(router);
        }
        let plan = machine.plan_memory(setup, &[1])?;
        let default_bytes = plan.kv_cache.footprint.count_bytes(DEFAULT_CHAT_CAPACITY);
        let is_on_cpu =
            plan.placements.iter().flatten().all(|placement| placement.device.get_gpu_ordinal().is_none());
        if machine.cache_mb.is_none() && is_on_cpu && plan.cache_bytes > default_bytes {
            machine.cache_mb = Some(default_bytes.div_ceil(MEGABYTE));
        }
        self.get_or_start(setup, machine, &[1], observer)
    }

    /// `None` if no engine is running. It does not block while models load.
    pub fn get_engine_status(&self) -> Option<EngineStatus> {
        let status_router = self.status_router.lock().unwrap_or_else(PoisonError::into_inner);
        let router = status_router.upgrade().filter(|router| router.engine().get_failure().is_none())?;
        let used_pages = router.engine().count_used_pages();
        Some(EngineStatus {
            stats: router.get_stats(),
            page_count: router.engine().get_page_count() * used_pages.len(),
            referenced_page_count: used_pages.iter().map(|(referenced, _)| referenced).sum(),
            allocated_page_count: used_pages.iter().map(|(_, allocated)| allocated).sum(),
        })
    }

    fn get_running(&self) -> Option<Arc<ModelRouter>> {
        let slot = self.slot.lock().unwrap_or_else(PoisonError::into_inner);
        let router = slot.as_ref().map(|active| &active.router);
        router.filter(|router| router.engine().get_failure().is_none()).cloned()
    }

    /// Returns the current router, or starts one if there is none, its engine has failed, or its KV cache
    /// cannot contain sequences of `sequence_lengths`. A router is replaced only after its other users have
    /// dropped it. Concurrent callers wait meanwhile, and while models load or servers are validated.
    pub fn get_or_start(
        &self,
        setup: &EvalSetup,
        machine: Machine,
        sequence_lengths: &[usize],
        observer: &dyn Observer,
    ) -> Result<Arc<ModelRouter>, Error> {
        // After a panic the slot is empty or unchanged, and both are valid states.
        let mut slot = self.slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(active) = &mut *slot {
            // A team without local models has no KV cache.
            let files = &setup.models.files;
            let can_fit = files.is_empty() || active.router.engine().can_fit(sequence_lengths);
            if !can_fit {
                check_cache_limit(files, sequence_lengths, machine.cache_mb)?;
            } else if active.router.engine().get_failure().is_none() {
                active.validate_lengths(sequence_lengths, observer)?;
                return Ok(Arc::clone(&active.router));
            }
            active.wait_until_unused(observer)?;
        }
        self.set_status_router(Weak::new());
        // The old models are unloaded first, because the memory plan depends on the free memory.
        *slot = None;
        let memory = machine.plan_memory(setup, sequence_lengths)?;
        let router = Arc::new(machine.start_engine(setup, &memory, EngineConfig::INTERACTIVE, observer)?);
        *slot =
            Some(ActiveRouter { router: Arc::clone(&router), validated_length: memory.max_context_length });
        self.set_status_router(Arc::downgrade(&router));
        Ok(router)
    }

    fn set_status_router(&self, router: Weak<ModelRouter>) {
        *self.status_router.lock().unwrap_or_else(PoisonError::into_inner) = router;
    }
}

impl ActiveRouter {
    /// Validates the servers again if any of `sequence_lengths` exceeds `validated_length`.
    fn validate_lengths(&mut self, sequence_lengths: &[usize], observer: &dyn Observer) -> Result<(), Error> {
        let max_length = sequence_lengths.iter().copied().max().unwrap_or(0);
        if max_length > self.validated_length {
            validate_servers(&self.router, max_length, observer)?;
            self.validated_length = max_length;
        }
        Ok(())
    }

    /// The caller has locked the slot, so the router gains no users meanwhile.
    fn wait_until_unused(&self, observer: &dyn Observer) -> Result<(), EngineError> {
        while Arc::strong_count(&self.router) > 1 {
            if observer.status(Status::default()).is_break() {
                return Err(EngineError::Interrupted);
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ops::ControlFlow;

    use super::*;
    use crate::backend::{Device, PAGE_TOKENS};
    use crate::config::{Settings, Team};
    use crate::engine::{CacheFootprint, MEGABYTE};
    use crate::gguf::test_support::get_fixture_directory;

    struct StatusObserver<F>(F);

    impl<F: Fn() -> ControlFlow<()>> Observer for StatusObserver<F> {
        fn status(&self, _: Status) -> ControlFlow<()> {
            self.0()
        }
    }

    struct Fixture {
        setup: EvalSetup,
        shared_router: SharedRouter,
    }

    impl Fixture {
        fn new() -> Self {
            let models = vec![get_fixture_directory("llama3").join("model.gguf").display().to_string()];
            let settings = Settings { models, max_tokens: 8, ..Settings::new(Team::plain(1).unwrap()) };
            let setup = EvalSetup::new(settings, Machine::default(), ()).unwrap();
            Self { setup, shared_router: SharedRouter::default() }
        }

        fn get_router(
            &self,
            cache_mb: usize,
            length: usize,
            observer: &dyn Observer,
        ) -> Result<Arc<ModelRouter>, Error> {
            let machine = Machine {
                threads: Some(1),
                device: Device::Cpu,
                cache_mb: Some(cache_mb),
                ..Machine::default()
            };
            self.shared_router.get_or_start(&self.setup, machine, &[length], observer)
        }

        /// A router with a KV cache of 1 MB.
        fn get_small_router(&self) -> Arc<ModelRouter> {
            self.get_router(1, 1, &()).unwrap()
        }

        /// A sequence length that needs one page more than 1 MB contains.
        fn compute_oversized_length(&self) -> usize {
            MEGABYTE / CacheFootprint::from_models([&self.setup.models.files[0].config]).page_bytes
                * PAGE_TOKENS
        }
    }

    #[test]
    fn request_above_cache_limit_preserves_router() {
        let fixture = Fixture::new();
        let original = Arc::downgrade(&fixture.get_small_router());
        let result = fixture.get_router(1, fixture.compute_oversized_length(), &());
        assert!(matches!(result, Err(Error::Engine(EngineError::CacheTooSmall { .. }))));
        assert!(original.ptr_eq(&Arc::downgrade(&fixture.get_small_router())));
    }

    #[test]
    fn router_is_replaced_after_its_last_user_drops_it() {
        let fixture = Fixture::new();
        let user = fixture.get_small_router();
        let (original, user) = (Arc::downgrade(&user), Cell::new(Some(user)));
        let drop_user = StatusObserver(|| {
            user.set(None);
            ControlFlow::Continue(())
        });
        let length = fixture.compute_oversized_length();
        let replacement = fixture.get_router(2, length, &drop_user).unwrap();
        assert_eq!(original.strong_count(), 0);
        assert!(replacement.engine().can_fit(&[length]));
    }

    #[test]
    fn interrupted_wait_preserves_router() {
        let fixture = Fixture::new();
        let user = fixture.get_small_router();
        let interrupt = StatusObserver(|| ControlFlow::Break(()));
        let result = fixture.get_router(2, fixture.compute_oversized_length(), &interrupt);
        assert!(matches!(result, Err(Error::Engine(EngineError::Interrupted))));
        assert!(Arc::ptr_eq(&user, &fixture.get_small_router()));
    }

    #[test]
    fn engine_status_is_available_while_slot_is_locked() {
        let fixture = Fixture::new();
        assert!(fixture.shared_router.get_engine_status().is_none());
        drop(fixture.get_small_router());
        let _slot = fixture.shared_router.slot.lock().unwrap();
        assert!(fixture.shared_router.get_engine_status().is_some());
    }
}
