//! The causal depthwise convolution that yields a layer's queries, keys and values.

use super::LayerContext;
use crate::backend::cpu::SharedMutSlice;
use crate::backend::cpu::row_ops::{apply_gated_activation, rms_norm};
use crate::backend::cpu::simd::{LANES, Simd, dispatch};
use crate::backend::recurrent::L2_NORM_EPSILON;
use crate::backend::recurrent::{MAX_CONVOLUTION_WIDTH, MAX_RECURRENT_HEAD_SIZE};
use crate::backend::{Activation, RecurrentShape, StateRun, StateSource};

/// `[position][head_size]`, oldest position first, followed by unused values.
type Window = [f32; MAX_CONVOLUTION_WIDTH * MAX_RECURRENT_HEAD_SIZE];

impl LayerContext<'_> {
    /// Replaces the channels of a query, key or value `head` in every row with the SiLU of their convolution, and
    /// normalizes queries and keys.
    ///
    /// # Safety
    /// No other thread may access the channels or the histories of `head`.
    pub(super) unsafe fn convolve_head(
        &self,
        chains: &[Vec<StateRun>],
        head: usize,
        channels: &SharedMutSlice<f32>,
    ) {
        let RecurrentShape { key_head_count, head_size, convolution_width, .. } = self.shape;
        let (history_len, window_len) = ((convolution_width - 1) * head_size, convolution_width * head_size);
        let mut taps: Window = [0.0; _];
        for (index, &weight) in self.weights.convolution[head * window_len..][..window_len].iter().enumerate()
        {
            taps[index % convolution_width * head_size + index / convolution_width] = weight;
        }
        // An L2 norm is an RMS norm with these gains, and with its epsilon divided by `head_size`.
        let gain =
            if head < key_head_count { 1.0 / head_size as f32 } else { 1.0 / (head_size as f32).sqrt() };
        let (gains, ones) = ([gain; MAX_RECURRENT_HEAD_SIZE], [1.0; MAX_RECURRENT_HEAD_SIZE]);
        let (mut window, mut sums): (Window, _) = ([0.0; _], [0.0; MAX_RECURRENT_HEAD_SIZE]);
        let sums = &mut sums[..head_size];
        // SAFETY: the caller guarantees exclusive access, and no result outlives its statement.
        let get_history =
            |slot| unsafe { self.states.slice_mut(self.get_history_offset(slot, head), history_len) };

        for run in chains.iter().flatten() {
            match run.source {
                StateSource::Zero => window.fill(0.0),
                StateSource::Slot(slot) => window[..history_len].copy_from_slice(get_history(slot)),
                StateSource::PreviousRun => {}
            }
            for row in run.rows.clone() {
                // SAFETY: the caller guarantees exclusive access to this head.
                let values = unsafe {
                    channels.slice_mut(row * self.shape.count_channels() + head * head_size, head_size)
                };
                window[history_len..window_len].copy_from_slice(values);
                dispatch!(self.isa, |simd| convolve_window(simd, &window[..window_len], &taps, sums));
                window.copy_within(head_size..window_len, 0);
                apply_gated_activation(self.isa, Activation::Silu, sums, &ones[..head_size], values);
                if head < 2 * key_head_count {
                    rms_norm(self.isa, values, &gains[..head_size], L2_NORM_EPSILON / head_size as f32);
                }
            }
            if let Some(slot) = run.destination {
                get_history(slot).copy_from_slice(&window[..history_len]);
            }
        }
    }
}

/// `sums[channel] = Σ window[position][channel] × taps[position][channel]`, in position order.
#[inline(always)]
fn convolve_window<S: Simd>(simd: S, window: &[f32], taps: &Window, sums: &mut [f32]) {
    let (window, taps, sums) = (window.as_chunks().0, taps.as_chunks().0, sums.as_chunks_mut::<LANES>().0);
    let stride = sums.len();
    for (offset, output) in sums.iter_mut().enumerate() {
        let mut sum = simd.splat(0.0);
        for index in (offset..window.len()).step_by(stride) {
            sum = simd.mul_add(simd.load(&window[index]), simd.load(&taps[index]), sum);
        }
        *output = simd.to_array(sum);
    }
}
