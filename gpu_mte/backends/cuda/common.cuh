// Prepended to every kernel file, after `Item` and the constants of launch.py.
// Kernels take only pointers and int64 scalars, and give the same result on a grid of any shape. Python owns all
// memory. A grid fills the device once and strides over the rest, so that a block sets up its shared memory once.

typedef long long int64;
typedef unsigned long long uint64;
typedef unsigned int uint32;
typedef unsigned char uint8;

#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void

#define THREAD_NUMBER ((int64)blockIdx.x * blockDim.x + threadIdx.x)
#define N_THREADS ((int64)gridDim.x * blockDim.x)
#define LANE ((int)(threadIdx.x % warpSize))
#define ALL_LANES 0xFFFFFFFFu

// The counter is 64 bits wide, because the last stride over 2^31 rows would overflow an int.
#define GRID_STRIDE(i, n) for (int64 i = THREAD_NUMBER; i < (n); i += N_THREADS)
// All lanes of a warp get the same `i`.
#define GRID_STRIDE_BY_WARP(i, n) for (int64 i = THREAD_NUMBER / warpSize; i < (n); i += N_THREADS / warpSize)
#define BLOCK_STRIDE(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)

template <typename T>
__device__ inline T smaller(T a, T b) {
    return a < b ? a : b;
}

template <typename T>
__device__ inline T larger(T a, T b) {
    return a > b ? a : b;
}

// Reads a word that other threads may be changing, where a stale value only costs the caller an atomic.
// It is not volatile, since that would send every read of a hot key past the L1 cache to one L2 slice.
template <typename T>
__device__ inline T peek(const T* word) {
    return *word;
}

// Every lane of the warp must call this, and each gets the result.
template <typename T, typename Join>
__device__ inline T join_lanes(T value, Join join) {
    for (int distance = 1; distance < warpSize; distance *= 2) {
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

__device__ inline double warp_sum(double value) {
    return join_lanes(value, [](double a, double b) { return a + b; });
}

template <typename T>
__device__ inline T warp_max(T value) {
    return join_lanes(value, [](T a, T b) { return larger(a, b); });
}
