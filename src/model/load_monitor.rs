//! Lets another thread follow and cancel the loading of weights.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::backend::{LinearPart, LinearSource, LinearSpec};
use crate::gguf::WeightType;

#[derive(Default)]
pub struct LoadMonitor {
    loaded_bytes: AtomicU64,
    is_cancelled: AtomicBool,
}

struct MonitoredSource<'a> {
    source: Box<dyn LinearSource + 'a>,
    monitor: &'a LoadMonitor,
}

impl LoadMonitor {
    /// The matrix bytes that have been read.
    pub fn get_loaded_bytes(&self) -> u64 {
        self.loaded_bytes.load(Relaxed)
    }

    /// Makes every later read fail.
    pub fn cancel_loading(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn attach_to_linear<'a>(&'a self, spec: LinearSpec<'a>) -> LinearSpec<'a> {
        let attach_to_part = |LinearPart { source, bias }| LinearPart {
            source: Box::new(MonitoredSource { source, monitor: self }),
            bias,
        };
        LinearSpec { parts: spec.parts.into_iter().map(attach_to_part).collect(), ..spec }
    }
}

impl LinearSource for MonitoredSource<'_> {
    fn weight_type(&self) -> WeightType {
        self.source.weight_type()
    }

    fn shape(&self) -> [usize; 2] {
        self.source.shape()
    }

    fn read_at(&self, byte_offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        if self.monitor.is_cancelled.load(Relaxed) {
            return Err(io::Error::other("loading was cancelled"));
        }
        self.monitor.loaded_bytes.fetch_add(buffer.len() as u64, Relaxed);
        self.source.read_at(byte_offset, buffer)
    }
}
