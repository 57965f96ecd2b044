// Helpers for kernels that give each row a block. Rows are zero-padded to a multiple of 128 values, and `vector_count`
// is the padded width / 4. An f16 row is the input of a matrix product.

__device__ inline float4 scale_vector(float4 a, float factor) { return {a.x * factor, a.y * factor, a.z * factor, a.w * factor}; }
__device__ inline float4 multiply_vectors(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 add_vectors(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float add_squares(float4 a, float sum) { return fmaf(a.w, a.w, fmaf(a.z, a.z, fmaf(a.y, a.y, fmaf(a.x, a.x, sum)))); }
__device__ inline uint2 convert_to_halves(float4 a) { return {pack_half2(a.x, a.y), pack_half2(a.z, a.w)}; }

// `row_scales` may be null.
__device__ inline float get_row_scale(const float* row_scales) { return row_scales ? row_scales[blockIdx.x] : 1.0f; }

// Stores the block's row, `get_vector(index)` for each index, as f16 values that `output_scales[row]` multiplies.
// The scale is 1, or the power of two that brings the row into f16's range, which Gemma's activations exceed.
template <class GetVector>
__device__ inline void store_scaled_row(uint2* __restrict__ output, float* output_scales, unsigned vector_count, GetVector get_vector) {
    output += (Offset)blockIdx.x * vector_count;
    float scale = 1.0f;
    // A second pass is rare. As a loop, it adds no code to compile.
#pragma unroll 1
    for (;;) {
        const float inverse_scale = 1.0f / scale;
        float max_magnitude = 0.0f;
#pragma unroll 4
        FOR_BLOCK_STRIDE(index, vector_count) {
            const float4 value = get_vector(index);
            max_magnitude = fmaxf(max_magnitude, fmaxf(fmaxf(fabsf(value.x), fabsf(value.y)), fmaxf(fabsf(value.z), fabsf(value.w))));
            output[index] = convert_to_halves(scale_vector(value, inverse_scale));
        }
        if (scale != 1.0f || (max_magnitude = reduce_block_max(max_magnitude)) <= MAX_HALF) break;
        // The largest power of two up to max_magnitude / 2^14, which is at least 2.
        scale = __uint_as_float((__float_as_uint(max_magnitude) & 0x7f800000u) - (14u << 23));
    }
    if (threadIdx.x == 0) output_scales[blockIdx.x] = scale;
}
