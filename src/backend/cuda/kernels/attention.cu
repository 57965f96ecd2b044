// Rotary embedding, the paged KV cache, and attention. The host defines HEAD_SIZE, a multiple of 16, and VALUE_SLICES.
//
// One layer's cache is f16 [page][kv_head][keys, values][HEAD_SIZE / 16][256]. The last axis contains 16 tokens x 16
// dimensions in the order of two tensor-core B fragments, so that a warp loads it with one 16-byte access per lane.
// Every stored value is finite, so a stale token with weight 0 contributes 0.

constexpr unsigned HEAD_STEPS = HEAD_SIZE / 16, PAGE_HEAD_VALUES = PAGE_TOKENS * HEAD_SIZE;
// A thread's registers hold the output of at most 256 dimensions, so VALUE_SLICES blocks share a wider head. Each
// computes all scores, and the output of VALUE_STEPS x 16 dimensions.
constexpr unsigned VALUE_STEPS = (HEAD_STEPS + VALUE_SLICES - 1) / VALUE_SLICES;
// The fragments of keys or values that a lane loads at once.
constexpr unsigned LOAD_STEPS = 8;

// The index of b[k][n] among the 256 values of two B fragments.
__device__ inline unsigned get_fragment_index(unsigned k, unsigned n) {
    return ((n % 8 * 4 + k % 8 / 2) * 4 + n / 8 * 2 + k / 8) * 2 + k % 2;
}

// Keys are summed over dimensions and values over tokens, so their fragments are each other's transpose.
__device__ inline Offset get_cache_index(unsigned slot, unsigned kv_head, unsigned kv_head_count, bool is_value, unsigned dimension) {
    const unsigned token = slot % PAGE_TOKENS;
    const Offset start = (((Offset)(slot / PAGE_TOKENS) * kv_head_count + kv_head) * 2 + is_value) * PAGE_HEAD_VALUES;
    return start + dimension / 16 * 256 + (is_value ? get_fragment_index(token, dimension % 16) : get_fragment_index(dimension % 16, token));
}

// Also maps NaN to a finite value.
__device__ inline float clamp_to_half(float value) { return fminf(fmaxf(value, -MAX_HALF), MAX_HALF); }

// Keeps NaN, which then reaches this row's logits and no other row.
__device__ inline float clamp_query(float value) { return value != value ? value : clamp_to_half(value); }

// Normalizes, rotates and scales queries in place, and stores normalized, rotated keys and normalized values in the cache.
// `qkv` is [current row][qkv_stride], with keys from `key_offset` and values from `value_offset`. The gains may be null,
// and `pair_count` and `kv_head_count` may be 0. The scaling arguments are those of `QueryScaling` in layer.rs.
// The grid is [row count][ceil((head_count + 2 * kv_head_count) / WARP_COUNT)]: a warp per head.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
store_keys_values(unsigned short* cache, float* qkv, const RowMetadata* rows, const unsigned* row_indices, const float2* rotations,
                  const float* query_gains, const float* key_gains, const float* value_gains, unsigned qkv_stride, unsigned key_offset,
                  unsigned value_offset, unsigned head_count, unsigned kv_head_count, unsigned pair_count, unsigned is_interleaved,
                  unsigned scaling_period, unsigned scaling_offset, float scaling_slope, float epsilon) {
    const unsigned lane = threadIdx.x % WARP_SIZE, row = get_batch_row(row_indices, blockIdx.x), slot = rows[row].slot;
    unsigned head = blockIdx.y * WARP_COUNT + threadIdx.x / WARP_SIZE;
    if (slot == NONE || head >= head_count + 2 * kv_head_count) return;
    const bool is_query = head < head_count, is_value = head >= head_count + kv_head_count;
    head -= is_query ? 0 : is_value ? head_count + kv_head_count : head_count;
    float* values = qkv + (Offset)blockIdx.x * qkv_stride + (is_query ? 0 : is_value ? value_offset : key_offset) + head * HEAD_SIZE;
    const float* gains = is_query ? query_gains : is_value ? value_gains : key_gains;
    const float query_scale = fmaf(scaling_slope, logf((rows[row].context_length - 1 + scaling_offset) / scaling_period + 1.0f), 1.0f);

    float inverse_rms = 1.0f;
    if (gains) {
        float square_sum = 0.0f;
        for (unsigned index = lane; index < HEAD_SIZE; index += WARP_SIZE) square_sum = fmaf(values[index], values[index], square_sum);
        inverse_rms = 1.0f / sqrtf(reduce_warp_sum(square_sum) / HEAD_SIZE + epsilon);
    }
#pragma unroll 2
    for (unsigned pair = lane; pair < HEAD_SIZE / 2; pair += WARP_SIZE) {
        const bool is_rotated = !is_value && pair < pair_count, is_split = is_rotated && !is_interleaved;
        const unsigned first = is_split ? pair : 2 * pair, second = is_split ? pair + pair_count : 2 * pair + 1;
        float2 x = {values[first], values[second]};
        if (gains) x = {x.x * inverse_rms * gains[first], x.y * inverse_rms * gains[second]};
        if (is_rotated) {
            const float2 rotation = rotations[row * pair_count + pair];
            x = {x.x * rotation.x - x.y * rotation.y, x.x * rotation.y + x.y * rotation.x};
        }
        if (is_query) {
            values[first] = x.x * query_scale, values[second] = x.y * query_scale;
        } else {
            const unsigned halves = pack_half2(clamp_to_half(x.x), clamp_to_half(x.y));
            cache[get_cache_index(slot, head, kv_head_count, is_value, first)] = halves;
            cache[get_cache_index(slot, head, kv_head_count, is_value, second)] = halves >> 16;
        }
    }
}

// `slot_copies` is a count, then that many (source, destination) slots. No destination is also a source.
// The grid is [any count][kv_head_count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT) copy_slots(unsigned short* cache, const unsigned* slot_copies, unsigned kv_head_count) {
    for (unsigned copy = blockIdx.x; copy < slot_copies[0]; copy += gridDim.x) {
        FOR_BLOCK_STRIDE(index, 2 * HEAD_SIZE) {
            const auto locate = [&](unsigned slot) { return get_cache_index(slot, blockIdx.y, kv_head_count, index >= HEAD_SIZE, index % HEAD_SIZE); };
            cache[locate(slot_copies[2 * copy + 2])] = cache[locate(slot_copies[2 * copy + 1])];
        }
    }
}

// The A fragments of a block's 16 query vectors. Beyond 128 dimensions they do not fit in registers beside the output.
struct QueryFragments {
    static constexpr bool IS_SHARED = HEAD_SIZE > 128;
    uint4 registers[IS_SHARED ? 1 : HEAD_STEPS];

    __device__ uint4& operator[](unsigned step) {
        if constexpr (IS_SHARED) {
            __shared__ uint4 fragments[HEAD_STEPS][WARP_SIZE];
            return fragments[step][threadIdx.x % WARP_SIZE];
        } else return registers[step];
    }

    // `vectors` point at the calling lane's first column in the fragment rows lane / 4 and lane / 4 + 8.
    __device__ QueryFragments(const float2* const (&vectors)[2]) {
#pragma unroll
        for (unsigned first_step = 0; first_step < HEAD_STEPS; first_step += IS_SHARED ? WARP_COUNT : 1) {
            const unsigned step = first_step + (IS_SHARED ? threadIdx.x / WARP_SIZE : 0);
            if (step >= HEAD_STEPS) break;
            const auto pack = [&](unsigned half, unsigned offset) {
                const float2 pair = vectors[half][8 * step + offset];
                return pack_half2(clamp_query(pair.x), clamp_query(pair.y));
            };
            (*this)[step] = {pack(0, 0), pack(1, 0), pack(0, 4), pack(1, 4)};
        }
        if (IS_SHARED) __syncthreads();
    }
};

// Up to LOAD_STEPS pairs of B fragments from `first_step`, of the STEP_COUNT that start at `source`.
template <unsigned STEP_COUNT> __device__ inline void load_cache_fragments(uint4 (&fragments)[LOAD_STEPS], const uint4* source, unsigned first_step) {
#pragma unroll
    for (unsigned index = 0; index < LOAD_STEPS; index++) {
        if (first_step + index < STEP_COUNT) fragments[index] = __ldg(source + (first_step + index) * WARP_SIZE + threadIdx.x % WARP_SIZE);
    }
}

// The online softmax of 16 query vectors. Four lanes share a fragment row: index 0 of a pair is for row lane / 4, and
// index 1 for that + 8.
struct SoftmaxState {
    float weighted_values[2 * VALUE_STEPS][4] = {};
    // Finite, so that the difference of two maxima is never NaN.
    float max_scores[2] = {-1e30f, -1e30f};
    // This lane's share.
    float weight_sums[2] = {};

    __device__ void rescale(const float (&factors)[2]) {
#pragma unroll
        for (unsigned index = 0; index < 8 * VALUE_STEPS; index++) weighted_values[index / 4][index % 4] *= factors[index % 4 / 2];
    }

    // Adds the tokens whose bits are set in `visible_tokens`. A query with none keeps its state bit for bit.
    __device__ void add_page(const uint4* page_keys, const uint4* page_values, QueryFragments& queries, const unsigned (&visible_tokens)[2], float score_scale) {
        const unsigned lane = threadIdx.x % WARP_SIZE;
        uint4 keys[LOAD_STEPS], values[LOAD_STEPS];
        float scores[2][4] = {};
#pragma unroll
        for (unsigned step = 0; step < HEAD_STEPS; step++) {
            if (step % LOAD_STEPS == 0) load_cache_fragments<HEAD_STEPS>(keys, page_keys, step);
            // The first values load during the last products and the softmax.
            if (step == (HEAD_STEPS - 1) / LOAD_STEPS * LOAD_STEPS) load_cache_fragments<VALUE_STEPS>(values, page_values, 0);
            const uint4 query = queries[step], key = keys[step % LOAD_STEPS];
            multiply_fragments(scores[0], query, key.x, key.y);
            multiply_fragments(scores[1], query, key.z, key.w);
        }

        float factors[2], weights[2][4];
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            float max_score = max_scores[half];
#pragma unroll
            for (unsigned index = 0; index < 4; index++) {
                const unsigned token = index / 2 * 8 + 2 * (lane % 4) + index % 2;
                weights[half][index] = visible_tokens[half] >> token & 1 ? scores[index / 2][2 * half + index % 2] * score_scale : -get_infinity();
                max_score = fmaxf(max_score, weights[half][index]);
            }
            max_score = reduce_warp_max<4>(max_score);
            factors[half] = approximate_exp2(max_scores[half] - max_score);
            max_scores[half] = max_score;
#pragma unroll
            for (unsigned index = 0; index < 4; index++) weights[half][index] = approximate_exp2(weights[half][index] - max_score);
            weight_sums[half] = fmaf(weight_sums[half], factors[half], (weights[half][0] + weights[half][1]) + (weights[half][2] + weights[half][3]));
        }
        rescale(factors);
        const uint4 fragment = {pack_half2(weights[0][0], weights[0][1]), pack_half2(weights[1][0], weights[1][1]),
                                pack_half2(weights[0][2], weights[0][3]), pack_half2(weights[1][2], weights[1][3])};
#pragma unroll
        for (unsigned step = 0; step < VALUE_STEPS; step++) {
            if (step > 0 && step % LOAD_STEPS == 0) load_cache_fragments<VALUE_STEPS>(values, page_values, step);
            const uint4 value = values[step % LOAD_STEPS];
            multiply_fragments(weighted_values[2 * step], fragment, value.x, value.y);
            multiply_fragments(weighted_values[2 * step + 1], fragment, value.z, value.w);
        }
    }

    // Merges the block's warps in warp order, and leaves the normalized result in the last one. `sink_scores` are one
    // more score without a value, or -infinity.
    __device__ void merge_warps(const float (&sink_scores)[2]) {
        __shared__ float2 statistics[WARP_COUNT][16];
        __shared__ float4 partial_sums[2 * VALUE_STEPS][WARP_SIZE];
        const unsigned warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const float weight_sum = reduce_warp_sum<4>(weight_sums[half]);
            if (lane % 4 == 0) statistics[warp][lane / 4 + 8 * half] = {max_scores[half], weight_sum};
        }
        __syncthreads();
        float factors[2];
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            float max_score = sink_scores[half];
            for (const auto& other : statistics) max_score = fmaxf(max_score, other[lane / 4 + 8 * half].x);
            float weight_sum = approximate_exp2(sink_scores[half] - max_score);
            for (const auto& other : statistics) weight_sum = fmaf(other[lane / 4 + 8 * half].y, approximate_exp2(other[lane / 4 + 8 * half].x - max_score), weight_sum);
            // A padding row attends to no token.
            factors[half] = weight_sum == 0.0f ? 0.0f : approximate_exp2(max_scores[half] - max_score) / weight_sum;
        }
        rescale(factors);
        for (unsigned turn = 0; turn < WARP_COUNT; turn++) {
            if (turn == warp) {
#pragma unroll
                for (unsigned index = 0; index < 2 * VALUE_STEPS; index++) {
                    float (&sums)[4] = weighted_values[index];
                    const float4 earlier = turn == 0 ? float4{} : partial_sums[index][lane];
                    sums[0] += earlier.x, sums[1] += earlier.y, sums[2] += earlier.z, sums[3] += earlier.w;
                    partial_sums[index][lane] = {sums[0], sums[1], sums[2], sums[3]};
                }
            }
            __syncthreads();
        }
    }
};

// Causal attention of the step's `row_count` current rows. `output` is f16 [current row][output_stride]. The row of
// `queries` and of `gates` is get_batch_row(query_indices, current row), with `query_stride` values each; `gates` and
// `sinks` may be null. A row attends to its last `window_size` positions, or if `is_chunked`, from the latest multiple of
// that. `score_scale` includes log2(e).
//
// A block takes one KV head and a tile of 16 consecutive query vectors, in [row][head of the group] order, and loads
// each page that any of them attends to once. Warp w takes the pages whose index in the context is w modulo WARP_COUNT. A
// row's reduction order therefore depends only on its own positions, never on the batch.
// The grid is [ceil(row_count * group_size / 16) * VALUE_SLICES][kv_head_count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT, HEAD_SIZE <= 128 ? 3 : 1)
compute_attention(unsigned* output, const float* queries, const float* gates, const float* sinks, const uint4* cache, const unsigned* metadata,
                  const unsigned* row_indices, const unsigned* query_indices, unsigned row_count, unsigned group_size, unsigned query_stride,
                  unsigned output_stride, unsigned window_size, unsigned is_chunked, float score_scale) {
    const unsigned warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, kv_head = blockIdx.y, slice = blockIdx.x % VALUE_SLICES;
    // The last slice overlaps the previous one if they do not divide the head.
    const unsigned first_value_step = min(slice * VALUE_STEPS, HEAD_STEPS - VALUE_STEPS);
    // The current row and the head of each query vector. In shared memory they take no registers from the loop over pages.
    __shared__ uint2 vectors[16];
    if (threadIdx.x < 16) {
        const unsigned vector = blockIdx.x / VALUE_SLICES * 16 + threadIdx.x;
        vectors[threadIdx.x] = {vector / group_size, kv_head * group_size + vector % group_size};
    }
    __syncthreads();
    const auto get_vector = [&](unsigned half) { return vectors[lane / 4 + 8 * half]; };
    // Vectors past the last row repeat it, and are not stored.
    const auto get_row = [&](unsigned half) { return min(get_vector(half).x, row_count - 1); };
    const auto get_column = [&](unsigned half) { return get_vector(half).y * HEAD_SIZE + 2 * (lane % 4); };
    const auto get_pairs = [&](const float* matrix, unsigned half) {
        return (const float2*)(matrix + (Offset)get_batch_row(query_indices, get_row(half)) * query_stride + get_column(half));
    };

    // Each query attends to the positions start..end.
    unsigned starts[2], ends[2], page_tables[2];
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const RowMetadata row_metadata = ((const RowMetadata*)metadata)[get_batch_row(row_indices, get_row(half))];
        ends[half] = row_metadata.context_length;
        starts[half] = ends[half] - min(ends[half], is_chunked ? (ends[half] - 1) % window_size + 1 : window_size);
        page_tables[half] = row_metadata.page_table_offset;
    }
    QueryFragments query_fragments({get_pairs(queries, 0), get_pairs(queries, 1)});
    const auto find_page = [&](unsigned half, unsigned position) {
        return position < ends[half] && position + PAGE_TOKENS > starts[half] ? metadata[page_tables[half] + position / PAGE_TOKENS] : NONE;
    };

    constexpr unsigned STRIDE = WARP_COUNT * PAGE_TOKENS;
    const unsigned tile_start = __reduce_min_sync(ALL_LANES, min(starts[0], starts[1]));
    const unsigned tile_end = __reduce_max_sync(ALL_LANES, max(ends[0], ends[1]));
    SoftmaxState state;
    unsigned position = tile_start / STRIDE * STRIDE + warp * PAGE_TOKENS;
    unsigned next_pages[2] = {find_page(0, position), find_page(1, position)};
    for (; position < tile_end; position += STRIDE) {
        unsigned pages[2] = {next_pages[0], next_pages[1]};
        next_pages[0] = find_page(0, position + STRIDE), next_pages[1] = find_page(1, position + STRIDE);
        // Once for each distinct page at this position.
        for (unsigned page; (page = __reduce_min_sync(ALL_LANES, min(pages[0], pages[1]))) != NONE;) {
            unsigned visible_tokens[2] = {};
#pragma unroll
            for (unsigned half = 0; half < 2; half++) {
                if (pages[half] != page) continue;
                visible_tokens[half] = (1u << min(ends[half] - position, PAGE_TOKENS)) - (1u << (max(starts[half], position) - position));
                pages[half] = NONE;
            }
            const uint4* keys = cache + ((Offset)page * gridDim.y + kv_head) * (2 * PAGE_HEAD_VALUES / 8);
            state.add_page(keys, keys + (HEAD_STEPS + first_value_step) * WARP_SIZE, query_fragments, visible_tokens, score_scale);
        }
    }

    const auto get_sink_score = [&](unsigned half) { return sinks ? LOG2_E * sinks[get_vector(half).y] : -get_infinity(); };
    state.merge_warps({get_sink_score(0), get_sink_score(1)});
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        if (warp != WARP_COUNT - 1 || get_vector(half).x >= row_count) continue;
        unsigned* pairs = output + ((Offset)get_row(half) * output_stride + get_column(half)) / 2;
        const float2* gate_pairs = gates ? get_pairs(gates, half) : nullptr;
#pragma unroll
        for (unsigned index = 0; index < 2 * VALUE_STEPS; index++) {
            if (first_value_step + index / 2 < slice * VALUE_STEPS) continue;
            const unsigned pair = 8 * first_value_step + 4 * index;
            float2 result = {state.weighted_values[index][2 * half], state.weighted_values[index][2 * half + 1]};
            if (gate_pairs) result = {result.x * compute_sigmoid(gate_pairs[pair].x), result.y * compute_sigmoid(gate_pairs[pair].y)};
            pairs[pair] = pack_half2(result.x, result.y);
        }
    }
}
