//! Reports the progress of loading weights, which runs on another thread meanwhile.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::engine::EngineError;
use crate::error::Error;
use crate::eval::Observer;
use crate::gguf::FileTensor;
use crate::model::{LoadMonitor, ModelFile};
use crate::util::Progress;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// Fewer bytes load too quickly for a progress bar or a log line to be useful.
const MIN_DISPLAYED_BYTES: u64 = 500 << 20;

/// Runs `load`, which loads `files`, and reports to `progress` and `observer` on this thread. Either can cancel
/// the loading.
pub(super) fn load_with_progress<T: Send>(
    files: &[ModelFile],
    progress: &dyn Progress,
    observer: &dyn Observer,
    load: impl FnOnce(&LoadMonitor) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let tensors = files.iter().flat_map(|file| file.gguf.iter_tensors());
    let total_bytes = tensors.map(FileTensor::byte_size).sum::<usize>() as u64;
    let display = if total_bytes >= MIN_DISPLAYED_BYTES { progress } else { &() };
    let (monitor, (sender, receiver)) = (&LoadMonitor::default(), mpsc::channel::<()>());
    thread::scope(|scope| {
        let run_load = move || {
            // Dropped when `load` returns or panics.
            let _sender = sender;
            load(monitor)
        };
        let builder = thread::Builder::new().name("rrmaj-loader".into());
        let loader = builder.spawn_scoped(scope, run_load).map_err(EngineError::ThreadSpawn)?;
        display.start("loading the weights", total_bytes);
        let (mut reported_bytes, mut is_interrupted) = (0, false);
        while !is_interrupted && receiver.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // A split model reads a tied embedding table twice.
            let loaded_bytes = monitor.get_loaded_bytes().min(total_bytes);
            display.advance(loaded_bytes - reported_bytes);
            reported_bytes = loaded_bytes;
            is_interrupted =
                observer.report_loading(loaded_bytes, total_bytes).is_break() || progress.is_cancelled();
        }
        monitor.cancel_loading();
        let result = loader.join().unwrap_or_else(|payload| resume_unwind(payload));
        display.finish();
        if is_interrupted { Err(EngineError::Interrupted.into()) } else { result }
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ops::ControlFlow;

    use super::*;
    use crate::backend::{CacheCapacity, CpuBackend};
    use crate::gguf::test_support::get_fixture_directory;
    use crate::model::Decoder;
    use crate::util::ErrorKind;

    /// Breaks at the first report of any bytes.
    #[derive(Default)]
    struct InterruptingObserver(Cell<(u64, u64)>);

    impl Observer for InterruptingObserver {
        fn report_loading(&self, loaded_bytes: u64, total_bytes: u64) -> ControlFlow<()> {
            self.0.set((loaded_bytes, total_bytes));
            if loaded_bytes > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }

    #[test]
    fn observer_receives_loaded_bytes_and_cancels_loading() {
        let files = [ModelFile::open(&get_fixture_directory("llama3").join("model.gguf")).unwrap()];
        let (ModelFile { gguf, config, .. }, observer) = (&files[0], InterruptingObserver::default());
        let result = load_with_progress::<()>(&files, &(), &observer, |monitor| {
            let (cpu, capacity) = (CpuBackend::new(1)?, CacheCapacity::from_pages(1));
            // Only a cancellation ends this.
            loop {
                Decoder::load(&cpu, gguf, config, config.get_all_layers(), capacity, monitor)?;
            }
        });
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Interrupted);
        let (loaded_bytes, total_bytes) = observer.0.get();
        assert!((1..=total_bytes).contains(&loaded_bytes));
        assert!(total_bytes < std::fs::metadata(gguf.path()).unwrap().len());
    }
}
