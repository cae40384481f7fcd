// One array for all the instances of a template, which would otherwise each reserve their own.
__device__ inline uint64* staging_memory() {
    __shared__ uint64 memory[STAGED_WORDS];
    return memory;
}

// Adds to a table of (n_cells, n_channels) through the block's shared memory, since atomics on one global
// address take turns. Every thread of the block must construct it and call `flush`.
//
// A table that fits is held whole, in as many copies as there is room for, so that a warp's threads rarely
// meet. For a larger one each slot goes to the first cell that asks for it. A hot cell asks early and so
// nearly always wins; a cell that finds its slot taken is likely cold, and goes to global memory.
template <typename Sum>
class StagedTable {
    static const uint64 VACANT = ~0ULL;
    // Shared memory adds integers itself, but doubles by compare and swap, so a hot cell of those gets more slots.
    static const int SLOTS_PER_CELL = sizeof(Sum) == 8 ? 4 : 1;
    Sum* table;
    Sum* staged;
    uint64* owners;  // Null when the table is held whole.
    int64 n_cells, n_channels;
    int n_slots, own_copy;

public:
    __device__ StagedTable(Sum* table, int64 n_cells, int64 n_channels)
        : table(table), owners(nullptr), n_cells(n_cells), n_channels(n_channels), own_copy(0) {
        uint64* memory = staging_memory();
        staged = (Sum*)memory;
        int n_copies = smaller<int64>(8 * STAGED_WORDS / (n_cells * n_channels * sizeof(Sum)), blockDim.x);
        if (n_copies) {
            n_slots = n_copies * n_cells;
            own_copy = threadIdx.x % n_copies * n_cells;
        } else {
            n_slots = 8 * STAGED_WORDS / (n_channels * sizeof(Sum) + 8);
            owners = memory;
            staged = (Sum*)(memory + n_slots);
            BLOCK_STRIDE(slot, n_slots) owners[slot] = VACANT;
        }
        BLOCK_STRIDE(word, n_slots * n_channels) staged[word] = 0;
        __syncthreads();
    }

    // Negative for a cell that is not staged.
    __device__ int slot_of(int64 cell) {
        if (!owners) return own_copy + cell;
        if (!n_slots) return -1;
        int slot = __umulhi((uint32)(cell * SLOTS_PER_CELL + threadIdx.x % SLOTS_PER_CELL) * 0x9E3779B9u, n_slots);
        uint64 owner = peek(owners + slot);
        if (owner == VACANT) owner = atomicCAS(owners + slot, VACANT, (uint64)cell);
        return owner == VACANT || owner == (uint64)cell ? slot : -1;
    }

    __device__ void add(int64 cell, int slot, int64 channel, Sum amount) {
        if (amount == 0) return;
        if (slot >= 0) atomicAdd(staged + slot * n_channels + channel, amount);
        else atomicAdd(table + cell * n_channels + channel, amount);
    }

    // For a table of one channel.
    __device__ void add(int64 cell, Sum amount) { add(cell, slot_of(cell), 0, amount); }

    __device__ void flush() {
        __syncthreads();
        int width = n_channels, n_words = (owners ? n_slots : n_cells) * width;
        BLOCK_STRIDE(word, n_words) {
            Sum total = 0;
            for (int copy = word; copy < n_slots * width; copy += n_words) total += staged[copy];
            if (total != 0) atomicAdd(table + (owners ? owners[word / width] * width + word % width : word), total);
        }
    }
};
