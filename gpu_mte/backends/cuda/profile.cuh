// The profile of sizes: for each fold and size bin, the cells, their weight and their squared excesses.
#include "staged.cuh"

class Profile {
    StagedTable<double> table;
    int64 width;

public:
    __device__ Profile(double* profile, int64 n_folds, int64 width)
        : table(profile, n_folds * SIZE_BINS, 2 + width), width(width) {}

    // One column of one cell. The first column also counts the cell.
    __device__ void add(int64 fold, int64 column, double n, double total, const double* centres) {
        if (!(n > 0)) return;
        int64 bin = ((__double_as_longlong(n) + (1LL << (SIZE_BIN_SHIFT - 1))) >> SIZE_BIN_SHIFT) - SIZE_BIN_ZERO;
        bin = fold * SIZE_BINS + larger<int64>(0, smaller<int64>(bin, SIZE_BINS - 1));
        int slot = table.slot_of(bin);
        if (!column) table.add(bin, slot, 0, 1), table.add(bin, slot, 1, n);
        double excess = total - n * centres[fold * width + column];
        table.add(bin, slot, 2 + column, excess * excess / n);
    }

    template <typename Sum>
    __device__ void add(int64 fold, const Sum* cell, const double* centres) {
        for (int64 column = 0; column < width; ++column) add(fold, column, cell[0], cell[1 + column], centres);
    }

    __device__ void flush() { table.flush(); }
};
