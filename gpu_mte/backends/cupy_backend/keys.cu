// Learning and finding integer keys of type `Item`. A hash table's capacity is a power of two.

// Widens extent[0..1] to the smallest and the largest key.
KERNEL find_extent(const Item* keys, int64 n_rows, int64* extent) {
    int64 low = keys[0], high = low;
    GRID_STRIDE(row, n_rows) {
        int64 key = keys[row];
        low = key < low ? key : low;
        high = key > high ? key : high;
    }
    if (low < peek(extent)) atomicMin(extent, low);
    if (high > peek(extent + 1)) atomicMax(extent + 1, high);
}

// One bit per id keeps a million ids in 125 KB, and a hot key is written only until its bit shows.
KERNEL mark_seen(const Item* keys, int64 n_rows, int64 low, uint32* seen) {
    GRID_STRIDE(row, n_rows) {
        int64 offset = keys[row] - low;
        uint32 bit = 1u << (offset & 31);
        if (!(peek(seen + (offset >> 5)) & bit)) atomicOr(seen + (offset >> 5), bit);
    }
}

KERNEL unpack_seen(const uint32* seen, int64 n_ids, uint8* flags) {
    GRID_STRIDE(offset, n_ids) flags[offset] = (seen[offset >> 5] >> (offset & 31)) & 1;
}

// Appends each key other than `vacant` to `distinct` once, and counts them. `slots` starts full of `vacant`.
// A count above `room` means that the table was too small and that the results are void.
KERNEL collect_distinct(const Item* keys, int64 n_rows, int64 vacant, int64* slots, int64 capacity,
                        int64* distinct, int64 room, uint64* count) {
    GRID_STRIDE(row, n_rows) {
        int64 key = keys[row];
        if (key == vacant) continue;
        uint64 start = mix(key);
        for (int64 probe = 0;; ++probe) {
            // Threads in flight can fill the table past `room`, so a long search checks for that.
            if (probe % 64 == 63 && atomicAdd(count, 0ULL) > (uint64)room) return;
            int64* slot = slots + ((start + probe) & (capacity - 1));
            int64 held = peek(slot);
            if (held == vacant) held = atomicCAS((uint64*)slot, (uint64)vacant, (uint64)key);
            if (held == vacant) {
                uint64 position = atomicAdd(count, 1ULL);
                if (position >= (uint64)room) return;
                distinct[position] = key;
            }
            if (held == vacant || held == key) break;
        }
    }
}

KERNEL fill_direct(const Item* distinct, int64 n_keys, int64 low, int* table) {
    GRID_STRIDE(position, n_keys) table[distinct[position] - low] = FIRST + position;
}

KERNEL find_direct(const Item* keys, int64 n_rows, int64 low, const int* table, int64 n_ids, int* codes) {
    GRID_STRIDE(row, n_rows) {
        uint64 offset = (uint64)(int64)keys[row] - (uint64)low;  // A key below `low` wraps past the end.
        codes[row] = offset < (uint64)n_ids ? table[offset] : UNKNOWN;
    }
}

// One 16-byte load reads a whole slot. The code marks a vacant one, so that no key is reserved.
struct alignas(16) Slot {
    int64 key;
    uint64 code;
};

// The keys are distinct, so a slot is claimed without reading a key that is still being written.
KERNEL fill_hashed(const Item* distinct, int64 n_keys, int64* table, int64 capacity) {
    Slot* slots = (Slot*)table;
    GRID_STRIDE(position, n_keys) {
        int64 key = distinct[position];
        uint64 at = mix(key) & (capacity - 1);
        while (atomicCAS(&slots[at].code, (uint64)UNKNOWN, (uint64)(FIRST + position)) != UNKNOWN) {
            at = (at + 1) & (capacity - 1);
        }
        slots[at].key = key;
    }
}

KERNEL find_hashed(const Item* keys, int64 n_rows, const int64* table, int64 capacity, int* codes) {
    const Slot* slots = (const Slot*)table;
    GRID_STRIDE(row, n_rows) {
        int64 key = keys[row];
        uint64 at = mix(key);
        Slot slot;
        do slot = slots[at++ & (capacity - 1)];
        while (slot.code != UNKNOWN && slot.key != key);
        codes[row] = slot.code;
    }
}
