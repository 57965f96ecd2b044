// Definitions shared by all kernels. The host defines THREAD_COUNT, the block size of a module's kernels.
// Every thread of a block reaches every barrier, and every lane of a warp every warp-level instruction.

constexpr unsigned WARP_SIZE = 32, ALL_LANES = 0xffffffffu, WARP_COUNT = THREAD_COUNT / WARP_SIZE;
constexpr unsigned PAGE_TOKENS = 16;
constexpr float MAX_HALF = 65504.0f, LOG2_E = 1.44269504f;
// An absent slot, page, row or token.
constexpr unsigned NONE = 0xffffffffu;

// A buffer may have more than 2^32 elements.
typedef unsigned long long Offset;

// One row of a step; see metadata.rs. A padding row has `context_length` 0 and `slot` NONE.
struct RowMetadata {
    unsigned token : 31;
    unsigned uses_long_rope : 1;
    // The row's position + 1.
    unsigned context_length;
    // page * PAGE_TOKENS + position % PAGE_TOKENS.
    unsigned slot;
    // The index of its page table in the step's metadata words.
    unsigned page_table_offset;
};

// Consecutive entries of the assignments grouped by expert, which one block multiplies; see routing.cu.
struct ExpertGroup {
    unsigned expert, first_entry, entry_count;
};

// Iterates over the calling thread's share of 0..count.
#define FOR_BLOCK_STRIDE(index, count) for (unsigned index = threadIdx.x; index < (count); index += THREAD_COUNT)

__device__ inline float get_infinity() { return __uint_as_float(0x7f800000u); }

// The batch row of a step's current row `index`. `row_indices` is null while all rows are current.
__device__ inline unsigned get_batch_row(const unsigned* row_indices, unsigned index) { return row_indices ? row_indices[index] : index; }

__device__ inline float approximate_exp(float x) { return approximate_exp2(LOG2_E * x); }

__device__ inline float compute_sigmoid(float x) { return __fdividef(1.0f, 1.0f + approximate_exp(-x)); }

// Combines the values of each LANE_COUNT adjacent lanes, a power of two, and returns the result to all of them.
template <unsigned LANE_COUNT = WARP_SIZE, class T, class Combine> __device__ inline T reduce_warp(T value, Combine combine) {
#pragma unroll
    for (unsigned mask = LANE_COUNT / 2; mask > 0; mask /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, mask));
    return value;
}

template <unsigned LANE_COUNT = WARP_SIZE> __device__ inline float reduce_warp_sum(float value) {
    return reduce_warp<LANE_COUNT>(value, [](float a, float b) { return a + b; });
}

// Ignores NaN.
template <unsigned LANE_COUNT = WARP_SIZE> __device__ inline float reduce_warp_max(float value) {
    return reduce_warp<LANE_COUNT>(value, [](float a, float b) { return fmaxf(a, b); });
}

// Combines one value per thread in a fixed order, and returns the result to every thread.
template <class T, class Combine> __device__ inline T reduce_block(T value, T identity, Combine combine) {
    __shared__ T warp_results[WARP_COUNT];
    const unsigned lane = threadIdx.x % WARP_SIZE;
    value = reduce_warp(value, combine);
    // Other warps may still be reading the previous reduction.
    __syncthreads();
    if (lane == 0) warp_results[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    return reduce_warp(lane < WARP_COUNT ? warp_results[lane] : identity, combine);
}

__device__ inline float reduce_block_sum(float value) {
    return reduce_block(value, 0.0f, [](float a, float b) { return a + b; });
}

// Ignores NaN.
__device__ inline float reduce_block_max(float value) {
    return reduce_block(value, -get_infinity(), [](float a, float b) { return fmaxf(a, b); });
}
