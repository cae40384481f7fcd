// A segmented scan with fading: each row's sums over earlier rows of its key. Times are of type `Item`.
//
// Rows are sorted by key, as tags, and cut into runs of equal length, about one for each thread of the device.
// `sum_runs` adds up each run, and `carry_runs` turns that into the sums before each. From there a `Cursor` reaches
// any row in one run's steps, so the scan itself is never stored. Keys never mix, even in rounding.
#include "response.cuh"

// A tag is a code above a row's position. Null tags stand for one key, whose tags are the positions themselves.
struct Tags {
    const int64* sorted;
    int64 length;

    __device__ int64 operator[](int64 at) const { return sorted ? sorted[at] : at; }

    // How many are below `tag`, which is known to be at least `least` and is likely not much more.
    __device__ int64 count_below(int64 tag, int64 least) const {
        if (!sorted) return smaller(tag, length);
        int64 step = 1;
        while (least + step <= length && sorted[least + step - 1] < tag) least += step, step *= 2;
        while (step /= 2) {
            if (least + step <= length && sorted[least + step - 1] < tag) least += step;
        }
        return least;
    }
};

__device__ inline int64 tag_of(int64 code, int64 position) { return code << 32 | position; }
__device__ inline int code_of(int64 tag) { return tag >> 32; }
__device__ inline int position_of(int64 tag) { return (int)tag; }

// Unsigned, since nanoseconds that lie over 292 years apart overflow a signed difference.
__device__ inline double gap(int64 a, int64 b) { return (uint64)larger(a, b) - (uint64)smaller(a, b); }
__device__ inline double gap(double a, double b) { return fabs(a - b); }

// What some rows do to the sums before them: scale those by `kept`, and add their own.
struct Effect {
    double kept, n, total;

    __device__ Effect then(Effect next) const {
        return {kept * next.kept, n * next.kept + next.n, total * next.kept + next.total};
    }
    __device__ void write(double* cell, int64 column) const {
        if (!column) cell[0] = n;
        cell[1 + column] = total;
    }
};

// The rows that are added. `runs` is (width, n_runs) of `Effect`. Null `times` do not fade.
struct Scan {
    Tags tags;
    Response response;
    const Item* times;
    const double* half_lives_per_tick;
    Effect* runs;
    int64 n_runs;

    __device__ int64 run_length() const { return (tags.length + n_runs - 1) / n_runs; }
    __device__ Item time(int64 position) const { return times ? times[position] : 0; }
    __device__ Item time_of_stop(int64 stop) const { return stop ? time(stop - 1) : 0; }
    __device__ double fading(Item from, Item to) const {
        return from == to ? 1 : exp2(-gap(from, to) * *half_lives_per_tick);
    }
};

// A kernel takes only pointers and integers, so each starts with the fields of a `Scan`.
#define SCAN_ARGUMENTS                                                                                  \
    const int64 *tags, int64 n_rows, const double *numbers, const int *labels, const double *weights, \
        int64 n_classes, const Item *times, const double *half_lives_per_tick, double *runs, int64 n_runs
#define SCAN_OF_ARGUMENTS \
    Scan { {tags, n_rows}, {numbers, labels, weights, n_classes}, times, half_lives_per_tick, (Effect*)runs, n_runs }

// One column's sums over the tags before `next` that have the code of the last of them, as of that one's time.
struct Cursor {
    const Scan& scan;
    int64 column, run_length, next;
    int code;
    Item time;
    Effect sums;

    __device__ Cursor(const Scan& scan, int64 column) : scan(scan), column(column), run_length(scan.run_length()) {
        start(0, {1, 0, 0});
    }

    __device__ void start(int64 at, Effect before) {
        next = at, sums = before;
        code = at ? code_of(scan.tags[at - 1]) : -1;
        time = at ? scan.time(position_of(scan.tags[at - 1])) : 0;
    }

    __device__ void walk_to(int64 stop) {
        for (; next < stop; ++next) {
            int64 tag = scan.tags[next];
            Item now = scan.time(position_of(tag));
            double weight = scan.response.weight(position_of(tag));
            double kept = code_of(tag) == code ? scan.fading(time, now) : 0;
            sums = sums.then({kept, weight, weight * scan.response.value(position_of(tag), column)});
            code = code_of(tag), time = now;
        }
    }

    // The sums of `wanted` among the first `stop` tags, as of `now`.
    __device__ Effect read(int wanted, int64 stop, Item now) {
        if (!stop || code_of(scan.tags[stop - 1]) != wanted) return {0, 0, 0};
        if (stop < next || stop - next > run_length) {
            int64 run = (stop - 1) / run_length;
            start(run * run_length, scan.runs[column * scan.n_runs + run]);
        }
        walk_to(stop);
        return sums.then({scan.fading(time, now), 0, 0});
    }
};

// `rows` is where each position's code stands, or null if that is the position.
KERNEL make_tags(const int* codes, const int* rows, int64 n_rows, int64* tags) {
    GRID_STRIDE(position, n_rows) tags[position] = tag_of(codes[rows ? rows[position] : position], position);
}

KERNEL sum_runs(SCAN_ARGUMENTS) {
    Scan scan = SCAN_OF_ARGUMENTS;
    GRID_STRIDE(entry, scan.response.width() * n_runs) {
        Cursor cursor(scan, entry / n_runs);
        int64 first = smaller(entry % n_runs * cursor.run_length, n_rows);
        cursor.start(first, {1, 0, 0});
        cursor.walk_to(smaller(first + cursor.run_length, n_rows));
        scan.runs[entry] = cursor.sums;
    }
}

// A block takes one column, and each of its threads a span of runs.
KERNEL carry_runs(double* runs, int64 n_runs, int64 width) {
    __shared__ double memory[3 * BLOCK_THREADS];
    auto replace_by_earlier = [](Effect* effects, int64 count, Effect so_far) {
        for (int64 at = 0; at < count; ++at) {
            Effect own = effects[at];
            effects[at] = so_far;
            so_far = so_far.then(own);
        }
    };
    Effect* spans = (Effect*)memory;
    int64 first = n_runs * threadIdx.x / blockDim.x, count = n_runs * (threadIdx.x + 1) / blockDim.x - first;
    for (int64 column = blockIdx.x; column < width; column += gridDim.x) {
        Effect *own = (Effect*)runs + column * n_runs + first, all{1, 0, 0};
        for (int64 at = 0; at < count; ++at) all = all.then(own[at]);
        spans[threadIdx.x] = all;
        __syncthreads();
        if (threadIdx.x == 0) replace_by_earlier(spans, blockDim.x, {1, 0, 0});
        __syncthreads();
        replace_by_earlier(own, count, spans[threadIdx.x]);
    }
}

// Calls `use(position, cursor, code, stop)` for each reader, where its sums end at the tag `stop`.
// Readers are sorted as the rows are, and a thread takes a run of them, so that its cursor only moves on.
template <typename Use>
__device__ void for_each_reader(const Scan& scan, Tags readers, const int* n_usable, Use use) {
    int64 length = (readers.length + scan.n_runs - 1) / scan.n_runs;
    GRID_STRIDE(entry, scan.response.width() * scan.n_runs) {
        Cursor cursor(scan, entry / scan.n_runs);
        int64 first = entry % scan.n_runs * length, stop = 0, last_end = 0;
        for (int64 at = first; at < smaller(first + length, readers.length); ++at) {
            int code = code_of(readers[at]), position = position_of(readers[at]);
            int64 end = tag_of(code, n_usable ? n_usable[position] : position);
            stop = scan.tags.count_below(end, end < last_end ? 0 : stop), last_end = end;
            use(position, cursor, code, stop);
        }
    }
}

// Fills `sums`, (n_readers, 1 + width), at each reader's position or, if those are given, at its entry of `rows`.
KERNEL read_sums(SCAN_ARGUMENTS, const int64* readers, int64 n_readers, const int* n_usable, const Item* read_times,
                 const int* rows, double* sums) {
    Scan scan = SCAN_OF_ARGUMENTS;
    for_each_reader(scan, {readers, n_readers}, n_usable, [&](int position, Cursor& cursor, int code, int64 stop) {
        Effect read = cursor.read(code, stop, read_times ? read_times[position] : 0);
        read.write(sums + (rows ? rows[position] : position) * (1 + scan.response.width()), cursor.column);
    });
}

// For a scan of one key, and in the order of `rows`: each row's prior, and how many of `stops` it may use, the last
// aside. Without a usable label, the prior is one over `n_outcomes`, or NaN if that is 0.
KERNEL read_priors(SCAN_ARGUMENTS, const int* n_usable, const int* rows, const int64* stops, int64 n_stops,
                   int64 n_outcomes, double* priors, uint8* phases) {
    Scan scan = SCAN_OF_ARGUMENTS;
    int64 width = scan.response.width();
    for_each_reader(scan, scan.tags, n_usable, [&](int position, Cursor& cursor, int code, int64 stop) {
        Effect read = cursor.read(code, stop, scan.time_of_stop(stop));
        int64 row = rows ? rows[position] : position;
        priors[row * width + cursor.column] = read.n > 0 || !n_outcomes ? read.total / read.n : 1.0 / n_outcomes;
        if (!cursor.column) phases[row] = Tags{stops, n_stops - 1}.count_below(stop + 1, 0);
    });
}

// Fills `sums`, (size, n_stops, 1 + width), and any `counts` with the rows at the last stop. A thread takes one column
// of one key.
KERNEL read_stops(SCAN_ARGUMENTS, int64 size, const int64* stops, int64 n_stops, double* sums, double* counts) {
    Scan scan = SCAN_OF_ARGUMENTS;
    int64 width = scan.response.width();
    GRID_STRIDE(entry, size * width) {
        int64 code = entry % size, column = entry / size;
        int64 first = scan.tags.count_below(tag_of(code, 0), 0), stop = first;
        Cursor cursor(scan, column);
        cursor.start(first, {1, 0, 0});
        for (int64 k = 0; k < n_stops; ++k) {
            stop = scan.tags.count_below(tag_of(code, stops[k]), stop);
            Effect read = cursor.read(code, stop, scan.time_of_stop(stops[k]));
            read.write(sums + (code * n_stops + k) * (1 + width), column);
        }
        if (counts && !column) counts[code] = stop - first;
    }
}

// For a scan of one key: the squared distances of the rows before each stop from their mean.
KERNEL square_stops(SCAN_ARGUMENTS, const int64* stops, int64 n_stops, const double* sums, double* squares) {
    Scan scan = SCAN_OF_ARGUMENTS;
    for (int64 k = 0; k < n_stops; ++k) {
        double total = 0;
        GRID_STRIDE(position, stops[k]) {
            double distance = numbers[position] - sums[2 * k + 1] / sums[2 * k];
            double kept = scan.fading(scan.time(position), scan.time_of_stop(stops[k]));
            total += scan.response.weight(position) * kept * distance * distance;
        }
        total = warp_sum(total);
        if (LANE == 0 && total != 0) atomicAdd(squares + k, total);
    }
}
