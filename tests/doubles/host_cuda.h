// Just enough CUDA to run the kernels as host C++: each CUDA thread is a real thread, all blocks run at
// once, and the atomics are real and, like a GPU's, order nothing. A warp has 1, 2, 4... threads.
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __launch_bounds__(n_threads)

struct Dimension {
    unsigned x;
};

struct Block {
    pthread_barrier_t barrier;
    pthread_mutex_t lock;
    void* shared;
};

struct Warp {
    pthread_barrier_t barrier;
    long long offers[2][32];  // Used in turn, so that one barrier serves an exchange.
};

static thread_local int warpSize, n_exchanges;
static thread_local Warp* own_warp;
static thread_local Dimension threadIdx, blockIdx, blockDim, gridDim;
static thread_local Block* own_block;

inline void __syncthreads() { pthread_barrier_wait(&own_block->barrier); }

// What each lane has offered. A lane that does not come hangs the others, as it would on a GPU.
template <typename T>
const long long* exchange(T value) {
    long long* offers = own_warp->offers[n_exchanges++ % 2];
    long long word = 0;
    memcpy(&word, &value, sizeof value);
    offers[threadIdx.x % warpSize] = word;
    if (warpSize > 1) pthread_barrier_wait(&own_warp->barrier);
    return offers;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
    memcpy(&value, exchange(value) + lane, sizeof value);
    return value;
}

template <typename T> T __shfl_xor_sync(unsigned lanes, T value, int distance) { return __shfl_sync(lanes, value, threadIdx.x % warpSize ^ distance); }

inline unsigned __match_any_sync(unsigned, int value) {
    const long long* offers = exchange(value);
    unsigned peers = 0;
    for (int lane = 0; lane < warpSize; ++lane) peers |= unsigned(offers[lane] == offers[threadIdx.x % warpSize]) << lane;
    return peers;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

// Stands for a kernel's one __shared__ array. It starts as garbage, and a sanitizer knows its bounds.
inline void* shared_memory(size_t n_bytes) {
    pthread_mutex_lock(&own_block->lock);
    if (!own_block->shared) own_block->shared = memset(malloc(n_bytes), 0x71, n_bytes);
    pthread_mutex_unlock(&own_block->lock);
    return own_block->shared;
}

// The one read that races by design; see common.cuh.
template <typename T> __attribute__((no_sanitize_thread)) inline T peek(const T* word);

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline long long __double_as_longlong(double number) { return __builtin_bit_cast(long long, number); }

template <typename T, typename Change>
T atomically(T* word, Change change) {
    T old, updated;
    __atomic_load(word, &old, __ATOMIC_RELAXED);
    do updated = change(old);
    while (!__atomic_compare_exchange(word, &old, &updated, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

template <typename T> T atomicAdd(T* word, T value) { return atomically(word, [=](T old) { return old + value; }); }
template <typename T> T atomicExch(T* word, T value) { return atomically(word, [=](T) { return value; }); }
template <typename T> T atomicOr(T* word, T value) { return atomically(word, [=](T old) { return old | value; }); }
template <typename T> T atomicMin(T* word, T value) { return atomically(word, [=](T old) { return old < value ? old : value; }); }
template <typename T> T atomicMax(T* word, T value) { return atomically(word, [=](T old) { return old > value ? old : value; }); }
template <typename T> T atomicCAS(T* word, T expected, T value) { return atomically(word, [=](T old) { return old == expected ? value : old; }); }

struct Thread {
    pthread_t handle;
    void (*kernel)(long long*);
    long long* arguments;
    Block* block;
    Warp* warp;
    unsigned number, n_blocks, n_threads, warp_size;
};

extern "C" void run_grid(void (*kernel)(long long*), long long* arguments, unsigned n_blocks, unsigned n_threads,
                         unsigned warp_size) {
    Block blocks[n_blocks];
    Thread threads[n_blocks * n_threads];
    for (Block& block : blocks) {
        block = {{}, PTHREAD_MUTEX_INITIALIZER, nullptr};
        pthread_barrier_init(&block.barrier, nullptr, n_threads);
    }
    Warp warps[n_blocks * n_threads / warp_size];
    for (Warp& warp : warps) pthread_barrier_init(&warp.barrier, nullptr, warp_size);
    auto run = [](void* start) -> void* {
        Thread& thread = *(Thread*)start;
        threadIdx = {thread.number % thread.n_threads};
        blockIdx = {thread.number / thread.n_threads};
        blockDim = {thread.n_threads};
        gridDim = {thread.n_blocks};
        warpSize = thread.warp_size;
        own_block = thread.block;
        own_warp = thread.warp;
        thread.kernel(thread.arguments);
        return nullptr;
    };
    for (unsigned number = 0; number < n_blocks * n_threads; ++number) {
        threads[number] = {{}, kernel, arguments, blocks + number / n_threads, warps + number / warp_size,
                           number, n_blocks, n_threads, warp_size};
        if (pthread_create(&threads[number].handle, nullptr, run, threads + number)) abort();
    }
    for (Thread& thread : threads) pthread_join(thread.handle, nullptr);
    for (Warp& warp : warps) pthread_barrier_destroy(&warp.barrier);
    for (Block& block : blocks) {
        pthread_barrier_destroy(&block.barrier);
        free(block.shared);
    }
}
