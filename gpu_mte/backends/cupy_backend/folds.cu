// The deal of dealing.py, in 32-bit arithmetic because a GPU divides 64-bit integers slowly.

__device__ inline uint32 scramble(uint32 word) {
    word = (word ^ (word >> 16)) * 0x21F0AAADu;
    word = (word ^ (word >> 15)) * 0x735A2D97u;
    return word ^ (word >> 15);
}

// There are fewer than 2^31 rows, so no sum of two row numbers overflows.
__device__ inline uint32 deal(uint32 rank, uint32 start, uint32 size, uint32 n_folds, uint32 seed) {
    uint32 width = size / n_folds;
    if (rank >= width * n_folds) return (start + rank + seed % n_folds) % n_folds;
    uint32 line = rank / width;
    uint32 salt = scramble(seed + start);
    uint32 column = (rank + __umulhi(scramble(salt + line), width)) % width;
    uint32 dealt = line + __umulhi(scramble(scramble(salt) + column), n_folds);
    return dealt < n_folds ? dealt : dealt - n_folds;
}

KERNEL deal_rows(int64 n_rows, int64 n_folds, int64 seed, uint8* folds) {
    GRID_STRIDE(row, n_rows) folds[row] = deal(row, 0, n_rows, n_folds, seed);
}

// A row's rank in its stratum comes from a counting sort that moves no row. Each thread owns a run of
// consecutive rows, and one column of `counts`, which is (n_strata, n_runs).
KERNEL count_strata(const int* strata, int64 n_rows, int64 run_length, int64 n_runs, int* counts) {
    GRID_STRIDE(run, n_runs) {
        for (int64 row = run * run_length; row < (run + 1) * run_length && row < n_rows; ++row) {
            ++counts[strata[row] * n_runs + run];
        }
    }
}

// `ends` is the running total of `counts`, and is used up; `stratum_ends` is a copy of its last column.
// Neighbouring threads write far apart, so each stores eight folds at a time. Runs are multiples of eight.
KERNEL deal_strata(const int* strata, int64 n_rows, int64 run_length, int64 n_runs, int* ends,
                   const int* stratum_ends, int64 n_folds, int64 seed, uint64* packed_folds) {
    GRID_STRIDE(run, n_runs) {
        int64 first = run * run_length;
        uint64 packed = 0;
        for (int64 row = (first + run_length < n_rows ? first + run_length : n_rows) - 1; row >= first; --row) {
            int stratum = strata[row];
            int start = stratum ? stratum_ends[stratum - 1] : 0;
            int rank = --ends[stratum * n_runs + run] - start;
            packed = packed << 8 | deal(rank, start, stratum_ends[stratum] - start, n_folds, seed);
            if (row % 8 == 0) packed_folds[row / 8] = packed;
        }
    }
}
