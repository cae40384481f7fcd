// Counting labels of type `Item`. A block counts in 32 bits, for which shared memory has atomics of its own.
#include "staged.cuh"

// Read as unsigned, a negative label is a large one. Any that is too large becomes `most`.
__device__ inline int capped(Item label, int64 most) { return smaller<uint64>((int64)label, most); }

template <typename Sum>
__device__ void count_pairs(const Item* truth, const Item* predicted, const double* weights, int64 n_rows, int64 side,
                            int64 most, Sum* cells, int* largest) {
    StagedTable<Sum> table(cells, side * side, 1);
    int top = 0;
    GRID_STRIDE(row, n_rows) {
        int actual = capped(truth[row], most), guess = capped(predicted[row], most);
        top = larger(top, larger(actual, guess));
        if (top < side) table.add(actual * side + guess, weights ? weights[row] : 1);
    }
    table.flush();
    top = warp_max(top);
    if (LANE == 0 && top > peek(largest)) atomicMax(largest, top);
}

// Checks and counts in one pass, into `counts` if `weights` is null and otherwise into `sums`.
// The matrix is (side, side), and void unless `largest` comes out below `side`.
KERNEL confusion(const Item* truth, const Item* predicted, const double* weights, int64 n_rows, int64 side, int64 most,
                 int* counts, double* sums, int* largest) {
    if (weights) count_pairs(truth, predicted, weights, n_rows, side, most, sums, largest);
    else count_pairs(truth, predicted, weights, n_rows, side, most, counts, largest);
}
