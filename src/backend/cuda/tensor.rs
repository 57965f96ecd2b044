//! Activation buffers on a GPU. They have a fixed capacity, so that captured graphs stay valid.

use std::marker::PhantomData;
use std::sync::Arc;

use half::f16;

use super::driver::{Address, DeviceBuffer, Driver};
use super::packing::pad_width;
use crate::backend::DeviceError;

/// `[row][stride]`: the parts of a row side by side, each padded with zeros that no kernel overwrites with other values.
pub struct Matrix<T> {
    pub(super) buffer: DeviceBuffer,
    /// Unpadded.
    pub(super) part_widths: Vec<usize>,
    pub(super) stride: usize,
    pub(super) max_rows: usize,
    element: PhantomData<T>,
}

impl<T> Matrix<T> {
    pub(super) fn new(
        driver: &Arc<dyn Driver>,
        max_rows: usize,
        part_widths: &[usize],
    ) -> Result<Self, DeviceError> {
        let stride = part_widths.iter().copied().map(pad_width).sum();
        let buffer = DeviceBuffer::new(driver, max_rows * stride * size_of::<T>())?;
        Ok(Self { buffer, part_widths: part_widths.into(), stride, max_rows, element: PhantomData })
    }

    /// The address of the first `row_count` rows. It panics unless they exist and have this `stride`.
    pub(super) fn get_rows(&self, row_count: usize, stride: usize) -> Address {
        assert_eq!(self.stride, stride);
        self.buffer.get_address(0, row_count * stride * size_of::<T>())
    }

    pub(super) fn get_row(&self, row: usize) -> Address {
        self.buffer.get_address(row * self.stride * size_of::<T>(), self.stride * size_of::<T>())
    }
}

impl Matrix<f32> {
    /// The first part of `row_count` rows from `first_row`, without padding. It waits for the GPU.
    pub(super) fn read_rows(&self, first_row: usize, row_count: usize) -> Result<Vec<f32>, DeviceError> {
        let words = self.buffer.download(4 * first_row * self.stride, row_count * self.stride)?()?;
        let rows = words.chunks_exact(self.stride).flat_map(|row| &row[..self.part_widths[0]]);
        Ok(rows.copied().map(f32::from_bits).collect())
    }
}

/// The powers of two by which a [`LinearInput`] has been divided to fit f16.
#[derive(Clone, Copy)]
pub(super) enum InputScale {
    Uniform(f32),
    /// In [`LinearInput::row_scales`].
    PerRow,
    /// Like `PerRow`, but the product leaves them to the residual update that reads it, which saves a kernel.
    Deferred,
}

pub struct LinearInput {
    pub(super) values: Matrix<f16>,
    /// Set by the operation that last wrote `values`.
    pub(super) scale: InputScale,
    /// One f32 per row.
    pub(super) row_scales: Arc<DeviceBuffer>,
}

impl LinearInput {
    pub(super) fn new(driver: &Arc<dyn Driver>, max_rows: usize, width: usize) -> Result<Self, DeviceError> {
        Ok(Self {
            values: Matrix::new(driver, max_rows, &[width])?,
            scale: InputScale::Uniform(1.0),
            row_scales: Arc::new(DeviceBuffer::new(driver, 4 * max_rows)?),
        })
    }
}

pub struct LinearOutput {
    pub(super) values: Matrix<f32>,
    /// The input's per-row scales, if they have yet to be applied to `values`.
    pub(super) pending_scales: Option<Arc<DeviceBuffer>>,
}

impl LinearOutput {
    pub(super) fn new(
        driver: &Arc<dyn Driver>,
        max_rows: usize,
        part_widths: &[usize],
    ) -> Result<Self, DeviceError> {
        Ok(Self { values: Matrix::new(driver, max_rows, part_widths)?, pending_scales: None })
    }

    /// [`Matrix::get_rows`], for a kernel that cannot apply pending scales. It panics if there are any.
    pub(super) fn get_rows(&self, row_count: usize, stride: usize) -> Address {
        assert!(self.pending_scales.is_none());
        self.values.get_rows(row_count, stride)
    }

    /// Null if there are none.
    pub(super) fn get_pending_scales(&self, row_count: usize) -> Address {
        self.pending_scales.as_ref().map_or(0, |scales| scales.get_address(0, 4 * row_count))
    }
}

/// A small f32 tensor, padded with zeros.
pub struct Vector {
    values: DeviceBuffer,
    /// Unpadded.
    pub(super) len: usize,
    /// For the gains of an RMS norm, the power of two that keeps every output within f16's range when it divides them.
    pub(super) output_scale: f32,
}

impl Vector {
    pub(super) fn new(driver: &Arc<dyn Driver>, mut gains: Vec<f32>) -> Result<Self, DeviceError> {
        // Before its gain, a normalized value is at most the square root of the width.
        let max_output =
            gains.iter().fold(0.0_f32, |max, gain| max.max(gain.abs())) * (gains.len() as f32).sqrt();
        let output_scale = (max_output / 32_768.0).log2().ceil().max(0.0).exp2();
        let len = gains.len();
        gains.resize(pad_width(len), 0.0);
        Ok(Self { values: DeviceBuffer::from_values(driver, &gains)?, len, output_scale })
    }

    pub(super) fn get_values(&self, len: usize) -> Address {
        self.values.get_address(0, 4 * len)
    }
}

/// [`Vector::get_values`], or null.
pub(super) fn get_optional_values(vector: Option<&Vector>, len: usize) -> Address {
    vector.map_or(0, |vector| vector.get_values(len))
}
