//! The transformer decoder of every architecture and backend, over a ragged batch of rows from many sequences.

mod buffers;
mod forward;

use std::ops::Range;

use self::buffers::Buffers;
use self::forward::ForwardPass;
use super::weights::{StoredWeights, Weights};
use super::{LoadMonitor, ModelConfig, ModelError};
use crate::backend::{Backend, Batch, CacheCapacity, DeviceError};
use crate::gguf::Gguf;

/// A range of a model's layers on one backend, with their KV cache and activation buffers.
pub struct Decoder<B: Backend> {
    config: ModelConfig,
    layers: Range<usize>,
    weights: Weights<B::Vector, B::Linear>,
    buffers: Buffers<B>,
    step_state: B::StepState,
}

impl<B: Backend> Decoder<B> {
    /// Loads `layers`, with a cache of `capacity`. Every later call must pass the same `backend`.
    pub fn load(
        backend: &B,
        gguf: &Gguf,
        config: &ModelConfig,
        layers: Range<usize>,
        capacity: CacheCapacity,
        monitor: &LoadMonitor,
    ) -> Result<Self, ModelError> {
        let weights =
            StoredWeights::from_gguf(gguf, config, layers.clone(), config.get_batch_limits(backend))?
                .load(gguf, backend, monitor)?;
        let buffers = Buffers::new(backend, config, &layers, capacity)
            .map_err(|cause| ModelError::from_device(gguf.path(), cause))?;
        Ok(Self {
            config: config.clone(),
            layers,
            weights,
            buffers,
            step_state: backend.create_step_state(capacity),
        })
    }

    /// Takes the residual stream of `batch` from the decoder of the preceding layers, before [`Self::forward`].
    pub fn receive_residual(
        &mut self,
        backend: &B,
        (peer, previous): (&B, &Self),
        batch: &Batch,
    ) -> Result<(), DeviceError> {
        backend.copy_from_peer(peer, &previous.buffers.residual, batch.rows.len(), &mut self.buffers.residual)
    }

    /// Stores the keys and values of `batch`, which has at least one row, and computes its logits and hidden states.
    pub fn forward(&mut self, backend: &B, batch: &Batch) -> Result<(), DeviceError> {
        let Self { config, layers, weights, buffers, step_state } = self;
        backend.run_step(step_state, batch, |step| {
            let first_layer = layers.start;
            ForwardPass {
                backend,
                config,
                first_layer,
                weights,
                batch,
                step,
                buffers,
                has_selected_logit_rows: false,
            }
            .run_layers()
        })
    }

    /// `[logit row][vocab_size]`, from the last batch that had logit rows.
    pub fn get_logits(&self) -> &B::LinearOutput {
        &self.buffers.logits
    }

    /// `[hidden state row][hidden_size]` of the `batch` that has just run. Empty if `layers` does not contain
    /// the hidden state layer.
    pub fn read_hidden_states(&self, backend: &B, batch: &Batch) -> Result<Vec<f32>, DeviceError> {
        if batch.hidden_state_rows.is_empty() || !self.layers.contains(&self.config.get_hidden_state_depth())
        {
            return Ok(Vec::new());
        }
        let (states, width) =
            (backend.read_tensor(&self.buffers.hidden_states, batch.rows.len())?, self.config.hidden_size);
        Ok(batch.hidden_state_rows.iter().flat_map(|row| &states[row * width..][..width]).copied().collect())
    }
}

/// `[logits, hidden states][token][width]` of one sequence, computed in a single step from an empty cache.
#[cfg(test)]
pub fn compute_uncached<B: Backend>(
    backend: &B,
    gguf: &Gguf,
    config: &ModelConfig,
    tokens: &[u32],
) -> [Vec<Vec<f32>>; 2] {
    use crate::backend::{AttentionRow, PAGE_TOKENS, StateRun, StateSource};

    let pages = Vec::from_iter(0..tokens.len().div_ceil(PAGE_TOKENS));
    let batch = Batch {
        tokens: tokens.to_vec(),
        rows: (0..tokens.len()).map(|position| AttentionRow { position, pages: &pages }).collect(),
        copies: Vec::new(),
        logit_rows: (0..tokens.len()).collect(),
        hidden_state_rows: (0..tokens.len()).collect(),
        uses_long_rope: vec![
            config.original_context_length.is_some_and(|length| tokens.len() > length);
            tokens.len()
        ],
        state_chains: vec![vec![StateRun {
            rows: 0..tokens.len(),
            source: StateSource::Zero,
            destination: None,
        }]],
    };
    let (capacity, monitor) =
        (CacheCapacity { page_count: pages.len(), state_count: 1 }, LoadMonitor::default());
    let mut decoder =
        Decoder::load(backend, gguf, config, config.get_all_layers(), capacity, &monitor).unwrap();
    decoder.forward(backend, &batch).unwrap();
    let logits = (0..tokens.len()).map(|row| backend.read_logits(decoder.get_logits(), row).unwrap());
    let hidden_states = decoder.read_hidden_states(backend, &batch).unwrap();
    [logits.collect(), hidden_states.chunks(config.hidden_size).map(<[f32]>::to_vec).collect()]
}
