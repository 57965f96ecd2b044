// Operations on whole rows, one block per row. They follow rows.cuh.

__device__ inline float compute_inverse_rms(float thread_square_sum, unsigned width, float epsilon) {
    return 1.0f / sqrtf(reduce_block_sum(thread_square_sum) / width + epsilon);
}

// The block's row of a linear layer's output, times its pending scale, and normalized unless `gains` is null.
struct BranchRow {
    const float4 *values, *gains;
    float scale;

    __device__ BranchRow(const float4* matrix, const float* row_scales, const float4* gains, unsigned vector_count, unsigned width, float epsilon)
        : values(matrix + (Offset)blockIdx.x * vector_count), gains(gains), scale(get_row_scale(row_scales)) {
        if (!gains) return;
        float square_sum = 0.0f;
        FOR_BLOCK_STRIDE(index, vector_count) square_sum = add_squares(scale_vector(values[index], scale), square_sum);
        scale *= compute_inverse_rms(square_sum, width, epsilon);
    }

    __device__ float4 get_vector(unsigned index, float factor) const {
        const float4 scaled = scale_vector(values[index], scale * factor);
        return gains ? multiply_vectors(scaled, gains[index]) : scaled;
    }
};

// residual = residual_scale * (residual + update_scale * update), unless `update` is null; see BranchRow.
// Then output = output_scale * rms_norm(residual, gains), or if `gains` is null, output * output_scales[row] = residual.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
add_and_normalize(uint2* output, float* output_scales, float4* residual, const float4* update, const float* update_scales,
                  const float4* update_gains, const float4* gains, unsigned vector_count, unsigned width, float epsilon,
                  float update_scale, float residual_scale, float output_scale) {
    residual += (Offset)blockIdx.x * vector_count;
    const BranchRow update_row(update, update_scales, update_gains, vector_count, width, epsilon);
    float square_sum = 0.0f;
    FOR_BLOCK_STRIDE(index, vector_count) {
        float4 sum = residual[index];
        if (update) residual[index] = sum = scale_vector(add_vectors(sum, update_row.get_vector(index, update_scale)), residual_scale);
        square_sum = add_squares(sum, square_sum);
    }
    if (!gains) return store_scaled_row(output, output_scales, vector_count, [&](unsigned index) { return residual[index]; });
    const float scale = output_scale * compute_inverse_rms(square_sum, width, epsilon);
    FOR_BLOCK_STRIDE(index, vector_count) {
        output[(Offset)blockIdx.x * vector_count + index] = convert_to_halves(multiply_vectors(scale_vector(residual[index], scale), gains[index]));
    }
}

// routed = routed + sigmoid(gates[row][0]) * shared; see BranchRow. `gates` is [row][gate_stride], or null.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
merge_branches(float4* routed, const float* routed_scales, const float4* routed_gains, const float4* shared, const float* shared_scales,
               const float4* shared_gains, const float* gates, unsigned gate_stride, unsigned vector_count, unsigned width, float epsilon) {
    const BranchRow routed_row(routed, routed_scales, routed_gains, vector_count, width, epsilon);
    const BranchRow shared_row(shared, shared_scales, shared_gains, vector_count, width, epsilon);
    const float gate = gates ? compute_sigmoid(gates[blockIdx.x * gate_stride]) : 1.0f;
    FOR_BLOCK_STRIDE(index, vector_count) {
        routed[(Offset)blockIdx.x * vector_count + index] = add_vectors(routed_row.get_vector(index, 1.0f), shared_row.get_vector(index, gate));
    }
}

// `Activation` in layer.rs.
enum Activation : unsigned { SILU, GELU, CLAMPED_SILU };

// activation(gate) * up. Every activation is x * sigmoid(slope * x), since (1 + tanh y) / 2 = sigmoid 2y.
__device__ inline float compute_gated(float gate, float up, unsigned activation) {
    constexpr float GELU_SLOPE = 1.5957692f, LIMIT = 7.0f;
    float slope = activation == GELU ? fmaf(gate * gate, 0.044715f * GELU_SLOPE, GELU_SLOPE) : 1.0f;
    if (activation == CLAMPED_SILU) {
        // Unlike fminf, a comparison keeps NaN.
        gate = gate > LIMIT ? LIMIT : gate;
        up = (up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up) + 1.0f;
        slope = 1.702f;
    }
    return gate * compute_sigmoid(slope * gate) * up;
}

__device__ inline float4 compute_gated(float4 gate, float4 up, unsigned activation) {
    return {compute_gated(gate.x, up.x, activation), compute_gated(gate.y, up.y, activation), compute_gated(gate.z, up.z, activation), compute_gated(gate.w, up.w, activation)};
}

// output * output_scales[row] = activation(gate) * up, where `gate_up` is [row][gate, up][vector_count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
apply_gate(uint2* __restrict__ output, float* output_scales, const float4* __restrict__ gate_up, unsigned vector_count, unsigned activation) {
    gate_up += (Offset)blockIdx.x * 2 * vector_count;
    store_scaled_row(output, output_scales, vector_count, [&](unsigned index) { return compute_gated(gate_up[index], gate_up[vector_count + index], activation); });
}

// output * output_scales[row] = activation(gates) * (rms_norm(projections, gains) + embeddings). The last two point
// at the layer's `width` values in the first batch row, and have rows of `input_stride` values.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
apply_per_layer_gate(uint2* output, float* output_scales, const float4* gates, const float* projections, const float* embeddings, const float* gains,
                     const unsigned* row_indices, unsigned input_stride, unsigned vector_count, unsigned width, unsigned activation, float epsilon) {
    const Offset input_offset = (Offset)get_batch_row(row_indices, blockIdx.x) * input_stride;
    projections += input_offset, embeddings += input_offset, gates += (Offset)blockIdx.x * vector_count;
    float square_sum = 0.0f;
    FOR_BLOCK_STRIDE(column, width) square_sum = fmaf(projections[column], projections[column], square_sum);
    const float inverse_rms = compute_inverse_rms(square_sum, width, epsilon);
    const auto get_input = [&](unsigned column) { return column < width ? fmaf(projections[column] * inverse_rms, gains[column], embeddings[column]) : 0.0f; };
    store_scaled_row(output, output_scales, vector_count, [&](unsigned index) {
        return compute_gated(gates[index], float4{get_input(4 * index), get_input(4 * index + 1), get_input(4 * index + 2), get_input(4 * index + 3)}, activation);
    });
}

// values[row] = values[row] * row_scales[row] + bias. Either may be null.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
scale_and_add_bias(float4* values, const float* row_scales, const float4* bias, unsigned vector_count) {
    values += (Offset)blockIdx.x * vector_count;
    const float scale = get_row_scale(row_scales);
    FOR_BLOCK_STRIDE(index, vector_count) values[index] = add_vectors(scale_vector(values[index], scale), bias ? bias[index] : float4{});
}

// logits = limit * tanh(logits / limit). The grid is [row count][ceil(vector_count / THREAD_COUNT)].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT) cap_logits(float4* logits, unsigned vector_count, float limit) {
    const unsigned index = blockIdx.y * THREAD_COUNT + threadIdx.x;
    if (index >= vector_count) return;
    float4& vector = logits[(Offset)blockIdx.x * vector_count + index];
    const float4 scaled = scale_vector(vector, 1.0f / limit);
    vector = scale_vector({tanhf(scaled.x), tanhf(scaled.y), tanhf(scaled.z), tanhf(scaled.w)}, limit);
}

// destination[row] = source[row_indices[row]], or source[row] if `row_indices` is null.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
gather_rows(float4* destination, const float4* source, const unsigned* row_indices, unsigned vector_count) {
    source += (Offset)get_batch_row(row_indices, blockIdx.x) * vector_count;
    FOR_BLOCK_STRIDE(index, vector_count) destination[(Offset)blockIdx.x * vector_count + index] = source[index];
}

// Sets *has_mismatch unless the first `width` values of actual[row] equal those of expected[row % expected_row_count].
// Both matrices are [row][stride].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
compare_rows(unsigned* has_mismatch, const float* actual, const float* expected, unsigned expected_row_count, unsigned width, unsigned stride) {
    actual += (Offset)blockIdx.x * stride;
    expected += (Offset)(blockIdx.x % expected_row_count) * stride;
    FOR_BLOCK_STRIDE(index, width) {
        if (actual[index] != expected[index]) *has_mismatch = 1;
    }
}

// rotations[row][pair] = magnitude * (cosine, sine) of the row's position * frequencies[pair]. The grid is [row count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
compute_rotations(float2* rotations, const double* frequencies, const RowMetadata* rows, unsigned pair_count, float magnitude) {
    constexpr double TURN = 6.283185307179586;
    const double position = rows[blockIdx.x].context_length - 1.0;
    // The long frequencies follow the short ones.
    if (rows[blockIdx.x].uses_long_rope) frequencies += pair_count;
    FOR_BLOCK_STRIDE(pair, pair_count) {
        // Reduced in f64: at position 100,000 an f32 angle is only accurate to 0.004.
        const double turns = frequencies[pair] * position * (1.0 / TURN);
        const float half_turns = (float)(2.0 * (turns - rint(turns)));
        rotations[blockIdx.x * pair_count + pair] = {magnitude * cospif(half_turns), magnitude * sinpif(half_turns)};
    }
}
