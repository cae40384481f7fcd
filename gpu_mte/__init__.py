"""Fast, leak-free mean target encoding and multiclass metrics, on a GPU or a CPU."""

from gpu_mte.encoding.encoder import TargetEncoder
from gpu_mte.encoding.settings import Expanding

__version__ = "0.1.0"

__all__ = ["Expanding", "TargetEncoder"]
