"""Fast, leak-free mean target encoding and multiclass metrics, on a GPU or a CPU."""

__version__ = "0.1.0"
