// Sampling and log-probabilities, one block per request. The rules and the random numbers are those of the CPU
// sampler, so equal logits and keys give the same token unless rounding decides.

// See sampler.rs.
struct SamplerRequest {
    // Its range in `row_addresses`.
    unsigned first_row, row_count;
    // The count of logits that are read from each row.
    unsigned vocab_size;
    // Several rows are pooled by their quantile_rank-th lowest probability, or for 0 by their geometric mean.
    unsigned quantile_rank;
    // `inverse_temperature` is 0 for greedy decoding.
    float inverse_temperature, top_p;
    unsigned key_low, key_high;
    // For a log-probability, its range in `scored_tokens`. To sample, `first_token` is NONE.
    unsigned first_token, token_count;
};

__device__ inline unsigned reduce_block_min(unsigned value) {
    return reduce_block(value, NONE, [](unsigned a, unsigned b) { return min(a, b); });
}

template <class GetLogit> __device__ float find_max_logit(unsigned count, GetLogit get_logit) {
    float max_logit = -get_infinity();
#pragma unroll 8
    FOR_BLOCK_STRIDE(index, count) max_logit = fmaxf(max_logit, get_logit(index));
    return reduce_block_max(max_logit);
}

// NaN if a logit is NaN.
template <class GetLogit> __device__ float compute_log_sum_exp(unsigned count, GetLogit get_logit) {
    const float max_logit = find_max_logit(count, get_logit);
    float sum = 0.0f;
#pragma unroll 4
    FOR_BLOCK_STRIDE(index, count) sum += __expf(get_logit(index) - max_logit);
    return max_logit + logf(reduce_block_sum(sum));
}

// MurmurHash3's finalizer.
__device__ inline unsigned mix_bits(unsigned x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Strictly between 0 and 1.
__device__ inline float generate_uniform(const SamplerRequest& request, unsigned token) {
    const unsigned bits = mix_bits(mix_bits(token ^ request.key_low) + request.key_high);
    return ((float)(int)(bits >> 1) + 0.5f) * ((1.0f - 1.0f / 8388608.0f) / 2147483648.0f);
}

// The `rank`-th lowest of `count` values, counted from 1.
template <class GetValue> __device__ float select_by_rank(unsigned rank, unsigned count, GetValue get_value) {
    float selected = 0.0f;
    for (unsigned passed_count = 0; passed_count < rank;) {
        float lowest = get_infinity();
        unsigned tie_count = 1;
        for (unsigned index = 0; index < count; index++) {
            const float value = get_value(index);
            if ((passed_count == 0 || value > selected) && value <= lowest) {
                tie_count = value == lowest ? tie_count + 1 : 1;
                lowest = value;
            }
        }
        selected = lowest;
        passed_count += tie_count;
    }
    return selected;
}

// Writes each token's pooled log-probability, up to a constant, and each row's total variation distance from the pooled
// distribution in percent. Returns false if a logit is NaN. `normalizers` is scratch space for one value per row.
__device__ bool pool_rows(const SamplerRequest& request, const float* const* rows, float* normalizers, float* pooled, unsigned* dissent) {
    for (unsigned row = 0; row < request.row_count; row++) {
        const float normalizer = compute_log_sum_exp(request.vocab_size, [logits = rows[row]](unsigned token) { return logits[token]; });
        if (normalizer != normalizer) return false;
        if (threadIdx.x == 0) normalizers[row] = normalizer;
    }
    __syncthreads();

    // Each thread later reads only the entries of `pooled` that it writes here.
    FOR_BLOCK_STRIDE(token, request.vocab_size) {
        const auto get_logprob = [&](unsigned row) { return rows[row][token] - normalizers[row]; };
        float score = select_by_rank(request.quantile_rank, request.row_count, get_logprob);
        if (request.quantile_rank == 0) {
            for (unsigned row = 0; row < request.row_count; row++) score += get_logprob(row);
            score /= request.row_count;
        }
        pooled[token] = score;
    }

    const float pooled_normalizer = compute_log_sum_exp(request.vocab_size, [=](unsigned token) { return pooled[token]; });
    if (pooled_normalizer != pooled_normalizer) return false;
    for (unsigned row = 0; row < request.row_count; row++) {
        const float *logits = rows[row], normalizer = normalizers[row];
        float distance = 0.0f;
#pragma unroll 4
        FOR_BLOCK_STRIDE(token, request.vocab_size) distance += fabsf(__expf(pooled[token] - pooled_normalizer) - __expf(logits[token] - normalizer));
        distance = reduce_block_sum(distance);
        if (threadIdx.x == 0) dissent[row] = (unsigned)roundf(50.0f * distance);
    }
    return true;
}

// The largest weight w such that the weights >= w sum to at least `mass`. Weights up to 1 are ordered like their 30
// bits, so this is a radix search that fixes DIGIT_BITS bits per pass.
template <class GetWeight> __device__ float find_top_p_threshold(unsigned count, float mass, GetWeight get_weight) {
    constexpr int DIGIT_BITS = 3, CANDIDATE_COUNT = (1 << DIGIT_BITS) - 1;
    unsigned threshold_bits = 0;
    for (int shift = 30 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        float masses[CANDIDATE_COUNT] = {};
        FOR_BLOCK_STRIDE(token, count) {
            const float weight = get_weight(token);
#pragma unroll
            for (unsigned index = 0; index < CANDIDATE_COUNT; index++) {
                masses[index] += __float_as_uint(weight) >= threshold_bits + ((index + 1) << shift) ? weight : 0.0f;
            }
        }
        unsigned digit = 0;
#pragma unroll
        for (unsigned index = 0; index < CANDIDATE_COUNT; index++) digit += reduce_block_sum(masses[index]) >= mass;
        threshold_bits += digit << shift;
    }
    return __uint_as_float(threshold_bits);
}

// NONE if the logits define no distribution.
__device__ unsigned sample_token(const SamplerRequest& request, const float* logits) {
    const unsigned vocab_size = request.vocab_size;
    const float max_logit = find_max_logit(vocab_size, [=](unsigned token) { return logits[token]; });
    if (fabsf(max_logit) == get_infinity()) return NONE;
    unsigned best_token = NONE;
    if (request.inverse_temperature == 0.0f) {
#pragma unroll 8
        FOR_BLOCK_STRIDE(token, vocab_size) best_token = logits[token] == max_logit ? min(best_token, token) : best_token;
        return reduce_block_min(best_token);
    }

    const auto get_weight = [&](unsigned token) { return __expf((logits[token] - max_logit) * request.inverse_temperature); };
    float weight_sum = 0.0f, max_score = 0.0f;
    // A token's score is its weight over an exponential variate -ln(1 - u), and the highest score wins (Gumbel-max).
    // The most likely token has weight 1, so its score is a lower bound that spares most tokens the logarithm.
#pragma unroll 8
    FOR_BLOCK_STRIDE(token, vocab_size) {
        weight_sum += get_weight(token);
        best_token = logits[token] == max_logit ? min(best_token, token) : best_token;
    }
    weight_sum = reduce_block_sum(weight_sum);
    if (weight_sum != weight_sum) return NONE;
    best_token = reduce_block_min(best_token);
    max_score = 1.0f / -log1pf(-generate_uniform(request, best_token));
    const float threshold = request.top_p < 1.0f ? find_top_p_threshold(vocab_size, request.top_p * weight_sum, get_weight) : 0.0f;

    constexpr unsigned UNROLL = 4;
    for (unsigned first = threadIdx.x; first < vocab_size; first += UNROLL * THREAD_COUNT) {
        // Loaded ahead of the branches below, so that the loads overlap.
        float weights[UNROLL];
#pragma unroll
        for (unsigned index = 0; index < UNROLL; index++) weights[index] = get_weight(min(first + index * THREAD_COUNT, vocab_size - 1));
#pragma unroll
        for (unsigned index = 0; index < UNROLL; index++) {
            const unsigned token = first + index * THREAD_COUNT;
            const float uniform = generate_uniform(request, token);
            // The variate is at least u.
            if (token < vocab_size && weights[index] >= threshold && weights[index] > max_score * uniform) {
                const float score = weights[index] / -log1pf(-uniform);
                if (score > max_score) max_score = score, best_token = token;
            }
        }
    }
    return reduce_block_min(max_score == reduce_block_max(max_score) ? best_token : NONE);
}

// results[request] is a token, NONE, or the bits of a log-probability. `dissent` and `normalizers` have one entry per
// row address. `pooled` is [block][pooled_stride]. The grid is [any count].
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
run_sampler(unsigned* results, unsigned* dissent, float* normalizers, float* pooled, const SamplerRequest* requests,
            const float* const* row_addresses, const unsigned* scored_tokens, unsigned request_count, unsigned pooled_stride) {
    pooled += (Offset)blockIdx.x * pooled_stride;
    for (unsigned index = blockIdx.x; index < request_count; index += gridDim.x) {
        const SamplerRequest request = requests[index];
        const float* const* rows = row_addresses + request.first_row;
        const float* logits = rows[0];
        unsigned result = NONE;
        if (request.first_token != NONE) {
            const unsigned* tokens = scored_tokens + request.first_token;
            const float selected = compute_log_sum_exp(request.token_count, [=](unsigned token) { return logits[tokens[token]]; });
            result = __float_as_uint(selected - compute_log_sum_exp(request.vocab_size, [=](unsigned token) { return logits[token]; }));
        } else if (request.row_count == 1 || pool_rows(request, rows, normalizers + request.first_row, pooled, dissent + request.first_row)) {
            result = sample_token(request, request.row_count == 1 ? logits : pooled);
        }
        if (threadIdx.x == 0) results[index] = result;
    }
}
