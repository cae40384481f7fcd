// Gathers each row's sums and smooths them in one pass. `out` is (width, n_rows), so writes are coalesced.
// The table is `counts` or `sums`, whichever is not null.

struct Table {
    const int* counts;
    const double* sums;
    int64 n_folds, width;
    const int* cells;
    const uint8* folds;

    __device__ int64 fold(int64 row) const { return folds ? folds[row] : 0; }
    __device__ int64 cell(int64 row) const {
        return (cells ? cells[row] : row) * n_folds + (n_folds > 1 ? fold(row) : 0);
    }
    __device__ double at(int64 cell, int64 channel) const {
        int64 entry = cell * (1 + width) + channel;
        return counts ? counts[entry] : sums[entry];
    }
};

__device__ inline double divide(double numerator, double denominator) {
    return numerator / (denominator + (denominator == 0));
}

__device__ inline double shrink(double total, double n, double prior, double strength) {
    return n > 0 ? divide(total + strength * prior, n + strength) : prior;
}

// `prior_of(row, fold, column)` is what a small category shrinks toward.
template <typename Prior>
__device__ void write_means(Table table, const double* strengths, int64 n_rows, Item* out, Prior prior_of) {
    GRID_STRIDE(row, n_rows) {
        int64 fold = table.fold(row), cell = table.cell(row);
        double n = table.at(cell, 0);
        for (int64 column = 0; column < table.width; ++column) {
            double prior = prior_of(row, fold, column), strength = strengths[fold * table.width + column];
            out[column * n_rows + row] = shrink(table.at(cell, 1 + column), n, prior, strength);
        }
    }
}

KERNEL smoothed_means(const int* counts, const double* sums, int64 n_folds, int64 width, const int* cells,
                      const uint8* folds, const double* strengths, int64 n_rows, Item* out, const double* priors,
                      int64 prior_by_row) {
    Table table{counts, sums, n_folds, width, cells, folds};
    write_means(table, strengths, n_rows, out, [=](int64 row, int64 fold, int64 column) {
        return priors[(prior_by_row ? row : fold) * width + column];
    });
}

KERNEL means_toward_pair(const int* counts, const double* sums, int64 n_folds, int64 width, const int* cells,
                         const uint8* folds, const double* strengths, int64 n_rows, Item* out, const double* first,
                         const uint8* knows_first, const double* second, const uint8* knows_second) {
    Table table{counts, sums, n_folds, width, cells, folds};
    write_means(table, strengths, n_rows, out, [=](int64 row, int64, int64 column) {
        double a = first[column * n_rows + row], b = second[column * n_rows + row];
        return knows_first[row] == knows_second[row] ? (a + b) / 2 : knows_first[row] ? a : b;
    });
}

// The formulas of smoothing.py. `strengths` holds variances if `is_auto`. A step is how far apart the entries of
// two rows, or of two folds, lie: `width` or 0.
KERNEL smoothed_moments(const int* counts, const double* sums, int64 n_folds, int64 width, const int* cells,
                        const uint8* folds, const double* strengths, int64 n_rows, Item* out,
                        int64 strength_row_step, int64 strength_fold_step, const double* priors, int64 prior_row_step,
                        int64 prior_fold_step, const double* spreads, int64 is_auto, int64 is_std) {
    Table table{counts, sums, n_folds, width, cells, folds};
    GRID_STRIDE(row, n_rows) {
        int64 fold = table.fold(row), cell = table.cell(row);
        double n = table.at(cell, 0), freedom = larger(n - 1, 0.0);
        for (int64 column = 0; column < width; ++column) {
            double total = table.at(cell, 1 + column);
            double prior = priors[row * prior_row_step + fold * prior_fold_step + column];
            double strength = strengths[row * strength_row_step + fold * strength_fold_step + column];
            double spread = spreads ? spreads[cell] : larger(total * (1 - divide(total, n)), 0.0);
            if (is_auto) strength = divide(divide(spread, n), strength);
            double variance = divide(spread, larger(n - 1, n / 2));
            out[column * n_rows + row] = is_std ? sqrt(shrink(freedom * variance, freedom, prior * prior, strength))
                                                : shrink(total, n, prior, strength);
        }
    }
}
