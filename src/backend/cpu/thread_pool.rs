//! A work-stealing thread pool for the CPU kernels.
//!
//! A decode step dispatches hundreds of jobs of a few microseconds each, so workers spin between jobs instead
//! of sleeping as in a general-purpose pool. A job never waits for a worker that has not claimed one of its
//! items, and a thread that waits for a preempted one migrates it to its own CPU.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::preemption::ThreadHandle;

/// Spin-loop iterations (tens of microseconds in total) before a waiting thread starts to yield its core.
const SPIN_ITERATIONS: u32 = 1 << 10;
/// Yields before an idle worker parks: enough to cover the gap between two decode steps.
const YIELD_ITERATIONS: u32 = 1 << 9;
/// Yields between two checks for a preempted thread. The first check precedes the first yield.
const PREEMPTION_CHECK_INTERVAL: u32 = 1 << 8;

/// Called with each item index.
type PoolJob<'a> = &'a (dyn Fn(usize) + Sync);

/// Prevents false sharing. The alignment is two cache lines, because x86 prefetches lines in adjacent pairs.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

struct PoolState {
    job: UnsafeCell<PoolJob<'static>>,
    /// Each thread's range of unclaimed items, packed as `end << 32 | next_index`.
    ranges: Vec<CachePadded<AtomicU64>>,
    /// The threads that others may be waiting for: the caller at index 0 during a job, and each worker while it
    /// processes items. A thread is migrated under its lock, so it never leaves a job with a temporary affinity
    /// mask, which threads that it spawns would inherit.
    active_threads: Vec<CachePadded<Mutex<Option<ThreadHandle>>>>,
    /// The items of the current job that have not finished.
    unfinished_count: CachePadded<AtomicUsize>,
    /// Incremented for each job and at shutdown; the workers poll it.
    generation: CachePadded<AtomicU64>,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

// SAFETY: `job` is written only while no item is claimable, and read only by a thread that has claimed an
// item.
unsafe impl Sync for PoolState {}

pub struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// Makes the pool `!Sync`, so that jobs can neither overlap nor nest.
    not_sync: PhantomData<Cell<()>>,
}

impl ThreadPool {
    /// Spawns `thread_count - 1` workers. The calling thread is thread 0.
    pub fn new(thread_count: usize) -> std::io::Result<Self> {
        let state = Arc::new(PoolState {
            job: UnsafeCell::new(&|_| ()),
            ranges: (0..thread_count).map(|_| CachePadded::default()).collect(),
            active_threads: (0..thread_count).map(|_| CachePadded::default()).collect(),
            unfinished_count: CachePadded::default(),
            generation: CachePadded::default(),
            has_panicked: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        let mut pool = Self { state, workers: Vec::new(), not_sync: PhantomData };
        for thread_index in 1..thread_count {
            let state = Arc::clone(&pool.state);
            pool.workers.push(thread::Builder::new().spawn(move || state.run_worker(thread_index))?);
        }
        Ok(pool)
    }

    pub fn thread_count(&self) -> usize {
        self.state.ranges.len()
    }

    /// Calls `job` once for each index in `0..item_count`, and returns when all calls have finished. Each
    /// thread starts with a contiguous range of indices. Panics if any call panics.
    pub fn for_each_index(&self, item_count: usize, job: impl Fn(usize) + Sync) {
        let thread_count = self.thread_count();
        let range_ends =
            (1..=thread_count).map(|thread_number| (item_count * thread_number).div_ceil(thread_count));
        self.for_each_index_in_ranges(item_count, range_ends, job);
    }

    /// [`Self::for_each_index`] with the end of each thread's initial range, in ascending order. The last thread's
    /// range always ends at `item_count`.
    pub fn for_each_index_in_ranges(
        &self,
        item_count: usize,
        range_ends: impl Iterator<Item = usize>,
        job: impl Fn(usize) + Sync,
    ) {
        if item_count <= 1 || self.workers.is_empty() {
            return (0..item_count).for_each(job);
        }
        // Threads may increment `next_index` past `end`, which must not carry into the high 32 bits.
        assert!(item_count < 1 << 31);
        let state = &*self.state;
        // SAFETY: the previous job has finished, and this call returns only after the last use of `job`.
        unsafe { *state.job.get() = std::mem::transmute::<PoolJob<'_>, PoolJob<'static>>(&job) };
        state.unfinished_count.0.store(item_count, Relaxed);
        let (mut range_ends, mut start) = (range_ends.take(self.workers.len()), 0);
        for range in &state.ranges {
            let end = range_ends.next().map_or(item_count, |end| end.clamp(start, item_count));
            range.0.store((end as u64) << 32 | start as u64, Release);
            start = end;
        }
        state.set_active_thread(0, ThreadHandle::current());
        self.wake_workers();
        state.process_items(0);
        let mut wait_count = 0;
        while state.unfinished_count.0.load(Acquire) != 0 {
            state.wait_for_threads(1..self.thread_count(), &mut wait_count);
        }
        state.set_active_thread(0, None);
        assert!(!state.has_panicked.swap(false, Relaxed), "a kernel panicked");
    }

    fn wake_workers(&self) {
        self.state.generation.0.fetch_add(1, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.is_closed.store(true, Release);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // Workers catch the panics of their jobs, so `join` has no error to report.
            let _ = worker.join();
        }
    }
}

impl PoolState {
    fn run_worker(&self, thread_index: usize) {
        let (mut seen_generation, mut wait_count) = (0, 0);
        while !self.is_closed.load(Acquire) {
            let generation = self.generation.0.load(Acquire);
            if generation != seen_generation {
                (seen_generation, wait_count) = (generation, 0);
                self.set_active_thread(thread_index, ThreadHandle::current());
                self.process_items(thread_index);
                self.set_active_thread(thread_index, None);
            } else if wait_count < SPIN_ITERATIONS + YIELD_ITERATIONS {
                self.wait_for_threads(0..1, &mut wait_count);
            } else {
                thread::park();
            }
        }
    }

    /// Claims and runs the items in the range of `thread_index`, then steals from the other ranges.
    fn process_items(&self, thread_index: usize) {
        let has_items = |range: u64| (range as u32) < (range >> 32) as u32;
        let mut finished_count = 0;
        for CachePadded(range) in self.ranges[thread_index..].iter().chain(&self.ranges[..thread_index]) {
            while has_items(range.load(Relaxed)) {
                let claimed_range = range.fetch_add(1, AcqRel);
                if !has_items(claimed_range) {
                    break;
                }
                // SAFETY: the job cannot finish or be replaced until `finished_count` is subtracted below.
                let job = unsafe { *self.job.get() };
                if catch_unwind(AssertUnwindSafe(|| job(claimed_range as u32 as usize))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                finished_count += 1;
            }
        }
        if finished_count > 0 {
            self.unfinished_count.0.fetch_sub(finished_count, Release);
        }
    }

    fn set_active_thread(&self, thread_index: usize, handle: Option<ThreadHandle>) {
        if let Ok(mut active_thread) = self.active_threads[thread_index].0.lock() {
            *active_thread = handle;
        }
    }

    /// Runs one iteration of a loop that waits for the threads at `thread_indices`, and counts it in `wait_count`.
    fn wait_for_threads(&self, thread_indices: Range<usize>, wait_count: &mut u32) {
        *wait_count = wait_count.wrapping_add(1);
        let Some(yield_count) = wait_count.checked_sub(SPIN_ITERATIONS) else {
            return std::hint::spin_loop();
        };
        if yield_count.is_multiple_of(PREEMPTION_CHECK_INTERVAL) {
            // One thread at most, so that they do not all queue on this CPU.
            for CachePadded(active_thread) in &self.active_threads[thread_indices] {
                if let Ok(active_thread) = active_thread.try_lock()
                    && let Some(thread) = active_thread.filter(|thread| thread.is_stalled())
                {
                    thread.handle_stall();
                    break;
                }
            }
        }
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once() {
        for thread_count in [1, 2, 5] {
            let pool = ThreadPool::new(thread_count).unwrap();
            for item_count in (0..40).cycle().take(400) {
                let call_counts: Vec<_> = (0..item_count).map(|_| AtomicUsize::new(0)).collect();
                pool.for_each_index(item_count, |item| _ = call_counts[item].fetch_add(1, Relaxed));
                assert!(call_counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn job_panic_propagates_and_pool_remains_usable() {
        let pool = ThreadPool::new(3).unwrap();
        assert!(
            catch_unwind(AssertUnwindSafe(|| pool.for_each_index(9, |item| assert_ne!(item, 7)))).is_err()
        );
        let total = AtomicUsize::new(0);
        pool.for_each_index(9, |item| _ = total.fetch_add(item, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
