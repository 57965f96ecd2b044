// The kernels of a dense matrix in one packed format. They follow packed.cuh.

// output[row][output_stride] = alpha * input[row][chunk_count * CHUNK_COLUMNS] * weights^T.
// The grid is [ceil(row_count / ROW_COUNT)][tile count / WARP_COUNT]; a warp owns one tile of weights.
template <unsigned ROW_COUNT>
__device__ inline void multiply_packed(float* output, const uint4* input, const uint4* weights, unsigned row_count,
                                       unsigned chunk_count, unsigned output_stride, float alpha) {
    const unsigned tile = blockIdx.y * WARP_COUNT + threadIdx.x / WARP_SIZE, first_row = blockIdx.x * ROW_COUNT;
    const InputRows<ROW_COUNT> rows(input, row_count - first_row, chunk_count, [&](unsigned row) { return first_row + row; });
    multiply_tile(rows, weights + (Offset)tile * chunk_count * CHUNK_VECTORS, chunk_count)
        .store_sums(row_count - first_row, [&](unsigned row, float2 sums) {
            float* outputs = output + (Offset)(first_row + row) * output_stride + tile * TILE_ROWS + get_lane_output();
            outputs[0] = alpha * sums.x, outputs[8] = alpha * sums.y;
        });
}

#define DEFINE_MULTIPLY(ROW_COUNT)                                                                                      \
    extern "C" __global__ void __launch_bounds__(THREAD_COUNT)                                                          \
    multiply_##ROW_COUNT##_rows(float* output, const uint4* input, const uint4* weights, unsigned row_count,            \
                                unsigned chunk_count, unsigned output_stride, float alpha) {                            \
        multiply_packed<ROW_COUNT>(output, input, weights, row_count, chunk_count, output_stride, alpha);               \
    }
DEFINE_MULTIPLY(8)
DEFINE_MULTIPLY(16)
DEFINE_MULTIPLY(32)

// Writes the weights as a row-major f16 matrix for cuBLASLt. The grid is [chunk_count][tile count / WARP_COUNT].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT) expand_weights(uint4* matrix, const uint4* weights, unsigned chunk_count) {
    // Staged in shared memory, so that global stores are contiguous.
    __shared__ uint4 staged[WARP_COUNT * TILE_ROWS][PADDED_ROW_VECTORS];
    const unsigned warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
    const LaneWeights lane_weights(weights + ((Offset)(blockIdx.y * WARP_COUNT + warp) * chunk_count + blockIdx.x) * CHUNK_VECTORS, lane);
#pragma unroll
    for (unsigned pair = 0; pair < 4 * CHUNK_STEPS; pair++) {
        ((unsigned*)&staged[warp * TILE_ROWS + lane / 4 + 8 * (pair % 2)][pair / 2])[lane % 4] = lane_weights.dequantize_pair(pair);
    }
    __syncthreads();
    FOR_BLOCK_STRIDE(index, WARP_COUNT * TILE_ROWS * HALF_ROW_VECTORS) {
        const unsigned row = index / HALF_ROW_VECTORS, vector = index % HALF_ROW_VECTORS;
        matrix[((Offset)(blockIdx.y * WARP_COUNT * TILE_ROWS + row) * chunk_count + blockIdx.x) * HALF_ROW_VECTORS + vector] = staged[row][vector];
    }
}

// residual[row] = scale * weights[the row's token]. The grid is [row count]; four threads share a chunk.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
embed_tokens(float2* residual, const uint4* weights, const RowMetadata* rows, unsigned vocab_size, unsigned chunk_count, float scale) {
    const unsigned token = min(rows[blockIdx.x].token, vocab_size - 1);
    FOR_BLOCK_STRIDE(index, 4 * chunk_count) {
        const unsigned chunk = index / 4, quad_lane = index % 4;
        const LaneWeights lane_weights(weights + ((Offset)(token / TILE_ROWS) * chunk_count + chunk) * CHUNK_VECTORS, token % 8 * 4 + quad_lane);
        float2* columns = residual + ((Offset)blockIdx.x * chunk_count + chunk) * (CHUNK_COLUMNS / 2) + quad_lane;
#pragma unroll
        for (unsigned pair = 0; pair < 4 * CHUNK_STEPS; pair += 2) {
            const unsigned halves = token % TILE_ROWS < 8 ? lane_weights.dequantize_pair(pair) : lane_weights.dequantize_pair(pair + 1);
            columns[2 * pair] = {scale * convert_half_to_float(halves), scale * convert_half_to_float(halves >> 16)};
        }
    }
}
