//! The driver entry points of a build without the `cuda` feature.

use std::sync::Arc;

use super::driver::Driver;
use crate::backend::DeviceError;

pub fn validate_gpu(_ordinal: usize) -> Result<(), DeviceError> {
    Err(DeviceError::NotBuilt)
}

pub fn open_gpu(_ordinal: usize) -> Result<Arc<dyn Driver>, DeviceError> {
    Err(DeviceError::NotBuilt)
}
