// Routes rows to experts, and sums the experts' outputs. It follows rows.cuh. The host defines MAX_EXPERT_COUNT.
//
// Assignment row * active_count + rank pairs a row with the rank-th of its experts in index order. Each intermediate
// matrix has one row per assignment. The entries are the assignments grouped by expert, in an order that atomics decide.
// No result depends on that order, because the rows of a matrix product are independent.

// A lane has one bit for each of its experts.
static_assert(MAX_EXPERT_COUNT <= 32 * WARP_SIZE);

// `ExpertWeighting` in experts.rs.
enum Weighting : unsigned { SOFTMAX_OVER_SELECTED, SOFTMAX_OVER_ALL, SIGMOID_ON_INPUT };

// An integer with the order of `logit`. Adding 0 turns -0 into 0.
__device__ inline unsigned get_sort_key(float logit) {
    const unsigned bits = __float_as_uint(logit + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The `active_count` experts with the largest logits, in ascending order over the first lanes; NONE in the others.
__device__ inline unsigned select_experts(const float* logits, unsigned expert_count, unsigned active_count) {
    const unsigned lane = threadIdx.x % WARP_SIZE;
    unsigned is_selected = 0, unsorted = NONE, sorted = NONE;
    for (unsigned rank = 0; rank < active_count; rank++) {
        unsigned best = NONE, best_key = 0;
        for (unsigned expert = lane; expert < expert_count; expert += WARP_SIZE) {
            const unsigned key = get_sort_key(logits[expert]);
            if (!(is_selected >> expert / WARP_SIZE & 1) && (best == NONE || key > best_key)) best = expert, best_key = key;
        }
        const unsigned max_key = __reduce_max_sync(ALL_LANES, best_key);
        const unsigned expert = __reduce_min_sync(ALL_LANES, best_key == max_key ? best : NONE);
        if (expert == best) is_selected |= 1u << expert / WARP_SIZE;
        if (lane == rank) unsorted = expert;
    }
    for (unsigned rank = 0; rank < active_count; rank++) {
        const unsigned expert = __reduce_min_sync(ALL_LANES, unsorted);
        if (expert == unsorted) unsorted = NONE;
        if (lane == rank) sorted = expert;
    }
    return sorted;
}

// For each assignment, stores its expert and the factors of that expert's input and output. The input's factor includes
// `input_scale`. A padding row gets the expert NONE, so that it makes no block read weights.
// `logits` is [current row][logit_stride]; `expert_scales` may be null.
// The grid is [ceil(row_count / WARP_COUNT)]: a warp per row.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
route_rows(unsigned* experts, float* input_factors, float* output_factors, const float* logits, const float* expert_scales,
           const RowMetadata* rows, const unsigned* row_indices, unsigned row_count, unsigned logit_stride, unsigned expert_count,
           unsigned active_count, unsigned weighting, float input_scale) {
    const unsigned row = blockIdx.x * WARP_COUNT + threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
    if (row >= row_count) return;
    logits += row * logit_stride;
    const unsigned expert = select_experts(logits, expert_count, active_count);
    const float logit = lane < active_count ? logits[expert] : -get_infinity();
    const float max_logit = reduce_warp_max(logit), weight = approximate_exp(logit - max_logit);

    // `zero` is NaN if a logit is not finite.
    float all_weights = 0.0f, zero = 0.0f;
    for (unsigned index = lane; index < expert_count; index += WARP_SIZE) {
        all_weights += approximate_exp(logits[index] - max_logit);
        zero += 0.0f * logits[index];
    }
    const float weight_sum = reduce_warp_sum(weighting == SOFTMAX_OVER_ALL ? all_weights : weight);
    zero = reduce_warp_sum(zero);
    if (lane >= active_count) return;

    const unsigned assignment = row * active_count + lane;
    const bool is_sigmoid = weighting == SIGMOID_ON_INPUT;
    experts[assignment] = rows[get_batch_row(row_indices, row)].context_length == 0 ? NONE : expert;
    input_factors[assignment] = input_scale * (is_sigmoid ? compute_sigmoid(logit) : 1.0f);
    output_factors[assignment] = (is_sigmoid ? 1.0f : weight / weight_sum) * (expert_scales ? expert_scales[expert] : 1.0f) + zero;
}

// Fills `entries`, and divides each expert's into groups of up to `group_size`. The rest of the `max_group_count` groups,
// which must suffice for any routing, are empty. The grid is one block.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
group_assignments(ExpertGroup* groups, unsigned* __restrict__ entries, const unsigned* __restrict__ experts, unsigned assignment_count,
                  unsigned expert_count, unsigned group_size, unsigned max_group_count) {
    // Each expert's entry count, and then the index of its next entry.
    __shared__ unsigned counters[MAX_EXPERT_COUNT], entry_total, group_total;
    FOR_BLOCK_STRIDE(expert, expert_count) counters[expert] = 0;
    if (threadIdx.x == 0) entry_total = 0, group_total = 0;
    __syncthreads();
    FOR_BLOCK_STRIDE(assignment, assignment_count) {
        if (experts[assignment] != NONE) atomicAdd(&counters[experts[assignment]], 1);
    }
    __syncthreads();
    FOR_BLOCK_STRIDE(expert, expert_count) {
        const unsigned count = counters[expert], first_entry = atomicAdd(&entry_total, count);
        unsigned group = atomicAdd(&group_total, (count + group_size - 1) / group_size);
        for (unsigned start = 0; start < count; start += group_size) groups[group++] = {expert, first_entry + start, min(count - start, group_size)};
        counters[expert] = first_entry;
    }
    __syncthreads();
    FOR_BLOCK_STRIDE(assignment, assignment_count) {
        if (experts[assignment] != NONE) entries[atomicAdd(&counters[experts[assignment]], 1)] = assignment;
    }
    FOR_BLOCK_STRIDE(index, max_group_count - group_total) groups[group_total + index] = {};
}

// output[row] = the sum over the row's assignments, in order, of output_factors[assignment] * values[assignment].
// The grid is [row count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
sum_experts(float4* output, const float4* values, const float* output_factors, const unsigned* experts, unsigned active_count, unsigned vector_count) {
    // The values of a padding row are stale.
    const unsigned first = blockIdx.x * active_count, end = experts[first] == NONE ? first : first + active_count;
    FOR_BLOCK_STRIDE(index, vector_count) {
        float4 sum = {};
#pragma unroll 4
        for (unsigned assignment = first; assignment < end; assignment++) {
            sum = add_vectors(sum, scale_vector(values[(Offset)assignment * vector_count + index], output_factors[assignment]));
        }
        output[(Offset)blockIdx.x * vector_count + index] = sum;
    }
}
