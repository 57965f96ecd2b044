// Reads packed weights and multiplies by them; packing.rs describes the layout. The host defines the format:
//   LOW_BITS, HIGH_BITS  the bit planes of a code; LOW_BITS = 16 means plain f16 weights
//   GROUP_SIZE           the columns that share a scale
//   HAS_MIN              whether a group also has a min
//   ZERO_POINT           subtracted from each code
//   CODE_TABLE           if defined, the 16 byte values that the codes index, as four words

// A chunk is TILE_ROWS x CHUNK_COLUMNS weights, which one warp consumes in CHUNK_STEPS tensor-core instructions.
constexpr unsigned TILE_ROWS = 16, CHUNK_COLUMNS = 128, CHUNK_STEPS = CHUNK_COLUMNS / 16;
constexpr bool IS_QUANTIZED = LOW_BITS < 16;
constexpr unsigned CODE_BITS = LOW_BITS + HIGH_BITS, GROUP_COUNT = CHUNK_COLUMNS / GROUP_SIZE;
// Per pair of rows g and g + 8: a half2 of scales for each group, then a half2 of mins for each group.
constexpr unsigned SCALE_WORDS = IS_QUANTIZED ? GROUP_COUNT * (1 + HAS_MIN) : 0;
// Sizes in 16-byte vectors.
constexpr unsigned CODE_VECTORS = CODE_BITS * WARP_SIZE / 2, CHUNK_VECTORS = CODE_VECTORS + 2 * SCALE_WORDS;
constexpr unsigned HALF_ROW_VECTORS = CHUNK_COLUMNS / 8;
// The extra vector puts consecutive rows into different shared-memory banks.
constexpr unsigned PADDED_ROW_VECTORS = HALF_ROW_VECTORS + 1;

// One lane's share of a chunk, in registers.
struct LaneWeights {
    unsigned codes[2 * CODE_BITS], scales[SCALE_WORDS + 1];

    __device__ LaneWeights(const uint4* chunk, unsigned lane) {
#pragma unroll
        for (unsigned index = 0; index < CODE_BITS; index++) {
            const uint2 words = ((const uint2*)chunk)[index * WARP_SIZE + lane];
            codes[2 * index] = words.x, codes[2 * index + 1] = words.y;
        }
#pragma unroll
        for (unsigned index = 0; index + 4 <= SCALE_WORDS; index += 4) {
            const uint4 words = chunk[CODE_VECTORS + (lane / 4 * SCALE_WORDS + index) / 4];
            scales[index] = words.x, scales[index + 1] = words.y, scales[index + 2] = words.z, scales[index + 3] = words.w;
        }
    }

    // The BITS-bit fields of both codes of `pair`, from the plane that starts at codes[first_word].
    template <unsigned BITS> __device__ unsigned extract_fields(unsigned first_word, unsigned pair) const {
        if constexpr (BITS == 0) return 0;
        else return codes[first_word + pair / (16 / BITS)] >> BITS * (pair % (16 / BITS)) & ((1u << BITS) - 1) * 0x10001u;
    }

    // The half2 in register pair % 4 of the A fragment of step pair / 4.
    __device__ unsigned dequantize_pair(unsigned pair) const {
        if constexpr (!IS_QUANTIZED) return codes[pair];
        else {
            unsigned values = extract_fields<LOW_BITS>(0, pair) | extract_fields<HIGH_BITS>(2 * LOW_BITS, pair) << LOW_BITS;
#ifdef CODE_TABLE
            constexpr unsigned TABLE[4] = {CODE_TABLE};
            const unsigned selector = (values | values >> 8) & 0x0707u, is_upper = (values >> 3 & 0x10001u) * 0xffu;
            values = (__byte_perm(TABLE[0], TABLE[1], selector) & (is_upper ^ 0x00ff00ffu)) | (__byte_perm(TABLE[2], TABLE[3], selector) & is_upper);
#endif
            // The f16 with bits 0x6400 + n is 1024 + n, so this converts both integers exactly.
            values = subtract_half2(values | 0x64006400u, (0x6400u + ZERO_POINT) * 0x10001u);
            const unsigned group = pair / 4 * 16 / GROUP_SIZE, broadcast = pair % 2 ? 0x3232 : 0x1010;
            const unsigned min = HAS_MIN ? __byte_perm(scales[HAS_MIN * GROUP_COUNT + group], 0, broadcast) : 0;
            return multiply_add_half2(values, __byte_perm(scales[group], 0, broadcast), min);
        }
    }

    __device__ uint4 dequantize_fragment(unsigned step) const {
        return {dequantize_pair(4 * step), dequantize_pair(4 * step + 1), dequantize_pair(4 * step + 2), dequantize_pair(4 * step + 3)};
    }
};

// The calling thread's share of copying up to ROW_COUNT rows of f16 input to shared memory, a chunk at a time.
template <unsigned ROW_COUNT> struct InputRows {
    typedef uint4 Chunk[ROW_COUNT][PADDED_ROW_VECTORS];
    static constexpr unsigned PASS_ROWS = THREAD_COUNT / HALF_ROW_VECTORS, PASS_COUNT = ROW_COUNT / PASS_ROWS;
    const uint4* input;
    // In vectors from `input`, or NONE past the last row.
    unsigned offsets[PASS_COUNT];

    // `get_source_row` maps each of 0..row_count to a row of `matrix`, which is [row][chunk_count * CHUNK_COLUMNS].
    template <class GetRow> __device__ InputRows(const uint4* matrix, unsigned row_count, unsigned chunk_count, GetRow get_source_row) {
        input = matrix + threadIdx.x % HALF_ROW_VECTORS;
#pragma unroll
        for (unsigned pass = 0; pass < PASS_COUNT; pass++) {
            const unsigned row = pass * PASS_ROWS + threadIdx.x / HALF_ROW_VECTORS;
            offsets[pass] = row < row_count ? get_source_row(row) * chunk_count * HALF_ROW_VECTORS : NONE;
        }
    }

    // The rows past the last keep stale values, which reach only sums that are not stored.
    __device__ void copy_next_chunk(Chunk& chunk) {
#pragma unroll
        for (unsigned pass = 0; pass < PASS_COUNT; pass++) {
            if (offsets[pass] != NONE) start_copy(&chunk[pass * PASS_ROWS + threadIdx.x / HALF_ROW_VECTORS][threadIdx.x % HALF_ROW_VECTORS], input + offsets[pass]);
        }
        input += HALF_ROW_VECTORS;
    }

    // The B fragments of the rows from 8 * group: x and y for the even `step`, and z and w for the next one.
    __device__ static uint4 load_steps(const Chunk& chunk, unsigned group, unsigned step) {
        return load_fragments(&chunk[8 * group + threadIdx.x % 8][2 * step + threadIdx.x % WARP_SIZE / 8]);
    }
};

__device__ inline unsigned get_lane_output() { return threadIdx.x % WARP_SIZE / 4; }

// The products of one tile of weights with ROW_COUNT rows, distributed over a warp.
//
// This defines the backend's reduction order: each output is one chain of tensor-core instructions over the columns
// in ascending order, 16 at a time, whatever ROW_COUNT and the grid are.
template <unsigned ROW_COUNT> struct TileSums {
    float sums[ROW_COUNT / 8][4] = {};

    // `inputs` is from `InputRows::load_steps`.
    __device__ void add_step(unsigned group, unsigned step, uint4 weights, uint4 inputs) {
        multiply_fragments(sums[group], weights, step % 2 ? inputs.z : inputs.x, step % 2 ? inputs.w : inputs.y);
    }

    // Calls store(row, sums) for each of the calling lane's rows below `row_count`. The two sums belong to the tile's
    // outputs get_lane_output() and get_lane_output() + 8.
    template <class Store> __device__ void store_sums(unsigned row_count, Store store) const {
#pragma unroll
        for (unsigned index = 0; index < ROW_COUNT / 4; index++) {
            const unsigned row = index / 2 * 8 + 2 * (threadIdx.x % 4) + index % 2;
            if (row < row_count) store(row, float2{sums[index / 2][index % 2], sums[index / 2][index % 2 + 2]});
        }
    }
};

// Multiplies the block's `input` by the calling warp's tile of `weights`. For few rows, where memory is the bottleneck.
template <unsigned ROW_COUNT>
__device__ inline TileSums<ROW_COUNT> multiply_tile(InputRows<ROW_COUNT> input, const uint4* weights, unsigned chunk_count) {
    struct PipelineStage {
        uint4 weights[WARP_COUNT][CHUNK_VECTORS];
        typename InputRows<ROW_COUNT>::Chunk input;
    };
    // There are too few warps to hide memory latency by occupancy, so the pipeline fills all static shared memory.
    constexpr unsigned STAGE_COUNT = 48 * 1024 / sizeof(PipelineStage);
    static_assert(STAGE_COUNT >= 2);
    __shared__ PipelineStage stages[STAGE_COUNT];

    const unsigned warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
    weights += lane;
    // Commits a group even past the last chunk, so that the count of pending groups stays constant.
    const auto prefetch_chunk = [&](unsigned chunk, PipelineStage& stage) {
        if (chunk < chunk_count) {
#pragma unroll
            for (unsigned vector = 0; vector < CHUNK_VECTORS; vector += WARP_SIZE) {
                if (vector + WARP_SIZE <= CHUNK_VECTORS || vector + lane < CHUNK_VECTORS) start_copy(&stage.weights[warp][vector + lane], weights + vector);
            }
            input.copy_next_chunk(stage.input);
            weights += CHUNK_VECTORS;
        }
        commit_copies();
    };
#pragma unroll 1
    for (unsigned chunk = 0; chunk < STAGE_COUNT - 1; chunk++) prefetch_chunk(chunk, stages[chunk]);

    TileSums<ROW_COUNT> sums;
    unsigned current = 0, previous = STAGE_COUNT - 1;
#pragma unroll 1
    for (unsigned chunk = 0; chunk < chunk_count; chunk++) {
        wait_for_copies<STAGE_COUNT - 2>();
        __syncthreads();
        const LaneWeights lane_weights(stages[current].weights[warp], lane);
        uint4 inputs[CHUNK_STEPS / 2][ROW_COUNT / 8];
#pragma unroll
        for (unsigned step = 0; step < CHUNK_STEPS; step += 2) {
#pragma unroll
            for (unsigned group = 0; group < ROW_COUNT / 8; group++) inputs[step / 2][group] = input.load_steps(stages[current].input, group, step);
        }
        prefetch_chunk(chunk + STAGE_COUNT - 1, stages[previous]);
#pragma unroll
        for (unsigned step = 0; step < CHUNK_STEPS; step++) {
            const uint4 fragment = lane_weights.dequantize_fragment(step);
#pragma unroll
            for (unsigned group = 0; group < ROW_COUNT / 8; group++) sums.add_step(group, step, fragment, inputs[step / 2][group]);
        }
        previous = current;
        current = current + 1 == STAGE_COUNT ? 0 : current + 1;
    }
    return sums;
}
