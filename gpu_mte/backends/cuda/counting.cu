// Counting labels of type `Item`. Each kernel fills `counts` if `weights` is null, and otherwise `sums`.
// A block counts in 32 bits, for which shared memory has atomics of its own.
#include "staged.cuh"

constexpr int SAMPLED_ROWS = 256;

// A block's part of the matrix, in shared memory: the top left corner if the labels are few, else the diagonal,
// which is where a model that is any good puts most rows. It is held in as many copies as there is room for.
template <typename Sum>
class StagedMatrix {
    static constexpr int ROOM = 8 * STAGED_WORDS / sizeof(Sum);
    Sum *matrix, *staged;
    int stride, side, n_cells, n_copies, own_copy;
    bool is_square;

    __device__ int64 entry_of(int cell) const {
        return is_square ? (int64)(cell / side) * stride + cell % side : (int64)cell * (stride + 1);
    }

public:
    __device__ StagedMatrix(Sum* matrix, int stride, int likely_side) : matrix(matrix), stride(stride) {
        staged = (Sum*)staging_memory();
        is_square = (int64)likely_side * likely_side <= ROOM;
        side = is_square ? likely_side : smaller(likely_side, +ROOM);
        n_cells = is_square ? side * side : side;
        n_copies = smaller<int>(ROOM / n_cells, blockDim.x);
        own_copy = threadIdx.x % n_copies * n_cells;
        BLOCK_STRIDE(cell, n_copies * n_cells) staged[cell] = 0;
        __syncthreads();
    }

    __device__ void add(int row, int column, Sum amount) {
        if (row >= side || column >= side || (!is_square && row != column)) {
            atomicAdd(matrix + (int64)row * stride + column, amount);
        } else {
            atomicAdd(staged + own_copy + (is_square ? row * side + column : row), amount);
        }
    }

    __device__ void flush() {
        __syncthreads();
        BLOCK_STRIDE(cell, n_cells) {
            Sum total = 0;
            for (int copy = 0; copy < n_copies; ++copy) total += staged[copy * n_cells + cell];
            if (total != 0) atomicAdd(matrix + entry_of(cell), total);
        }
    }
};

// Read as unsigned, a negative label is a large one. Any that is too large becomes `most`.
__device__ inline int capped(Item label, int64 most) { return smaller<uint64>((int64)label, most); }

template <typename Sum>
__device__ void count_pairs(const Item* truth, const Item* predicted, const double* weights, int64 n_rows, int64 most,
                            Sum* cells, int* largest) {
    // Every warp reads the same spread of rows, and so makes the same guess. A wrong one costs only time.
    int top = 0;
    for (int64 sample = LANE; sample < SAMPLED_ROWS; sample += warpSize) {
        int64 row = sample * (n_rows - 1) / (SAMPLED_ROWS - 1);
        top = larger(top, larger(capped(truth[row], most), capped(predicted[row], most)));
    }
    top = warp_max(top);
    StagedMatrix<Sum> matrix(cells, most, smaller<int>(top + 1 + top / 8, most));
    if (top < most) {
        GRID_STRIDE(row, n_rows) {
            int actual = capped(truth[row], most), guess = capped(predicted[row], most);
            top = larger(top, larger(actual, guess));
            if (top < most) matrix.add(actual, guess, weights ? weights[row] : 1);
        }
    }
    matrix.flush();
    top = warp_max(top);
    if (LANE == 0 && top > peek(largest)) atomicMax(largest, top);
}

// Checks and counts in one pass. The matrix is (most, most), and void if `largest` comes out as `most`.
KERNEL confusion(const Item* truth, const Item* predicted, const double* weights, int64 n_rows, int64 most,
                 int* counts, double* sums, int* largest) {
    if (weights) count_pairs(truth, predicted, weights, n_rows, most, sums, largest);
    else count_pairs(truth, predicted, weights, n_rows, most, counts, largest);
}

template <typename Sum>
__device__ void count_margins(const Item* truth, const Item* predicted, const double* weights, int64 n_rows,
                              int64 size, Sum* cells) {
    StagedTable<Sum> table(cells, 3 * size, 1);
    GRID_STRIDE(row, n_rows) {
        Sum weight = weights ? weights[row] : 1;
        if (truth[row] == predicted[row]) {
            table.add(truth[row], weight);
        } else {
            table.add(size + truth[row], weight);
            table.add(2 * size + predicted[row], weight);
        }
    }
    table.flush();
}

// Fills (3, size) with each label's hits, misses and false alarms.
KERNEL outcomes(const Item* truth, const Item* predicted, const double* weights, int64 n_rows, int64 size, int* counts,
                double* sums) {
    if (weights) count_margins(truth, predicted, weights, n_rows, size, sums);
    else count_margins(truth, predicted, weights, n_rows, size, counts);
}

template <typename Sum>
__device__ void count_columns(const Item* flags, const double* weights, int64 n_rows, int64 n_columns, Sum* cells) {
    StagedTable<Sum> table(cells, n_columns, 1);
    GRID_STRIDE(entry, n_rows * n_columns) {
        if (flags[entry]) table.add(entry % n_columns, weights ? weights[entry / n_columns] : 1);
    }
    table.flush();
}

// Reads a matrix of flags in the order of memory, where CuPy's sum over its rows would run in one block.
KERNEL column_totals(const Item* flags, const double* weights, int64 n_rows, int64 n_columns, int* counts,
                     double* sums) {
    if (weights) count_columns(flags, weights, n_rows, n_columns, sums);
    else count_columns(flags, weights, n_rows, n_columns, counts);
}
