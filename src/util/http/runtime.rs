//! Runs reqwest futures for callers that are synchronous or use an executor other than tokio.

use std::time::Duration;
use std::{io, panic, thread};

use futures::FutureExt;
use tokio::runtime::{Builder, Handle, Runtime};

const CANCELLATION_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A private tokio runtime with one worker thread. It can be created, used and dropped inside another runtime.
///
/// tokio's timers, locks and channels belong inside the futures passed to it. If a blocking executor polls them
/// within a caller's tokio task, they stay pending once that task's cooperative budget is exhausted.
pub struct HttpRuntime {
    handle: Handle,
    /// `None` only during `drop`.
    runtime: Option<Runtime>,
}

impl HttpRuntime {
    pub fn new() -> io::Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("rrmaj-http").enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// Runs `future` on the worker thread. Any executor can poll the returned future; dropping it cancels
    /// `future`, which closes its connection.
    pub async fn run_future<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> T {
        let (task, output) = future.remote_handle();
        self.handle.spawn(task);
        output.await
    }

    /// Blocks the calling thread until `future` completes. `future` may borrow and may do blocking file I/O.
    pub fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        // `Handle::block_on` panics on a thread that is already inside a runtime, so it gets a new thread.
        let result = thread::scope(|scope| scope.spawn(|| self.handle.block_on(future)).join());
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Like [`Self::block_on`], but drops `future` and returns `None` once `is_cancelled` returns true.
    pub fn block_on_unless<T: Send>(
        &self,
        future: impl Future<Output = T> + Send,
        is_cancelled: impl Fn() -> bool + Send,
    ) -> Option<T> {
        self.block_on(async move {
            let mut future = std::pin::pin!(future);
            while !is_cancelled() {
                if let Ok(output) = tokio::time::timeout(CANCELLATION_POLL_INTERVAL, &mut future).await {
                    return Some(output);
                }
            }
            None
        })
    }
}

impl Drop for HttpRuntime {
    fn drop(&mut self) {
        // The default drop waits for the worker, which panics inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    async fn sleep_and_return(value: usize) -> usize {
        tokio::time::sleep(Duration::from_micros(1)).await;
        value
    }

    #[test]
    fn runtime_works_inside_another_tokio_runtime() {
        // More than tokio's cooperative budget of 128 operations per task poll.
        const CALL_COUNT: usize = 200;
        Builder::new_current_thread().build().unwrap().block_on(async {
            let runtime = HttpRuntime::new().unwrap();
            for index in 0..CALL_COUNT {
                assert_eq!(futures::executor::block_on(runtime.run_future(sleep_and_return(index))), index);
                assert_eq!(runtime.block_on(sleep_and_return(index)), index);
            }
        });
    }
}
