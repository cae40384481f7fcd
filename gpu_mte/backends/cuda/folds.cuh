// The folds of numpy/folds.py, in 32-bit arithmetic because a GPU divides 64-bit integers slowly.

__device__ inline uint32 scramble(uint32 word) {
    word = (word ^ (word >> 16)) * 0x21F0AAADu;
    word = (word ^ (word >> 15)) * 0x735A2D97u;
    return word ^ (word >> 15);
}

// There are fewer than 2^31 rows, so no sum of two row numbers overflows.
__device__ inline uint32 fold_of(uint32 rank, uint32 start, uint32 size, uint32 n_folds, uint32 seed) {
    uint32 width = size / n_folds;
    if (rank >= width * n_folds) return (start + rank + seed % n_folds) % n_folds;
    uint32 line = rank / width;
    uint32 salt = scramble(seed + start);
    uint32 column = (rank + __umulhi(scramble(salt + line), width)) % width;
    uint32 fold = line + __umulhi(scramble(scramble(salt) + column), n_folds);
    return fold < n_folds ? fold : fold - n_folds;
}

// A row's rank in its stratum comes from a counting sort that moves no row. Each warp owns a chunk of
// consecutive rows, and that chunk's column of `counts`, which is (n_strata, n_chunks).
//
// Calls `visit(row, chunk)` in all lanes together, in order of rows. Past the chunk's end, `row` is -1.
template <typename Visit>
__device__ void walk_chunks(int64 n_rows, int64 n_chunks, Visit visit) {
    int64 length = (n_rows + 32 * n_chunks - 1) / (32 * n_chunks) * 32;
    GRID_STRIDE_BY_WARP(chunk, n_chunks) {
        int64 stop = smaller((chunk + 1) * length, n_rows);
        for (int64 first = chunk * length; first < stop; first += warpSize) {
            visit(first + LANE < stop ? first + LANE : -1, chunk);
        }
    }
}

// A mask of the lanes that pass the same value. Every lane of the warp must call this.
__device__ inline uint32 lanes_with(int value) {
#if __CUDA_ARCH__ >= 700
    return __match_any_sync(ALL_LANES, value);
#else  // A P100 lacks that instruction, so the warp votes on one value at a time.
    uint32 own = 0;
    for (uint32 left = ALL_LANES; left;) {
        bool is_same = value == __shfl_sync(ALL_LANES, value, __ffs(left) - 1);
        uint32 same = __ballot_sync(ALL_LANES, is_same);
        if (is_same) own = same;
        left &= ~same;
    }
    return own;
#endif
}

// The lanes whose rows are in one stratum, of which the first speaks for all.
struct Peers {
    uint32 lanes;

    __device__ Peers(int stratum) : lanes(lanes_with(stratum)) {}
    __device__ int first() const { return __ffs(lanes) - 1; }
    __device__ int count() const { return __popc(lanes); }
    __device__ int before() const { return __popc(lanes & ((1u << LANE) - 1)); }
};

// Calls `use(row, fold)` for every row. `ends` is the running total of `counts`, which is used up.
// Null `strata` are one stratum, and need neither.
template <typename Use>
__device__ void assign_all(const int* strata, int64 n_rows, int64 n_chunks, int* counts, const int* ends, int64 n_folds,
                           int64 seed, Use use) {
    if (!strata) {
        GRID_STRIDE(row, n_rows) use(row, fold_of(row, 0, n_rows, n_folds, seed));
        return;
    }
    walk_chunks(n_rows, n_chunks, [&](int64 row, int64 chunk) {
        int stratum = row < 0 ? -1 : strata[row], to_come = 0;
        Peers peers(stratum);
        int64 entry = stratum * n_chunks + chunk;
        if (row >= 0 && LANE == peers.first()) to_come = atomicAdd(counts + entry, -peers.count());
        to_come = __shfl_sync(ALL_LANES, to_come, peers.first());
        if (row < 0) return;
        int start = stratum ? ends[stratum * n_chunks - 1] : 0, size = ends[(stratum + 1) * n_chunks - 1] - start;
        use(row, fold_of(ends[entry] - to_come + peers.before() - start, start, size, n_folds, seed));
    });
}
