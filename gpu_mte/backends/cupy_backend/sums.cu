// Sums per cell. Null `codes` or `folds` mean zeros, and null `weights` mean ones.

// Adds to a table of (n_cells, n_channels) through the block's shared memory, since atomics on one global
// address take turns. Every thread of the block must construct it and call `flush`.
//
// A table that fits is held whole, in as many copies as there is room for, so that a warp's threads rarely
// meet. For a larger one each slot goes to the first cell that asks for it. A hot cell asks early and so
// nearly always wins; a cell that finds its slot taken is likely cold, and goes to global memory.
class StagedTable {
    static const uint64 VACANT = ~0ULL;
    double* table;
    double* staged;
    uint64* owners;  // Null when the table is held whole.
    int64 n_cells, n_channels;
    int n_slots, own_copy;

public:
    __device__ StagedTable(double* table, int64 n_cells, int64 n_channels)
        : table(table), owners(nullptr), n_cells(n_cells), n_channels(n_channels), own_copy(0) {
        __shared__ double memory[STAGED_WORDS];
        staged = memory;
        int n_copies = STAGED_WORDS / (n_cells * n_channels);
        if (n_copies) {
            n_copies = n_copies < (int)blockDim.x ? n_copies : blockDim.x;
            n_slots = n_copies * n_cells;
            own_copy = threadIdx.x % n_copies * n_cells;
        } else {
            n_slots = STAGED_WORDS / (n_channels + 1);
            owners = (uint64*)(memory + n_slots * n_channels);
            BLOCK_STRIDE(slot, n_slots) owners[slot] = VACANT;
        }
        BLOCK_STRIDE(word, n_slots * n_channels) staged[word] = 0;
        __syncthreads();
    }

    // Negative for a cell that is not staged.
    __device__ int slot_of(int64 cell) {
        if (!owners) return own_copy + cell;
        if (!n_slots) return -1;
        int slot = __umulhi((uint32)cell * 0x9E3779B9u, n_slots);
        uint64 owner = peek(owners + slot);
        if (owner == VACANT) owner = atomicCAS(owners + slot, VACANT, (uint64)cell);
        return owner == VACANT || owner == (uint64)cell ? slot : -1;
    }

    __device__ void add(int64 cell, int slot, int64 channel, double amount) {
        if (amount == 0) return;
        if (slot >= 0) atomicAdd(staged + slot * n_channels + channel, amount);
        else atomicAdd(table + cell * n_channels + channel, amount);
    }

    __device__ void flush() {
        __syncthreads();
        int width = n_channels, n_words = (owners ? n_slots : n_cells) * width;
        BLOCK_STRIDE(word, n_words) {
            double total = 0;
            for (int copy = word; copy < n_slots * width; copy += n_words) total += staged[copy];
            if (total != 0) atomicAdd(table + (owners ? owners[word / width] * width + word % width : word), total);
        }
    }
};

__device__ inline int64 cell_of(const int* codes, const uint8* folds, int64 n_folds, int64 row) {
    return (codes ? codes[row] : 0) * n_folds + (folds ? folds[row] : 0);
}

// Exactly one of `numbers` and `classes` is given.
KERNEL group_sums(const int* codes, const uint8* folds, const double* numbers, const int* classes,
                  const double* weights, int64 n_rows, int64 size, int64 n_folds, int64 width, double* sums) {
    StagedTable table(sums, size * n_folds, 1 + width);
    GRID_STRIDE(row, n_rows) {
        int64 cell = cell_of(codes, folds, n_folds, row);
        int slot = table.slot_of(cell);
        double weight = weights ? weights[row] : 1;
        table.add(cell, slot, 0, weight);
        if (classes) table.add(cell, slot, 1 + classes[row], weight);
        else table.add(cell, slot, 1, weight * numbers[row]);
    }
    table.flush();
}

KERNEL group_squares(const int* codes, const uint8* folds, const double* numbers, const double* weights,
                     int64 n_rows, int64 size, int64 n_folds, const double* centres, double* squares) {
    StagedTable table(squares, size * n_folds, 1);
    GRID_STRIDE(row, n_rows) {
        int64 cell = cell_of(codes, folds, n_folds, row);
        double distance = numbers[row] - centres[cell];
        table.add(cell, table.slot_of(cell), 0, distance * distance * (weights ? weights[row] : 1));
    }
    table.flush();
}

// A thread owns one channel of one key, across the folds.
KERNEL sum_other_folds(double* sums, int64 size, int64 n_folds, int64 n_channels, double* totals) {
    GRID_STRIDE(entry, size * n_channels) {
        double* by_fold = sums + entry / n_channels * n_folds * n_channels + entry % n_channels;
        double earlier[MAX_FOLDS], total = 0, later = 0;
        for (int fold = 0; fold < n_folds; ++fold) {
            earlier[fold] = total;
            total += by_fold[fold * n_channels];
        }
        for (int fold = n_folds - 1; fold >= 0; --fold) {
            double own = by_fold[fold * n_channels];
            by_fold[fold * n_channels] = earlier[fold] + later;
            later += own;
        }
        totals[entry] = total;
    }
}

KERNEL size_profile(const double* sums, int64 size, int64 n_folds, int64 width, const double* centre,
                    double* profile) {
    StagedTable table(profile, n_folds * SIZE_BINS, 2 + width);
    GRID_STRIDE(cell, size * n_folds) {
        const double* own = sums + cell * (1 + width);
        double n = own[0];
        if (!(n > 0)) continue;
        int64 fold = cell % n_folds;
        int64 bin = ((__double_as_longlong(n) + (1LL << (SIZE_BIN_SHIFT - 1))) >> SIZE_BIN_SHIFT) - SIZE_BIN_ZERO;
        bin = fold * SIZE_BINS + (bin < 0 ? 0 : bin < SIZE_BINS ? bin : SIZE_BINS - 1);
        int slot = table.slot_of(bin);
        table.add(bin, slot, 0, 1);
        table.add(bin, slot, 1, n);
        for (int64 column = 0; column < width; ++column) {
            double excess = own[1 + column] - n * centre[fold * width + column];
            table.add(bin, slot, 2 + column, excess * excess / n);
        }
    }
    table.flush();
}
