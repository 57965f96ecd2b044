// The PTX instructions that the kernels use. Written inline, so that NVRTC needs no toolkit header at run time.
// emulator.hpp defines the same functions for the host. A "half2" is two f16 values in a word, the first in the low bits.

__device__ inline float convert_half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned pack_half2(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline unsigned subtract_half2(unsigned a, unsigned b) {
    unsigned difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

// a * b + c, rounded once.
__device__ inline unsigned multiply_add_half2(unsigned a, unsigned b, unsigned c) {
    unsigned result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// 2^x within 2 ulp; exactly 1 for x = 0, and 0 for x = -infinity.
__device__ inline float approximate_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// sums[16][8] += a[16][16] * b[16][8] on the tensor cores, by a whole warp. With g = lane / 4 and c = 2 * (lane % 4):
//   a.x, a.y contain rows g and g + 8 at columns c and c + 1; a.z, a.w contain those rows at columns c + 8 and c + 9;
//   b0, b1 contain column g at rows c and c + 1, and at rows c + 8 and c + 9;
//   sums[0..2] contain row g, and sums[2..4] row g + 8, at columns c and c + 1.
__device__ inline void multiply_fragments(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 f16 matrices from shared memory. Lane l supplies row l % 8 of matrix l / 8, and receives word
// l % 4 of row l / 4 of each matrix.
__device__ inline uint4 load_fragments(const uint4* row) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return words;
}

// Starts a copy from global to shared memory.
__device__ inline void start_copy(uint4* destination, const uint4* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((unsigned)__cvta_generic_to_shared(destination)), "l"(source));
}

// Closes the calling thread's current group of copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most MAX_INCOMPLETE of the calling thread's most recent groups are incomplete.
template <int MAX_INCOMPLETE> __device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(MAX_INCOMPLETE) : "memory");
}
