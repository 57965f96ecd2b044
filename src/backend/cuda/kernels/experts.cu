// The matrix products of a mixture of experts in one packed format. They follow packed.cuh; routing.cu describes
// assignments and groups.
//
// For each assignment a of a group, with the group's expert e:
//   output[a] = input_scales[a] * input[a / assignments_per_row] * weights[e]^T + biases[e]
// `weights` is [expert][tile][chunk]. `output` and `biases` have rows of `output_stride` values, and `biases` may be null.
// The grid is [group count][an expert's tile count / the tiles of a block], so the blocks that read the same weights run
// together, and all but the first find them in the L2 cache.

// Multiplies the block's `input` by two consecutive tiles of `weights` per warp. For many rows, where arithmetic is
// the bottleneck: each input fragment serves two products, and the weights bypass shared memory to leave it to the input.
template <unsigned ROW_COUNT>
__device__ inline void multiply_tile_pair(TileSums<ROW_COUNT> (&sums)[2], InputRows<ROW_COUNT> input, unsigned row_count, const uint4* weights, unsigned chunk_count) {
    // Rows are skipped in multiples of this many groups of 8, which leaves independent instructions to overlap.
    constexpr unsigned SKIP_GROUPS = 4;
    __shared__ typename InputRows<ROW_COUNT>::Chunk stages[2];
    const auto load_weights = [&](unsigned tile, unsigned chunk) { return LaneWeights(weights + (tile * chunk_count + chunk) * CHUNK_VECTORS, threadIdx.x % WARP_SIZE); };

    input.copy_next_chunk(stages[0]);
    commit_copies();
    LaneWeights next[2] = {load_weights(0, 0), load_weights(1, 0)};
#pragma unroll 1
    for (unsigned chunk = 0; chunk < chunk_count; chunk++) {
        const LaneWeights current[2] = {next[0], next[1]};
        wait_for_copies<0>();
        __syncthreads();
        if (chunk + 1 < chunk_count) {
            input.copy_next_chunk(stages[(chunk + 1) % 2]);
            commit_copies();
            next[0] = load_weights(0, chunk + 1), next[1] = load_weights(1, chunk + 1);
        }
#pragma unroll
        for (unsigned step = 0; step < CHUNK_STEPS; step += 2) {
            // [step][tile]
            uint4 fragments[4];
#pragma unroll
            for (unsigned index = 0; index < 4; index++) fragments[index] = current[index % 2].dequantize_fragment(step + index / 2);
#pragma unroll
            for (unsigned first_group = 0; first_group < ROW_COUNT / 8; first_group += SKIP_GROUPS) {
                if (first_group > 0 && 8 * first_group >= row_count) continue;
                uint4 inputs[SKIP_GROUPS];
#pragma unroll
                for (unsigned group = 0; group < SKIP_GROUPS; group++) inputs[group] = input.load_steps(stages[chunk % 2], first_group + group, step);
#pragma unroll
                for (unsigned index = 0; index < 4; index++) {
#pragma unroll
                    for (unsigned group = 0; group < SKIP_GROUPS; group++) sums[index % 2].add_step(first_group + group, step + index / 2, fragments[index], inputs[group]);
                }
            }
        }
    }
}

// A group has at most ROW_COUNT entries, and a warp owns WARP_TILES tiles of weights.
template <unsigned ROW_COUNT, unsigned WARP_TILES>
__device__ inline void multiply_group(float* output, const uint4* input, const float* input_scales, const uint4* weights, const float* biases,
                                      const ExpertGroup* groups, const unsigned* entries, unsigned assignments_per_row, unsigned chunk_count,
                                      unsigned output_stride) {
    const ExpertGroup group = groups[blockIdx.x];
    if (group.entry_count == 0) return;
    const unsigned first_tile = (blockIdx.y * WARP_COUNT + threadIdx.x / WARP_SIZE) * WARP_TILES;
    weights += ((Offset)group.expert * gridDim.y * WARP_COUNT * WARP_TILES + first_tile) * chunk_count * CHUNK_VECTORS;
    entries += group.first_entry;

    const InputRows<ROW_COUNT> rows(input, group.entry_count, chunk_count, [&](unsigned row) { return entries[row] / assignments_per_row; });
    TileSums<ROW_COUNT> sums[WARP_TILES];
    if constexpr (WARP_TILES == 1) sums[0] = multiply_tile(rows, weights, chunk_count);
    else multiply_tile_pair(sums, rows, group.entry_count, weights, chunk_count);
#pragma unroll
    for (unsigned tile = 0; tile < WARP_TILES; tile++) {
        // Read-only loads may move ahead of the stores.
        const unsigned column = (first_tile + tile) * TILE_ROWS + get_lane_output();
        const auto get_bias = [&](unsigned offset) { return biases ? __ldg(biases + group.expert * output_stride + column + offset) : 0.0f; };
        const float2 bias = {get_bias(0), get_bias(8)};
        sums[tile].store_sums(group.entry_count, [&](unsigned row, float2 row_sums) {
            const unsigned assignment = __ldg(entries + row);
            const float scale = __ldg(input_scales + assignment);
            float* outputs = output + (Offset)assignment * output_stride + column;
            outputs[0] = fmaf(scale, row_sums.x, bias.x), outputs[8] = fmaf(scale, row_sums.y, bias.y);
        });
    }
}

#define DEFINE_MULTIPLY(ROW_COUNT, WARP_TILES)                                                                          \
    extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 2)                                                       \
    multiply_groups_of_##ROW_COUNT(float* output, const uint4* input, const float* input_scales, const uint4* weights,  \
                                   const float* biases, const ExpertGroup* groups, const unsigned* entries,             \
                                   unsigned assignments_per_row, unsigned chunk_count, unsigned output_stride) {        \
        multiply_group<ROW_COUNT, WARP_TILES>(output, input, input_scales, weights, biases, groups, entries,            \
                                              assignments_per_row, chunk_count, output_stride);                         \
    }
DEFINE_MULTIPLY(8, 1)
DEFINE_MULTIPLY(16, 1)
DEFINE_MULTIPLY(64, 2)
