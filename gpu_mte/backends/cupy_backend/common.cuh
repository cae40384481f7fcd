// Prepended to every kernel file, after `Item` and the protocol's constants.
// Kernels take only pointers and int64 scalars, and give the same result on a grid of any shape.

typedef long long int64;
typedef unsigned long long uint64;
typedef unsigned int uint32;
typedef unsigned char uint8;

#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK_THREADS) void

// The counter is 64 bits wide, because the last stride over 2^31 rows would overflow an int.
#define GRID_STRIDE(i, n) \
    for (int64 i = (int64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += (int64)gridDim.x * blockDim.x)

#define BLOCK_STRIDE(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)

// Reads a word that other threads may be changing, where a stale value only costs the caller an atomic.
// It is not volatile, since that would send every read of a hot key past the L1 cache to one L2 slice.
template <typename T>
__device__ inline T peek(const T* word) {
    return *word;
}

// MurmurHash3's finaliser: each input bit reaches each output bit, so patterned ids spread evenly.
__device__ inline uint64 mix(uint64 word) {
    word = (word ^ (word >> 33)) * 0xFF51AFD7ED558CCDULL;
    word = (word ^ (word >> 33)) * 0xC4CEB9FE1A85EC53ULL;
    return word ^ (word >> 33);
}
