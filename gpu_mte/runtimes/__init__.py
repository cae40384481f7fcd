"""What serves a fitted encoder: arrays, one row, SQL, ONNX and a lazy Polars plan. None has a formula of its own.

`sql/` and `onnx/` import libraries that are extras, so call `require_package` before importing either.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_mte.backends import HOST
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.lookup import Lookups
from gpu_mte.encoding.pruning import compacted
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.trace import Term, Trace


class Export(NamedTuple):
    """What an encoder hands to `to_sql` and `to_onnx`."""

    fitted: Fitted
    names: Sequence[str]
    model: Callable[[Trace, list[Term]], list[Term]] | None = None
    """Gives the output columns from the keys' own features, unless those are the output."""

    def traced(self, as_of: AsOf | None = None) -> tuple[Trace, list[Term]]:
        """A model goes by the codes as they are. Without one, crosses that begin alike can share that beginning."""
        trace = Trace(self.fitted.served if self.model or as_of else compacted(self.fitted.served))
        features = trace.features(as_of or Lookups(trace.state, HOST))
        return trace, self.model(trace, features) if self.model else features
