// Counting strata and assigning folds; folds.cuh has the method. The grid has a warp for each chunk.
#include "folds.cuh"
#include "staged.cuh"

// Fills `counts`, and `sizes` with the rows of each stratum and then those of none. `copy` may be null.
KERNEL count_strata(const Item* strata, int64 n_rows, int64 n_strata, int64 n_chunks, int* counts, int* sizes,
                    int* copy) {
    StagedTable<int> totals(sizes, n_strata + 1, 1);
    walk_chunks(n_rows, n_chunks, [&](int64 row, int64 chunk) {
        int stratum = row < 0 ? -1 : (int)smaller<uint64>((int64)strata[row], n_strata);
        Peers peers(stratum);
        if (row < 0) return;
        if (copy) copy[row] = stratum;
        if (LANE != peers.first()) return;
        totals.add(stratum, peers.count());
        if (stratum < n_strata) atomicAdd(counts + stratum * n_chunks + chunk, peers.count());
    });
    totals.flush();
}

KERNEL assign_folds(const int* strata, int64 n_rows, int64 n_chunks, int* counts, const int* ends, int64 n_folds,
                    int64 seed, uint8* folds) {
    assign_all(strata, n_rows, n_chunks, counts, ends, n_folds, seed, [&](int64 row, int fold) { folds[row] = fold; });
}
