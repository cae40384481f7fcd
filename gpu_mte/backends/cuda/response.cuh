// The `Response` of types.py. Exactly one of `numbers` and `labels` is given, and null `weights` mean ones.
// Labels are class numbers if `n_classes` is not 0, and otherwise the numbers 0 and 1.
struct Response {
    const double* numbers;
    const int* labels;
    const double* weights;
    int64 n_classes;

    __device__ int64 width() const { return n_classes ? n_classes : 1; }

    __device__ double weight(int64 row) const { return weights ? weights[row] : 1; }

    __device__ double value(int64 row, int64 column) const {
        return numbers ? numbers[row] : n_classes ? labels[row] == column : labels[row];
    }
};
