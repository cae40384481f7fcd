// Sums per cell, in tables of `Item`: int where every sum is a count of rows, else double. Tables start as zeros.
// Null `codes` or `folds` mean zeros.
#include "folds.cuh"
#include "profile.cuh"
#include "response.cuh"

class Sums {
    StagedTable<Item> table;
    Item* sums;
    Response response;

public:
    __device__ Sums(Item* sums, int64 n_cells, Response response)
        : table(sums, n_cells, 1 + response.width()), sums(sums), response(response) {}

    __device__ void add(int64 cell, int64 row) {
        int slot = table.slot_of(cell);
        if (sizeof(Item) == 4 && slot < 0 && !response.n_classes) {  // Both counts go up in one atomic.
            atomicAdd((uint64*)sums + cell, (uint64)response.labels[row] << 32 | 1);
            return;
        }
        Item weight = response.weight(row);
        table.add(cell, slot, 0, weight);
        if (response.n_classes) table.add(cell, slot, 1 + response.labels[row], weight);
        else table.add(cell, slot, 1, weight * (Item)response.value(row, 0));
    }

    __device__ void flush() { table.flush(); }
};

__device__ inline int64 cell_of(const int* codes, const uint8* folds, int64 n_folds, int64 row) {
    return (codes ? codes[row] : 0) * n_folds + (folds ? folds[row] : 0);
}

KERNEL group_sums(const int* codes, int64 size, const double* numbers, const int* labels, const double* weights,
                  int64 n_classes, Item* sums, int64 n_rows, const uint8* folds, int64 n_folds) {
    Sums table(sums, size * n_folds, {numbers, labels, weights, n_classes});
    GRID_STRIDE(row, n_rows) table.add(cell_of(codes, folds, n_folds, row), row);
    table.flush();
}

// `assign_folds` and `group_sums` in one pass.
KERNEL assign_and_sum(const int* codes, int64 size, const double* numbers, const int* labels, const double* weights,
                      int64 n_classes, Item* sums, const int* strata, int64 n_rows, int64 n_chunks, int* counts,
                      const int* ends, int64 n_folds, int64 seed, uint8* folds) {
    Sums table(sums, size * n_folds, {numbers, labels, weights, n_classes});
    assign_all(strata, n_rows, n_chunks, counts, ends, n_folds, seed, [&](int64 row, int fold) {
        folds[row] = fold;
        table.add(cell_of(codes, nullptr, n_folds, row) + fold, row);
    });
    table.flush();
}

KERNEL group_squares(const int* codes, const uint8* folds, const double* numbers, const double* weights,
                     int64 n_rows, int64 size, int64 n_folds, const double* centres, double* squares) {
    StagedTable<double> table(squares, size * n_folds, 1);
    GRID_STRIDE(row, n_rows) {
        int64 cell = cell_of(codes, folds, n_folds, row);
        double distance = numbers[row] - centres[cell];
        table.add(cell, distance * distance * (weights ? weights[row] : 1));
    }
    table.flush();
}

// Replaces each fold's entry by the sum of the others, and returns the total.
__device__ inline double exchange_folds(Item* by_fold, int64 n_folds, int64 stride) {
    Item earlier[MAX_FOLDS], total = 0, later = 0;
    for (int fold = 0; fold < n_folds; ++fold) {
        earlier[fold] = total;
        total += by_fold[fold * stride];
    }
    for (int fold = n_folds - 1; fold >= 0; --fold) {
        Item own = by_fold[fold * stride];
        by_fold[fold * stride] = earlier[fold] + later;
        later += own;
    }
    return total;
}

// A thread owns one channel of one key, across the folds.
KERNEL sum_other_folds(Item* sums, int64 size, int64 n_folds, int64 width, double* totals) {
    GRID_STRIDE(entry, size * (1 + width)) {
        Item* by_fold = sums + entry / (1 + width) * n_folds * (1 + width) + entry % (1 + width);
        totals[entry] = exchange_folds(by_fold, n_folds, 1 + width);
    }
}

struct Moments {
    double n, total, spread;

    // Chan's update.
    __device__ Moments operator+(Moments other) const {
        double gap = n > 0 && other.n > 0 ? total / n - other.total / other.n : 0;
        double gain = gap == 0 ? 0 : n / (n + other.n) * other.n * gap * gap;
        return {n + other.n, total + other.total, spread + other.spread + gain};
    }
};

// A thread owns one key.
KERNEL pool_other_folds(const double* sums, double* spreads, int64 size, int64 n_folds, double* totals) {
    GRID_STRIDE(key, size) {
        int64 first = key * n_folds;
        auto of = [&](int fold) {
            return Moments{sums[2 * (first + fold)], sums[2 * (first + fold) + 1], spreads[first + fold]};
        };
        Moments earlier[MAX_FOLDS], all{0, 0, 0}, later{0, 0, 0};
        for (int fold = 0; fold < n_folds; ++fold) earlier[fold] = all, all = all + of(fold);
        for (int fold = n_folds - 1; fold >= 0; --fold) {
            Moments own = of(fold);
            spreads[first + fold] = (earlier[fold] + later).spread;
            later = later + own;
        }
        totals[key] = all.spread;
    }
}

KERNEL size_profile(const Item* sums, int64 size, int64 n_folds, int64 width, const double* centres, double* bins) {
    Profile profile(bins, n_folds, width);
    GRID_STRIDE(cell, size * n_folds) profile.add(cell % n_folds, sums + cell * (1 + width), centres);
    profile.flush();
}

// `sum_other_folds` and `size_profile` in one pass. A thread owns one key.
KERNEL sum_others_and_profile(Item* sums, int64 size, int64 n_folds, int64 width, double* totals,
                              const double* centres, double* bins) {
    Profile profile(bins, n_folds, width);
    int64 n_channels = 1 + width;
    GRID_STRIDE(key, size) {
        Item* cells = sums + key * n_folds * n_channels;
        for (int64 channel = 0; channel < n_channels; ++channel) {
            totals[key * n_channels + channel] = exchange_folds(cells + channel, n_folds, n_channels);
        }
        for (int fold = 0; fold < n_folds; ++fold) profile.add(fold, cells + fold * n_channels, centres);
    }
    profile.flush();
}
