//! The interface between the decoder and a device.

use super::{
    Activation, AttentionParams, Batch, Branch, CacheCapacity, DeltaRuleLayer, DeviceError, DeviceMemory,
    ExpertLayer, ExpertShape, KvShape, LinearSpec, PendingSamples, PerLayerInput, QkTransform,
    RecurrentShape, ResidualUpdate, RopeConfig, SamplerRequest,
};

/// Loads weights, allocates buffers, and runs a decoder's operations and the sampler on one device.
///
/// Operations may only be queued when they return; `read_*` waits for them. Each covers the current rows of a step and
/// writes to buffers that the caller keeps from step to step. A row's result never depends on the other rows.
pub trait Backend: DeviceMemory + Send + Sized + 'static {
    /// A small f32 weight tensor, such as the gains of an RMS norm.
    type Vector: Send;
    /// The matrices and biases of one [`LinearSpec`].
    type Linear: Send;
    /// `[row][width]` f32 values.
    type Tensor: Send;
    /// `[row][input_size]`, in the form that a matrix product reads.
    type LinearInput: Send;
    /// `[row][output_size]` for each part of a linear layer.
    type LinearOutput: Send;
    type RopeTables: Send;
    /// A decoder has one for each distinct [`KvShape`] of its layers, all with the same page ids.
    type KvCache: Send;
    /// The routing and the intermediate values of [`Self::apply_experts`].
    type ExpertWorkspace: Send;
    type RecurrentStates: Send;
    /// What [`Self::run_step`] keeps between the steps of one set of buffers.
    type StepState: Send;
    /// The metadata of the running step.
    type Step<'a>;

    /// Whether the host can schedule a step while the previous one runs.
    const IS_ASYNCHRONOUS: bool;

    fn load_vector(&self, values: Vec<f32>) -> Result<Self::Vector, DeviceError>;

    /// `specs` are in the order of their use.
    fn load_linears(&self, specs: &[LinearSpec]) -> Result<Vec<Self::Linear>, DeviceError>;

    fn create_tensor(&self, width: usize) -> Result<Self::Tensor, DeviceError>;

    fn create_linear_input(&self, input_size: usize) -> Result<Self::LinearInput, DeviceError>;

    fn create_linear_output(
        &self,
        max_rows: usize,
        output_sizes: &[usize],
    ) -> Result<Self::LinearOutput, DeviceError>;

    fn create_rope_tables(&self, config: &RopeConfig) -> Result<Self::RopeTables, DeviceError>;

    fn create_kv_cache(&self, shape: KvShape, page_count: usize) -> Result<Self::KvCache, DeviceError>;

    fn create_expert_workspace(&self, shape: ExpertShape) -> Result<Self::ExpertWorkspace, DeviceError>;

    fn create_recurrent_states(
        &self,
        shape: RecurrentShape,
        slot_count: usize,
    ) -> Result<Self::RecurrentStates, DeviceError>;

    /// For batches whose page ids and state slots are within `capacity`.
    fn create_step_state(&self, capacity: CacheCapacity) -> Self::StepState;

    /// Runs the operations of `forward` on `batch`, which has at least one row.
    ///
    /// A backend may replay the operations of an earlier call with the same `state` instead of calling `forward`. So
    /// `forward` must always use the same buffers, and may depend on `batch` only through whether `logit_rows` and
    /// `hidden_state_rows` are empty.
    fn run_step(
        &self,
        state: &mut Self::StepState,
        batch: &Batch,
        forward: impl FnMut(&mut Self::Step<'_>) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError>;

    /// `residual[row] = scale × table[token of row]`.
    fn embed_tokens(
        &self,
        step: &Self::Step<'_>,
        table: &Self::Linear,
        scale: f32,
        residual: &mut Self::Tensor,
    ) -> Result<(), DeviceError>;

    /// `residual += update`, then `output = rms_norm(residual, gains)`, or without `gains` a copy of `residual`.
    fn add_and_normalize(
        &self,
        step: &Self::Step<'_>,
        residual: &mut Self::Tensor,
        update: Option<ResidualUpdate<Self>>,
        gains: Option<&Self::Vector>,
        epsilon: f32,
        output: &mut Self::LinearInput,
    ) -> Result<(), DeviceError>;

    fn apply_linear(
        &self,
        step: &Self::Step<'_>,
        linear: &Self::Linear,
        input: &mut Self::LinearInput,
        output: &mut Self::LinearOutput,
    ) -> Result<(), DeviceError>;

    /// `output = activation(gate) × up`, for the two parts of `gate_up`. Only a linear layer whose result goes to
    /// [`Self::add_and_normalize`] or [`Self::merge_branches`] may read `output`.
    fn apply_gate(
        &self,
        step: &Self::Step<'_>,
        activation: Activation,
        gate_up: &Self::LinearOutput,
        output: &mut Self::LinearInput,
    ) -> Result<(), DeviceError>;

    /// Like [`Self::apply_gate`], for the single part of `gate` and with `input` in place of the up values.
    fn apply_per_layer_gate(
        &self,
        step: &Self::Step<'_>,
        activation: Activation,
        gate: &Self::LinearOutput,
        input: PerLayerInput<Self>,
        output: &mut Self::LinearInput,
    ) -> Result<(), DeviceError>;

    /// Routes each row of the normalized `input` by its `router_logits`, which have one part with an output per expert,
    /// and sums the weighted outputs of its experts in index order. `output` goes to
    /// [`Self::add_and_normalize`] or [`Self::merge_branches`]. It is not finite for a row whose logits are not.
    fn apply_experts(
        &self,
        step: &Self::Step<'_>,
        experts: ExpertLayer<Self>,
        router_logits: &Self::LinearOutput,
        input: &mut Self::LinearInput,
        workspace: &mut Self::ExpertWorkspace,
        output: &mut Self::LinearOutput,
    ) -> Result<(), DeviceError>;

    /// `routed = norm(routed) + sigmoid(shared_gate) × norm(shared)`, where an absent norm or gate is omitted.
    /// `shared_gate` has one part with one output. The sum goes to [`Self::add_and_normalize`].
    fn merge_branches(
        &self,
        step: &Self::Step<'_>,
        routed: Branch<Self>,
        shared: Branch<Self>,
        shared_gate: Option<&Self::LinearOutput>,
        epsilon: f32,
    ) -> Result<(), DeviceError>;

    /// Advances the batch's recurrent states by all its rows. `projections` has the parts of
    /// [`RecurrentShape::list_projection_sizes`], and may be overwritten. `output` is `[row][value head][head_size]`.
    fn apply_delta_rule(
        &self,
        step: &Self::Step<'_>,
        layer: DeltaRuleLayer<Self>,
        projections: &mut Self::LinearOutput,
        states: &mut Self::RecurrentStates,
        output: &mut Self::LinearInput,
    ) -> Result<(), DeviceError>;

    /// `logits = limit × tanh(logits / limit)`, for a single part.
    fn cap_logits(
        &self,
        step: &Self::Step<'_>,
        limit: f32,
        logits: &mut Self::LinearOutput,
    ) -> Result<(), DeviceError>;

    /// Makes `tables` cover the positions of the step.
    fn update_rope_tables(
        &self,
        step: &Self::Step<'_>,
        tables: &mut Self::RopeTables,
    ) -> Result<(), DeviceError>;

    /// Transforms the heads of `qkv`, stores its keys and values, and then applies the batch's page copies.
    ///
    /// `qkv` has all rows of the batch, in three parts or with an output gate in four. A layer that reads the keys and
    /// values of an earlier one passes only the query part, with the current rows, and nothing is stored or copied.
    fn store_keys_values(
        &self,
        step: &Self::Step<'_>,
        params: AttentionParams,
        transform: QkTransform<Self>,
        qkv: &mut Self::LinearOutput,
        cache: &mut Self::KvCache,
    ) -> Result<(), DeviceError>;

    /// Causal attention for the queries that [`Self::store_keys_values`] left in `qkv`, which may be overwritten.
    ///
    /// `sinks` has a score per query head that joins each softmax without a value, and is not multiplied by
    /// `params.scale`. The sigmoid of an output gate multiplies the result.
    fn compute_attention(
        &self,
        step: &mut Self::Step<'_>,
        params: AttentionParams,
        sinks: Option<&Self::Vector>,
        qkv: &mut Self::LinearOutput,
        cache: &Self::KvCache,
        output: &mut Self::LinearInput,
    ) -> Result<(), DeviceError>;

    /// Restricts the rest of the step to the batch's logit rows, of which there must be at least one.
    /// An operation then selects those rows from each input that has all rows of the batch.
    fn select_logit_rows(&self, step: &mut Self::Step<'_>);

    /// Copies the step's current rows from `source`, which has all rows of the batch.
    fn gather_rows(
        &self,
        step: &Self::Step<'_>,
        source: &Self::Tensor,
        destination: &mut Self::Tensor,
    ) -> Result<(), DeviceError>;

    /// Copies the first `row_count` rows of a tensor on `peer` to this device, between two steps.
    fn copy_from_peer(
        &self,
        peer: &Self,
        source: &Self::Tensor,
        row_count: usize,
        destination: &mut Self::Tensor,
    ) -> Result<(), DeviceError>;

    /// `[row_count][width]`.
    fn read_tensor(&self, tensor: &Self::Tensor, row_count: usize) -> Result<Vec<f32>, DeviceError>;

    /// One row of a linear layer with a single part.
    fn read_logits(&self, logits: &Self::LinearOutput, row: usize) -> Result<Vec<f32>, DeviceError>;

    /// Each row of a request is a logits buffer on this device and a row index in it. The result waits for all
    /// queued operations, even if there is no request.
    fn launch_sampler(
        &self,
        requests: &[SamplerRequest<(&Self::LinearOutput, usize)>],
    ) -> Result<PendingSamples, DeviceError>;
}
