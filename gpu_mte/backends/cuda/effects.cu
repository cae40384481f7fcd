// The sweep of a joint model: each row's prediction, added back to the slots that it was made from.
#include "staged.cuh"

// A lane is one column of one model. `table` and `sums` are (n_lanes, n_slots), and `sums` starts as zeros.
// A thread takes a row through every lane, so that the row's slots come from memory once.
KERNEL effect_sums(const int* slots, int64 n_terms, const double* numbers, int64 n_numbers, const double* weights,
                   const uint8* folds, int64 n_rows, const double* table, const double* intercepts, int64 n_lanes,
                   int64 n_columns, int64 n_slots, double* sums) {
    StagedTable<double> staged(sums, n_lanes * n_slots, 1);
    GRID_STRIDE(row, n_rows) {
        for (int64 lane = 0; lane < n_lanes; ++lane) {
            if (folds && folds[row] == lane / n_columns) continue;
            int64 first = lane * n_slots, slopes = first + n_slots - n_numbers;
            double fitted = intercepts[lane];
            for (int64 term = 0; term < n_terms; ++term) fitted += table[first + slots[term * n_rows + row]];
            for (int64 k = 0; k < n_numbers; ++k) fitted += table[slopes + k] * numbers[k * n_rows + row];
            if (weights) fitted *= weights[row];
            for (int64 term = 0; term < n_terms; ++term) staged.add(first + slots[term * n_rows + row], fitted);
            for (int64 k = 0; k < n_numbers; ++k) staged.add(slopes + k, fitted * numbers[k * n_rows + row]);
        }
    }
    staged.flush();
}
