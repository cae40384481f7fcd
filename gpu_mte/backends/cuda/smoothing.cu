// Smoothing, and the search for the "bayes" strength. numpy/smoothing.py has the formulas.

__device__ inline double divide(double numerator, double denominator) {
    return numerator / (denominator + (denominator == 0));
}

__device__ inline double shrink(double total, double n, double prior, double strength) {
    return n > 0 ? divide(total + strength * prior, n + strength) : prior;
}

// Gathers each row's sums and smooths them in one pass. `out` is (width, n_rows), so writes are coalesced.
// The table is `counts` or `sums`, whichever is not null. Without `priors`, rows shrink toward the parents `a` and `b`.
KERNEL smooth(const int* counts, const double* sums, int64 n_folds, int64 width, const int* cells, const uint8* folds,
              int64 n_rows, const double* priors, int64 prior_by_row, const double* a, const uint8* knows_a,
              const double* b, const uint8* knows_b, const double* strengths, const double* spreads, int64 is_auto,
              int64 is_std, Item* out) {
    auto table = [=](int64 entry) { return counts ? counts[entry] : sums[entry]; };
    GRID_STRIDE(row, n_rows) {
        int64 fold = folds ? folds[row] : 0;
        int64 cell = (cells ? cells[row] : row) * n_folds + (n_folds > 1 ? fold : 0);
        double n = table(cell * (1 + width)), freedom = larger(n - 1, 0.0);
        for (int64 column = 0; column < width; ++column) {
            int64 own = column * n_rows + row;
            double total = table(cell * (1 + width) + 1 + column), strength = strengths[fold * width + column];
            double prior, spread = 0;
            if (priors) prior = priors[(prior_by_row ? row : fold) * width + column];
            else prior = knows_a[row] == knows_b[row] ? (a[own] + b[own]) / 2 : knows_a[row] ? a[own] : b[own];
            if (is_auto || is_std) spread = spreads ? spreads[cell] : larger(total * (1 - divide(total, n)), 0.0);
            if (is_auto) strength = divide(divide(spread, n), strength);
            if (is_std) total = freedom * divide(spread, larger(n - 1, n / 2));
            out[own] = is_std ? sqrt(shrink(total, freedom, prior * prior, strength)) : shrink(total, n, prior, strength);
        }
    }
}

// The search of `likeliest_strength`. A block takes one fold and target column, so the grid has a block for each.
// Its warps share out the candidates, and within a warp the lanes share out the size bins that are not empty.

constexpr double LARGEST_FLOAT = 0x1.FFFFFEp127;

struct Bin {
    double count, n, between;
};

struct Problem {
    const double* profile;  // One fold's.
    int64 width, column;
    double squares;
    const int* occupied;
    int n_occupied;

    // Every lane of the warp must call this. `term` gives one bin's part of the total.
    template <typename Term>
    __device__ double total(Term term) const {
        double sum = 0;
        for (int at = LANE; at < n_occupied; at += warpSize) {
            const double* bin = profile + occupied[at] * (2 + width);
            sum += term(Bin{bin[0], bin[1] / bin[0], bin[2 + column] / squares});
        }
        return warp_sum(sum);
    }
};

__device__ inline double candidate(int number) {
    return LOG_GRID_START + larger(0, smaller(number, N_CANDIDATES - 1)) * LOG_GRID_STEP;
}

__device__ double refine(const Problem& problem, int best, double within, double weight) {
    double log_m = candidate(best);
    for (int step = 0; step < NEWTON_STEPS; ++step) {
        double m = exp(log_m);
        auto own = [=](Bin bin) { return bin.n / (bin.n + m); };
        auto change = [=](Bin bin) { return own(bin) * (1 - own(bin)); };
        double residual = within + problem.total([=](Bin bin) { return bin.between * (1 - own(bin)); });
        double first = problem.total([=](Bin bin) { return bin.between * change(bin); }) / residual;
        double second = problem.total([=](Bin bin) { return bin.between * change(bin) * (2 * own(bin) - 1); });
        double slope = weight * first - problem.total([=](Bin bin) { return bin.count * own(bin); });
        double curvature = weight * (second / residual - first * first);
        curvature += problem.total([=](Bin bin) { return bin.count * change(bin); });
        if (curvature > 0) log_m = larger(candidate(best - 1), smaller(log_m - slope / curvature, candidate(best + 1)));
    }
    return exp(log_m);
}

KERNEL likeliest_strength(const double* profile, const double* squares, int64 n_folds, int64 width, double* strengths) {
    __shared__ double memory[N_CANDIDATES + SIZE_BINS / 2 + 1];
    double* losses = memory;
    int *occupied = (int*)(memory + N_CANDIDATES), *n_occupied = occupied + SIZE_BINS;
    int warp = threadIdx.x / warpSize;
    for (int64 number = blockIdx.x; number < n_folds * width; number += gridDim.x) {
        const double* bins = profile + number / width * SIZE_BINS * (2 + width);
        if (threadIdx.x == 0) *n_occupied = 0;
        __syncthreads();
        BLOCK_STRIDE(bin, SIZE_BINS) {
            if (bins[bin * (2 + width)] > 0) occupied[atomicAdd(n_occupied, 1)] = bin;
        }
        __syncthreads();
        bool is_constant = squares[number] <= 0;
        Problem problem{bins, width, number % width, squares[number] + is_constant, occupied, *n_occupied};
        double weight = problem.total([](Bin bin) { return bin.count * bin.n; });
        weight += weight == 0;
        double within = larger(1 - problem.total([](Bin bin) { return bin.between; }), 0.0) + 1e-300;
        for (int tried = warp; tried < N_CANDIDATES; tried += blockDim.x / warpSize) {
            double m = exp(candidate(tried));
            double residual = within + problem.total([=](Bin bin) { return bin.between * m / (bin.n + m); });
            double loss = weight * log(residual) + problem.total([=](Bin bin) { return bin.count * log1p(bin.n / m); });
            if (LANE == 0) losses[tried] = loss;
        }
        __syncthreads();
        if (warp == 0) {
            double least = losses[0], ceiling = larger(smaller(STRONGEST_SHARE * weight, LARGEST_FLOAT), 100.0);
            for (int tried = 1; tried < N_CANDIDATES; ++tried) least = smaller(least, losses[tried]);
            int best = N_CANDIDATES - 1;
            while (best && !(losses[best] <= least + 1e-9 * weight)) --best;
            double strength = is_constant ? ceiling : smaller(refine(problem, best, within, weight), ceiling);
            if (LANE == 0) strengths[number] = (float)strength;
        }
        __syncthreads();
    }
}
