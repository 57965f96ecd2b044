// Enough of CUDA to run the kernels as host C++, for tests. It also defines the functions of ptx.cuh, as the PTX ISA
// manual specifies their instructions.
//
// Each thread of a block is a coroutine. A warp runs alone until it reaches a barrier, so a missing barrier gives an
// incorrect result. Threads that disagree on their next barrier or warp-level instruction fail the launch. An asynchronous
// copy happens at the last moment that its wait allows, so a missing wait gives an incorrect result too.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

static struct {
    unsigned x, y;
} threadIdx, blockIdx, gridDim;

template <class To, class From> static To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Unnamed, so that two loaded modules share no state.
namespace {

constexpr unsigned LANE_COUNT = 32, MAX_THREAD_COUNT = 1024, STACK_BYTES = 32 << 10;

enum class YieldPoint { WarpInstruction, Barrier, Exit };
enum LaunchStatus : int { Completed, InvalidLaunch, Diverged };

struct PendingCopy {
    // Null marks the end of a group.
    uint4* destination;
    const uint4* source;
};

struct Thread {
    jmp_buf resume_point;
    YieldPoint yield_point;
    std::unique_ptr<char[]> stack;
    std::deque<PendingCopy> pending_copies;
    unsigned pending_group_count;
};

Thread threads[MAX_THREAD_COUNT];
jmp_buf scheduler;
std::function<void()> kernel_call;

// `swapcontext` would make a system call for every switch.
void yield_thread(YieldPoint point) {
    threads[threadIdx.x].yield_point = point;
    if (!_setjmp(threads[threadIdx.x].resume_point)) _longjmp(scheduler, 1);
}

void run_thread() {
    for (;;) {
        yield_thread(YieldPoint::Exit);
        kernel_call();
        threads[threadIdx.x].pending_copies.clear();
        threads[threadIdx.x].pending_group_count = 0;
    }
}

// Runs a thread to its next yield. The first call only takes it to the start of `run_thread`.
YieldPoint resume_thread(unsigned index) {
    threadIdx.x = index;
    if (!_setjmp(scheduler)) {
        Thread& thread = threads[index];
        if (thread.stack) _longjmp(thread.resume_point, 1);
        thread.stack.reset(new char[STACK_BYTES]);
        ucontext_t start;
        getcontext(&start);
        start.uc_stack.ss_sp = thread.stack.get();
        start.uc_stack.ss_size = STACK_BYTES;
        makecontext(&start, run_thread, 0);
        setcontext(&start);
    }
    return threads[threadIdx.x].yield_point;
}

// The pending warp-level instruction: its implementation, and each lane's operands, which it overwrites with results.
void (*warp_instruction)();
void* warp_operands[LANE_COUNT];

template <class T> T& get_operands(unsigned lane) { return *(T*)warp_operands[lane]; }

void execute_in_warp(void* operands, void (*instruction)()) {
    warp_operands[threadIdx.x % LANE_COUNT] = operands;
    warp_instruction = instruction;
    yield_thread(YieldPoint::WarpInstruction);
}

bool run_warp(unsigned first_thread) {
    for (;;) {
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) {
            if (resume_thread(first_thread + lane) != threads[first_thread].yield_point) return false;
        }
        if (threads[first_thread].yield_point != YieldPoint::WarpInstruction) return true;
        warp_instruction();
    }
}

bool run_block(unsigned thread_count, bool is_reversed) {
    do {
        for (unsigned first = 0; first < thread_count; first += LANE_COUNT) {
            if (!run_warp(is_reversed ? thread_count - LANE_COUNT - first : first)) return false;
        }
        for (unsigned first = 0; first < thread_count; first += LANE_COUNT) {
            if (threads[first].yield_point != threads[0].yield_point) return false;
        }
    } while (threads[0].yield_point != YieldPoint::Exit);
    return true;
}

template <class T> constexpr char get_type_code() {
    static_assert(std::is_pointer_v<T> || std::is_same_v<T, float> || std::is_same_v<T, unsigned>);
    return std::is_pointer_v<T> ? 'p' : std::is_same_v<T, float> ? 'f' : 'u';
}

template <class T> T decode_argument(unsigned long long bits) {
    if constexpr (std::is_pointer_v<T>) return (T)bits;
    else return bit_cast<T>((unsigned)bits);
}

template <class... Parameters, size_t... Index>
void call_kernel(void (*kernel)(Parameters...), const unsigned long long* arguments, std::index_sequence<Index...>) {
    kernel(decode_argument<Parameters>(arguments[Index])...);
}

// `shape` is [grid x, grid y, thread count], and `type_codes` has one `get_type_code` per argument.
template <class... Parameters>
LaunchStatus launch_kernel(void (*kernel)(Parameters...), const size_t* shape, const char* type_codes, const unsigned long long* arguments) {
    const char expected_codes[] = {get_type_code<Parameters>()..., 0};
    const bool is_valid = shape[0] > 0 && shape[1] > 0 && shape[1] < 65536 && shape[2] <= MAX_THREAD_COUNT && shape[2] % LANE_COUNT == 0;
    if (!is_valid || strcmp(type_codes, expected_codes) != 0) return InvalidLaunch;
    kernel_call = [=] { call_kernel(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    for (unsigned index = 0; index < shape[2]; index++) {
        if (!threads[index].stack) resume_thread(index);
    }
    gridDim.x = shape[0], gridDim.y = shape[1];
    // Last to first, since no kernel may rely on the order of its blocks.
    for (blockIdx.y = shape[1]; blockIdx.y-- > 0;) {
        for (blockIdx.x = shape[0]; blockIdx.x-- > 0;) {
            if (!run_block(shape[2], (blockIdx.x + blockIdx.y) % 2)) return Diverged;
        }
    }
    return Completed;
}

// ---- CUDA's built-in functions ----

using std::max;
using std::min;

float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
float __fdividef(float a, float b) { return a / b; }
template <class T> T __ldg(const T* pointer) { return *pointer; }
// Threads switch only at barriers and warp-level instructions.
unsigned atomicAdd(unsigned* address, unsigned value) { return std::exchange(*address, *address + value); }
#define cospif(x) ((float)cos(M_PI * (x)))
#define sinpif(x) ((float)sin(M_PI * (x)))
void __syncthreads() { yield_thread(YieldPoint::Barrier); }

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (unsigned index = 0; index < 4; index++) result |= unsigned(bytes >> 8 * (selector >> 4 * index & 7) & 255) << 8 * index;
    return result;
}

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned lane_mask) {
    struct Operands { T value, result; unsigned lane_mask; } operands = {value, value, lane_mask};
    execute_in_warp(&operands, [] {
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) {
            get_operands<Operands>(lane).result = get_operands<Operands>(lane ^ get_operands<Operands>(lane).lane_mask).value;
        }
    });
    return operands.result;
}

unsigned __reduce_min_sync(unsigned, unsigned value) {
    execute_in_warp(&value, [] {
        unsigned result = ~0u;
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) result = min(result, get_operands<unsigned>(lane));
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) get_operands<unsigned>(lane) = result;
    });
    return value;
}

unsigned __reduce_max_sync(unsigned mask, unsigned value) { return ~__reduce_min_sync(mask, ~value); }

// ---- The functions of ptx.cuh ----

float convert_half_to_float(unsigned short bits) { return bit_cast<_Float16>(bits); }
float get_half(unsigned pair, unsigned index) { return convert_half_to_float(pair >> 16 * index); }
template <class T> unsigned round_to_half(T value) { return bit_cast<unsigned short>((_Float16)value); }
unsigned pack_half2(float low, float high) { return round_to_half(low) | round_to_half(high) << 16; }
unsigned subtract_half2(unsigned a, unsigned b) { return pack_half2(get_half(a, 0) - get_half(b, 0), get_half(a, 1) - get_half(b, 1)); }
float approximate_exp2(float x) { return exp2f(x); }

// An f32 represents the product exactly. The sum is rounded twice, which can differ from the instruction only on a tie.
unsigned multiply_add_half2(unsigned a, unsigned b, unsigned c) {
    return pack_half2(get_half(a, 0) * get_half(b, 0) + get_half(c, 0), get_half(a, 1) * get_half(b, 1) + get_half(c, 1));
}

// The manual's "Matrix Fragments for mma.m16n8k16 with floating point type". It leaves the order and the rounding of
// the sum unspecified; this model adds the 16 products and the accumulator in f64, and rounds once.
void multiply_fragments(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    struct Operands { float* sums; unsigned a[4], b[2]; } operands = {sums, {a.x, a.y, a.z, a.w}, {b0, b1}};
    execute_in_warp(&operands, [] {
        // An f32 represents each product exactly, and unlike an f64 it is converted from f16 in hardware.
        float a[16][16], b[16][8];
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) {
            const unsigned group = lane >> 2, index_in_group = lane % 4;
#pragma GCC unroll 8
            for (unsigned i = 0; i < 8; i++) {
                const unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
                a[row][index_in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = get_half(get_operands<Operands>(lane).a[i / 2], i % 2);
            }
            for (unsigned i = 0; i < 4; i++) {
                b[index_in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = get_half(get_operands<Operands>(lane).b[i / 2], i % 2);
            }
        }
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) {
            for (unsigned i = 0; i < 4; i++) {
                const unsigned row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
                double sum = get_operands<Operands>(lane).sums[i];
#pragma GCC unroll 16
                for (unsigned k = 0; k < 16; k++) sum += a[row][k] * b[k][column];
                get_operands<Operands>(lane).sums[i] = sum;
            }
        }
    });
}

// The manual's "Warp-level matrix load instruction: ldmatrix", for .x4 without .trans.
uint4 load_fragments(const uint4* row) {
    struct Operands { const uint4* row; unsigned words[4]; } operands = {row, {}};
    execute_in_warp(&operands, [] {
        for (unsigned lane = 0; lane < LANE_COUNT; lane++) {
            for (unsigned matrix = 0; matrix < 4; matrix++) {
                get_operands<Operands>(lane).words[matrix] = ((const unsigned*)get_operands<Operands>(8 * matrix + lane / 4).row)[lane % 4];
            }
        }
    });
    return {operands.words[0], operands.words[1], operands.words[2], operands.words[3]};
}

// The destination is undefined until the copy completes, so it is filled with f16 NaNs meanwhile.
void start_copy(uint4* destination, const uint4* source) {
    *destination = {~0u, ~0u, ~0u, ~0u};
    threads[threadIdx.x].pending_copies.push_back({destination, source});
}

void commit_copies() {
    threads[threadIdx.x].pending_copies.push_back({});
    threads[threadIdx.x].pending_group_count++;
}

template <int MAX_INCOMPLETE> void wait_for_copies() {
    for (Thread& thread = threads[threadIdx.x]; thread.pending_group_count > MAX_INCOMPLETE; thread.pending_copies.pop_front()) {
        const PendingCopy copy = thread.pending_copies.front();
        if (copy.destination) *copy.destination = *copy.source;
        else thread.pending_group_count--;
    }
}

}  // namespace

#define EXPORT_KERNEL(kernel)                                                                                           \
    extern "C" int emulate_##kernel(const size_t* shape, const char* type_codes, const unsigned long long* arguments) { \
        return launch_kernel(kernel, shape, type_codes, arguments);                                                     \
    }
