// Learning and finding keys in one kind of hash table: integers of type `Item`, pairs of codes, and strings.
//
// A slot is one word, so that it is claimed and published whole and needs no fence: a code above a 33-bit tag.
// An integer that fits in 32 bits is its own tag. Any other key's tag is the number of a row that holds it, so
// keys are always compared in full. The capacity is a power of two, and the table starts as zeros.

constexpr int CODE_SHIFT = 33;
constexpr uint64 IS_ROW = 1ULL << 32, TAG = 2 * IS_ROW - 1, VACANT = 0, CODE_TO_COME = 1;

// MurmurHash3's finaliser: each input bit reaches each output bit, so patterned ids spread evenly.
__device__ inline uint64 mix(uint64 word) {
    word = (word ^ (word >> 33)) * 0xFF51AFD7ED558CCDULL;
    word = (word ^ (word >> 33)) * 0xC4CEB9FE1A85EC53ULL;
    return word ^ (word >> 33);
}

struct Word {
    int64 value;

    __device__ uint64 hash() const { return value; }  // Dense ids then lie side by side, as in a direct table.
    __device__ uint64 tag(int64 row) const { return value == (int)value ? (uint32)value : IS_ROW | row; }
    __device__ int64 record(int64) const { return value; }
    __device__ bool operator==(Word other) const { return value == other.value; }
};

struct Text {
    const uint8* bytes;
    int64 length;

    __device__ uint64 hash() const {
        uint64 state = length, word = 0;
        for (int64 at = 0; at < length; ++at) {
            word = word << 8 | bytes[at];
            if (at % 8 == 7) state = mix(state ^ word), word = 0;
        }
        return mix(state ^ word);
    }
    __device__ uint64 tag(int64 row) const { return IS_ROW | row; }
    __device__ int64 record(int64 row) const { return row; }
    __device__ bool operator==(Text other) const {
        int64 at = 0;
        while (length == other.length && at < length && bytes[at] == other.bytes[at]) ++at;
        return length == other.length && at == length;
    }
};

template <typename Integer>
struct Integers {
    const Integer* values;
    __device__ Word operator[](int64 row) const { return {values[row]}; }
};

struct Pairs {
    const int *left, *right;
    int64 right_size;
    __device__ Word operator[](int64 row) const { return {left[row] * right_size + right[row]}; }
};

// Arrow's layout, with 64-bit offsets.
struct Strings {
    const int64* offsets;
    const uint8* bytes;
    __device__ Text operator[](int64 row) const { return {bytes + offsets[row], offsets[row + 1] - offsets[row]}; }
};

// Double hashing: linear steps would crawl through a run of dense ids. An odd step reaches every slot.
struct Probe {
    uint64 hash, mask, at;

    __device__ Probe(uint64 hash, int64 capacity) : hash(hash), mask(capacity - 1), at(hash & mask) {}
    __device__ void next() { at = (at + (mix(hash) | 1)) & mask; }
};

// Whether a slot that was filled from `keys` holds this key, whose tag is `tag`.
template <typename Keys, typename Key>
__device__ inline bool holds(uint64 slot, const Keys& keys, Key key, uint64 tag) {
    return slot & tag & IS_ROW ? keys[(uint32)slot] == key : (slot & TAG) == tag;
}

struct Learner {
    uint64* slots;
    int64 capacity, room;
    uint64* count;
    int64* records;

    // The slot that holds this row's key, claimed if the key is new. Null if the table is too small.
    template <typename Keys>
    __device__ uint64* slot_of(const Keys& keys, int64 row) const {
        auto key = keys[row];
        uint64 tag = key.tag(row);
        Probe probe(key.hash(), capacity);
        for (int n_probes = 1;; ++n_probes, probe.next()) {
            // Threads in flight can fill the table past `room`, so a long search checks for that.
            if (n_probes % 64 == 0 && atomicOr(count, 0ULL) > (uint64)room) return nullptr;
            uint64 *at = slots + probe.at, slot = peek(at);
            if (slot == VACANT) slot = atomicCAS(at, VACANT, CODE_TO_COME << CODE_SHIFT | tag);
            if (slot == VACANT) {
                uint64 position = atomicAdd(count, 1ULL);
                atomicExch(at, (FIRST + position) << CODE_SHIFT | tag);
                if (position >= (uint64)room) return nullptr;
                records[position] = key.record(row);
                return at;
            }
            if (holds(slot, keys, key, tag)) return at;
        }
    }
};

// One pass gives each row its code, in the order in which keys win a slot, and each key an entry in `records`.
// A `count` above `room` means that the table was too small and that the results are void.
template <typename Keys>
__device__ void learn(Keys keys, int64 n_rows, Learner learner, int* codes) {
    for (int64 row = THREAD_NUMBER; row - LANE < n_rows; row += N_THREADS) {
        uint64* at = row < n_rows ? learner.slot_of(keys, row) : nullptr;
        // The vote also makes a warp publish all its codes before any lane waits for one. The lanes of a P100 do not
        // run on their own, so a waiting lane would otherwise block the one that it waits for.
        if (__any_sync(ALL_LANES, row < n_rows && !at)) return;
        if (!at) continue;
        uint64 code = peek(at) >> CODE_SHIFT;
        while (code < FIRST) code = atomicOr(at, 0ULL) >> CODE_SHIFT;
        codes[row] = code;
    }
}

template <typename Keys>
__device__ void fill(Keys distinct, int64 n_keys, uint64* slots, int64 capacity) {
    GRID_STRIDE(position, n_keys) {
        auto key = distinct[position];
        uint64 slot = (uint64)(FIRST + position) << CODE_SHIFT | key.tag(position);
        Probe probe(key.hash(), capacity);
        while (atomicCAS(slots + probe.at, VACANT, slot) != VACANT) probe.next();
    }
}

template <typename Keys, typename Known>
__device__ void find(Keys keys, int64 n_rows, Known distinct, const uint64* slots, int64 capacity, int* codes) {
    GRID_STRIDE(row, n_rows) {
        auto key = keys[row];
        Probe probe(key.hash(), capacity);
        while (slots[probe.at] != VACANT && !holds(slots[probe.at], distinct, key, key.tag(row))) probe.next();
        codes[row] = slots[probe.at] == VACANT ? UNKNOWN : slots[probe.at] >> CODE_SHIFT;
    }
}

KERNEL learn_integers(const Item* keys, int64 n_rows, uint64* slots, int64 capacity, int64 room, uint64* count,
                      int64* distinct, int* codes) {
    learn(Integers<Item>{keys}, n_rows, {slots, capacity, room, count, distinct}, codes);
}

KERNEL learn_pairs(const int* left, const int* right, int64 right_size, int64 n_rows, uint64* slots, int64 capacity,
                   int64 room, uint64* count, int64* distinct, int* codes) {
    learn(Pairs{left, right, right_size}, n_rows, {slots, capacity, room, count, distinct}, codes);
}

KERNEL learn_strings(const int64* offsets, const uint8* bytes, int64 n_rows, uint64* slots, int64 capacity, int64 room,
                     uint64* count, int64* rows_of_distinct, int* codes) {
    learn(Strings{offsets, bytes}, n_rows, {slots, capacity, room, count, rows_of_distinct}, codes);
}

KERNEL fill_integers(const int64* distinct, int64 n_keys, uint64* slots, int64 capacity) {
    fill(Integers<int64>{distinct}, n_keys, slots, capacity);
}

KERNEL fill_strings(const int64* offsets, const uint8* bytes, int64 n_keys, uint64* slots, int64 capacity) {
    fill(Strings{offsets, bytes}, n_keys, slots, capacity);
}

KERNEL find_integers(const Item* keys, int64 n_rows, const int64* distinct, const uint64* slots, int64 capacity,
                     int* codes) {
    find(Integers<Item>{keys}, n_rows, Integers<int64>{distinct}, slots, capacity, codes);
}

KERNEL find_strings(const int64* offsets, const uint8* bytes, int64 n_rows, const int64* known_offsets,
                    const uint8* known_bytes, const uint64* slots, int64 capacity, int* codes) {
    find(Strings{offsets, bytes}, n_rows, Strings{known_offsets, known_bytes}, slots, capacity, codes);
}
