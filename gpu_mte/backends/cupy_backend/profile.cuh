// The protocol's profile of sizes: for each fold and size bin, the cells, their weight and their squared excesses.
#include "staged.cuh"

class Profile {
    StagedTable<double> table;
    int64 width;

public:
    __device__ Profile(double* profile, int64 n_folds, int64 width)
        : table(profile, n_folds * SIZE_BINS, 2 + width), width(width) {}

    template <typename Sum>
    __device__ void add(int64 fold, const Sum* cell, const double* centres) {
        double n = cell[0];
        if (!(n > 0)) return;
        int64 bin = ((__double_as_longlong(n) + (1LL << (SIZE_BIN_SHIFT - 1))) >> SIZE_BIN_SHIFT) - SIZE_BIN_ZERO;
        bin = fold * SIZE_BINS + larger<int64>(0, smaller<int64>(bin, SIZE_BINS - 1));
        int slot = table.slot_of(bin);
        table.add(bin, slot, 0, 1);
        table.add(bin, slot, 1, n);
        for (int64 channel = 1; channel <= width; ++channel) {
            double excess = cell[channel] - n * centres[fold * width + channel - 1];
            table.add(bin, slot, 1 + channel, excess * excess / n);
        }
    }

    __device__ void flush() { table.flush(); }
};
