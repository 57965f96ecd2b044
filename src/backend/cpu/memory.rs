//! Memory for the CPU kernels: huge-page mappings, aligned buffers, and outputs shared between threads.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions};

/// Maps `byte_count` zeroed bytes. A page becomes resident only when it is first accessed.
pub fn map_anonymous(byte_count: usize) -> io::Result<MmapMut> {
    let mapping = MmapOptions::new().len(byte_count.max(1)).no_reserve_swap().map_anon()?;
    // The error is ignored: without huge pages, the only effect is more TLB misses.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping)
}

/// The `f32` values in a 64-byte cache line.
const CACHE_LINE_FLOATS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; CACHE_LINE_FLOATS]);

/// A reusable `f32` buffer aligned to a cache line, so that no vector load spans two lines.
#[derive(Default)]
pub struct AlignedBuffer {
    lines: Vec<CacheLine>,
    len: usize,
}

impl AlignedBuffer {
    /// Sets the length to `len` values and returns them. They keep their previous contents; the capacity
    /// never shrinks.
    pub fn resize(&mut self, len: usize) -> &mut [f32] {
        self.lines.resize(self.lines.len().max(len.div_ceil(CACHE_LINE_FLOATS)), CacheLine::zeroed());
        self.len = len;
        self
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

/// A mutable slice whose disjoint ranges are written by different threads.
pub struct SharedMutSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `slice_mut` requires disjoint ranges, so sharing this type is equivalent to sending `&mut [T]`.
unsafe impl<T: Send> Sync for SharedMutSlice<'_, T> {}

impl<'a, T> SharedMutSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// Like [`Self::slice_mut`], for elements that several threads read.
    ///
    /// # Safety
    /// The range must not overlap any live result of [`Self::slice_mut`].
    pub unsafe fn slice(&self, start: usize, len: usize) -> &'a [T]
    where
        T: Sync,
    {
        assert!(start + len <= self.len);
        // SAFETY: the assertion checks the bounds, and the caller guarantees that nothing writes the range.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }

    /// Returns the elements `start..start + len`. Panics if they are out of bounds.
    ///
    /// # Safety
    /// The range must not overlap any other live slice returned by `self`.
    #[inline(always)]
    pub unsafe fn slice_mut(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the assertion checks the bounds, and the caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
