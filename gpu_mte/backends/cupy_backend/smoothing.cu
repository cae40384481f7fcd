// Gathers each row's sums and smooths them in one pass. `out` is (width, n_rows), so writes are coalesced.
KERNEL smoothed_means(const double* sums, int64 n_folds, int64 width, const int* cells, const uint8* folds,
                      const double* priors, int64 prior_by_row, const double* strengths, int64 n_rows,
                      Item* out) {
    GRID_STRIDE(row, n_rows) {
        int64 fold = folds ? folds[row] : 0;
        const double* own = sums + ((cells ? cells[row] : row) * n_folds + (n_folds > 1 ? fold : 0)) * (1 + width);
        double n = own[0];
        for (int64 column = 0; column < width; ++column) {
            double prior = priors[(prior_by_row ? row : fold) * width + column];
            double strength = strengths[fold * width + column];
            out[column * n_rows + row] = n > 0 ? (own[1 + column] + strength * prior) / (n + strength) : prior;
        }
    }
}
