// Gathers each row's sums and smooths them in one pass. `out` is (width, n_rows), so writes are coalesced.
// The table is `counts` or `sums`, whichever is not null.

struct Table {
    const int* counts;
    const double* sums;
    int64 n_folds, width;
    const int* cells;
    const uint8* folds;

    __device__ int64 fold(int64 row) const { return folds ? folds[row] : 0; }
    __device__ int64 cell(int64 row) const { return (cells ? cells[row] : row) * n_folds + (n_folds > 1 ? fold(row) : 0); }
    __device__ double at(int64 cell, int64 channel) const {
        int64 entry = cell * (1 + width) + channel;
        return counts ? counts[entry] : sums[entry];
    }
};

// `prior_of(row, fold, column)` is what a small category shrinks toward.
template <typename Prior>
__device__ void write_means(Table table, const double* strengths, int64 n_rows, Item* out, Prior prior_of) {
    GRID_STRIDE(row, n_rows) {
        int64 fold = table.fold(row), cell = table.cell(row);
        double n = table.at(cell, 0);
        for (int64 column = 0; column < table.width; ++column) {
            double prior = prior_of(row, fold, column), strength = strengths[fold * table.width + column];
            out[column * n_rows + row] = n > 0 ? (table.at(cell, 1 + column) + strength * prior) / (n + strength) : prior;
        }
    }
}

KERNEL smoothed_means(const int* counts, const double* sums, int64 n_folds, int64 width, const int* cells,
                      const uint8* folds, const double* strengths, int64 n_rows, Item* out, const double* priors,
                      int64 prior_by_row) {
    write_means({counts, sums, n_folds, width, cells, folds}, strengths, n_rows, out,
                [=](int64 row, int64 fold, int64 column) { return priors[(prior_by_row ? row : fold) * width + column]; });
}

KERNEL means_toward_pair(const int* counts, const double* sums, int64 n_folds, int64 width, const int* cells,
                         const uint8* folds, const double* strengths, int64 n_rows, Item* out, const double* first,
                         const uint8* knows_first, const double* second, const uint8* knows_second) {
    write_means({counts, sums, n_folds, width, cells, folds}, strengths, n_rows, out, [=](int64 row, int64, int64 column) {
        double a = first[column * n_rows + row], b = second[column * n_rows + row];
        return knows_first[row] == knows_second[row] ? (a + b) / 2 : knows_first[row] ? a : b;
    });
}
