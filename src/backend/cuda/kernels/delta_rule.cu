// The gated delta rule, as `DeltaRuleLayer` in recurrent.rs defines it. It follows rows.cuh. The host defines HEAD_SIZE,
// a multiple of 16, and CONVOLUTION_WIDTH.
//
// `projections` is [row][stride]: the query, key and value channels, and then the gate, beta and alpha from their offsets.
// The kernels work on it in place. `states` is one layer's [slot][slot_stride]: the convolution's history,
// [CONVOLUTION_WIDTH - 1][channel], and then each value head's matrix.
//
// A thread walks a chain of updates with its part of the state in registers, and only ever reads elements of a slot that it
// would write itself. Chains share no written slot, so blocks need no synchronization. Each row is one update, with the same
// arithmetic wherever its run starts and ends.

constexpr unsigned HISTORY_LENGTH = CONVOLUTION_WIDTH - 1;
// The rows that a block loads at once, to amortize the latency of memory over a long chain.
constexpr unsigned TILE_UPDATES = 16;
constexpr unsigned ZERO_STATE = NONE - 1;

// One row of a chain; see metadata.rs.
struct StateUpdate {
    unsigned row;
    // The slot that the state is first loaded from, ZERO_STATE, or NONE to continue from the previous update.
    unsigned source;
    // The slot that the state is then stored to, or NONE.
    unsigned destination;
};

// Calls process(first update, update count) for each tile of the block's chains, in order. `chains` is their count, and
// then the index in `updates` at which each ends.
template <class Process> __device__ inline void for_each_tile(const unsigned* chains, const StateUpdate* updates, Process process) {
    for (unsigned chain = blockIdx.x; chain < chains[0]; chain += gridDim.x) {
        const unsigned end = chains[chain + 1];
        for (unsigned start = chain == 0 ? 0 : chains[chain]; start < end; start += TILE_UPDATES) process(updates + start, min(end - start, TILE_UPDATES));
    }
}

// Replaces each channel by the SiLU of its causal convolution with `weights`, which is [channel][CONVOLUTION_WIDTH].
// The grid is [any count][ceil(channel_count / THREAD_COUNT)]: a thread per channel.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
convolve_channels(float* projections, float* states, const float* weights, const unsigned* chains, const StateUpdate* updates,
                  unsigned stride, unsigned slot_stride, unsigned channel_count) {
    const unsigned channel = blockIdx.y * THREAD_COUNT + threadIdx.x;
    if (channel >= channel_count) return;
    projections += channel, states += channel;
    float taps[CONVOLUTION_WIDTH], history[HISTORY_LENGTH] = {};
#pragma unroll
    for (unsigned tap = 0; tap < CONVOLUTION_WIDTH; tap++) taps[tap] = weights[channel * CONVOLUTION_WIDTH + tap];

    for_each_tile(chains, updates, [&](const StateUpdate* tile, unsigned count) {
        float inputs[TILE_UPDATES];
#pragma unroll
        for (unsigned index = 0; index < TILE_UPDATES; index++) inputs[index] = index < count ? projections[(Offset)tile[index].row * stride] : 0.0f;
#pragma unroll
        for (unsigned index = 0; index < TILE_UPDATES; index++) {
            if (index >= count) break;
            const StateUpdate update = tile[index];
            float sum = 0.0f;
#pragma unroll
            for (unsigned tap = 0; tap < HISTORY_LENGTH; tap++) {
                if (update.source != NONE) history[tap] = update.source == ZERO_STATE ? 0.0f : states[(Offset)update.source * slot_stride + tap * channel_count];
                sum = fmaf(taps[tap], history[tap], sum);
            }
            sum = fmaf(taps[HISTORY_LENGTH], inputs[index], sum);
            projections[(Offset)update.row * stride] = sum * compute_sigmoid(sum);
#pragma unroll
            for (unsigned tap = 0; tap < HISTORY_LENGTH; tap++) {
                history[tap] = tap + 1 < HISTORY_LENGTH ? history[tap + 1] : inputs[index];
                if (update.destination != NONE) states[(Offset)update.destination * slot_stride + tap * channel_count] = history[tap];
            }
        }
    });
}

// Four lanes share a column of a head's matrix, which belongs to one value dimension. A lane has every fourth vector of it.
constexpr unsigned HEAD_VECTORS = HEAD_SIZE / 4, LANE_VECTORS = HEAD_VECTORS / 4;
constexpr unsigned BLOCK_COLUMNS = THREAD_COUNT / 4, HEAD_BLOCKS = (HEAD_SIZE + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
// The threads that load one row of a tile.
constexpr unsigned ROW_THREADS = THREAD_COUNT / TILE_UPDATES;
static_assert(4 * ROW_THREADS == BLOCK_COLUMNS);

// One update's inputs for a block.
struct StagedUpdate {
    float4 query[HEAD_VECTORS], key[HEAD_VECTORS], values[ROW_THREADS];
    float decay, beta;
    StateUpdate update;
};

// destination = factor * source / sqrt(sum of squares + epsilon), by ROW_THREADS adjacent lanes.
__device__ inline void stage_normalized(float4 (&destination)[HEAD_VECTORS], const float* source, float factor, float epsilon) {
    constexpr unsigned PASS_COUNT = (HEAD_VECTORS + ROW_THREADS - 1) / ROW_THREADS;
    const auto get_index = [](unsigned pass) { return pass * ROW_THREADS + threadIdx.x % ROW_THREADS; };
    float4 vectors[PASS_COUNT];
    float square_sum = 0.0f;
#pragma unroll
    for (unsigned pass = 0; pass < PASS_COUNT; pass++) {
        vectors[pass] = get_index(pass) < HEAD_VECTORS ? ((const float4*)source)[get_index(pass)] : float4{};
        square_sum = add_squares(vectors[pass], square_sum);
    }
    factor /= sqrtf(reduce_warp_sum<ROW_THREADS>(square_sum) + epsilon);
#pragma unroll
    for (unsigned pass = 0; pass < PASS_COUNT; pass++) {
        if (get_index(pass) < HEAD_VECTORS) destination[get_index(pass)] = scale_vector(vectors[pass], factor);
    }
}

// a * b + c.
__device__ inline float4 multiply_add_vectors(float4 a, float4 b, float4 c) {
    return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

// The dot product of the column that four lanes share with `vector`.
__device__ inline float multiply_column(const float4 (&column)[LANE_VECTORS], const float4 (&vector)[HEAD_VECTORS]) {
    float4 sums = {};
#pragma unroll
    for (unsigned index = 0; index < LANE_VECTORS; index++) sums = multiply_add_vectors(column[index], vector[4 * index + threadIdx.x % 4], sums);
    return reduce_warp_sum<4>((sums.x + sums.y) + (sums.z + sums.w));
}

// Updates the matrices, and replaces each convolved value channel by S^T q. `matrices` points at those of slot 0, which are
// [value head][8 columns][LANE_VECTORS][lane], so that a warp's accesses are contiguous.
// The grid is [any count][value head count * HEAD_BLOCKS].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
update_states(float* projections, float4* matrices, const float* decay_rates, const float* decay_biases, const unsigned* chains,
              const StateUpdate* updates, unsigned stride, unsigned slot_stride, unsigned beta_offset, unsigned alpha_offset,
              unsigned key_head_count, float epsilon) {
    __shared__ StagedUpdate staged_updates[TILE_UPDATES];
    const unsigned head = blockIdx.y / HEAD_BLOCKS, first_column = blockIdx.y % HEAD_BLOCKS * BLOCK_COLUMNS, column = first_column + threadIdx.x / 4;
    const unsigned query_offset = head % key_head_count * HEAD_SIZE, value_offset = (2 * key_head_count + head) * HEAD_SIZE;
    const auto locate = [&](unsigned slot) { return matrices + (Offset)slot * (slot_stride / 4) + (head * HEAD_SIZE + column / 8 * 8) * HEAD_VECTORS + threadIdx.x % WARP_SIZE; };
    float4 state[LANE_VECTORS] = {};

    for_each_tile(chains, updates, [&](const StateUpdate* tile, unsigned count) {
        // Other warps may still be reading the previous tile.
        __syncthreads();
        {
            // The entries past `count` repeat the last update, and are not applied.
            StagedUpdate& staged = staged_updates[threadIdx.x / ROW_THREADS];
            const StateUpdate update = tile[min(threadIdx.x / ROW_THREADS, count - 1)];
            const float* row = projections + (Offset)update.row * stride;
            const unsigned part = threadIdx.x % ROW_THREADS;
            if (first_column + 4 * part < HEAD_SIZE) staged.values[part] = ((const float4*)(row + value_offset + first_column))[part];
            if (part == 0) {
                const float alpha = row[alpha_offset + head] + decay_biases[head], softplus = alpha > 20.0f ? alpha : log1pf(expf(alpha));
                staged.decay = expf(decay_rates[head] * softplus), staged.beta = compute_sigmoid(row[beta_offset + head]), staged.update = update;
            }
            stage_normalized(staged.query, row + query_offset, 1.0f / sqrtf(HEAD_SIZE), epsilon);
            stage_normalized(staged.key, row + query_offset + key_head_count * HEAD_SIZE, 1.0f, epsilon);
        }
        __syncthreads();
        // A warp has 8 columns, so all of them are in the head or none is.
        if (column >= HEAD_SIZE) return;
#pragma unroll 1
        for (const StagedUpdate* staged = staged_updates; staged < staged_updates + count; staged++) {
            const StateUpdate update = staged->update;
            if (update.source != NONE) {
#pragma unroll
                for (unsigned index = 0; index < LANE_VECTORS; index++) state[index] = update.source == ZERO_STATE ? float4{} : locate(update.source)[index * WARP_SIZE];
            }
#pragma unroll
            for (unsigned index = 0; index < LANE_VECTORS; index++) state[index] = scale_vector(state[index], staged->decay);
            const float delta = staged->beta * (((const float*)staged->values)[threadIdx.x / 4] - multiply_column(state, staged->key));
#pragma unroll
            for (unsigned index = 0; index < LANE_VECTORS; index++) {
                state[index] = multiply_add_vectors(staged->key[4 * index + threadIdx.x % 4], {delta, delta, delta, delta}, state[index]);
            }
            const float result = multiply_column(state, staged->query);
            if (threadIdx.x % 4 == 0) projections[(Offset)update.row * stride + value_offset + column] = result;
            if (update.destination != NONE) {
#pragma unroll
                for (unsigned index = 0; index < LANE_VECTORS; index++) locate(update.destination)[index * WARP_SIZE] = state[index];
            }
        }
    });
}

// output * output_scales[row] = rms_norm(value channels, gains) * silu(gate), for each head. The grid is [row count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
normalize_and_gate(uint2* output, float* output_scales, float* projections, const float4* gains, unsigned stride, unsigned value_offset,
                   unsigned gate_offset, unsigned head_count, unsigned vector_count, float epsilon) {
    static_assert(HEAD_VECTORS <= WARP_SIZE);
    projections += (Offset)blockIdx.x * stride;
    const float4* values = (const float4*)(projections + value_offset);
    // The products replace the gate, whose padding is zero.
    float4* gates = (float4*)(projections + gate_offset);
    const unsigned lane = threadIdx.x % WARP_SIZE;
    for (unsigned head = threadIdx.x / WARP_SIZE; head < head_count; head += WARP_COUNT) {
        const unsigned index = head * HEAD_VECTORS + lane;
        const float4 value = lane < HEAD_VECTORS ? values[index] : float4{}, gate = lane < HEAD_VECTORS ? gates[index] : float4{};
        const float inverse_rms = 1.0f / sqrtf(reduce_warp_sum(add_squares(value, 0.0f)) / HEAD_SIZE + epsilon);
        const float4 silu = multiply_vectors(gate, {compute_sigmoid(gate.x), compute_sigmoid(gate.y), compute_sigmoid(gate.z), compute_sigmoid(gate.w)});
        if (lane < HEAD_VECTORS) gates[index] = multiply_vectors(multiply_vectors(scale_vector(value, inverse_rms), gains[lane]), silu);
    }
    __syncthreads();
    store_scaled_row(output, output_scales, vector_count, [&](unsigned index) { return gates[index]; });
}
