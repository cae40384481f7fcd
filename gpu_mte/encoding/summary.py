"""The mergeable summary of a target over some rows. Everything that is fitted is made of these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends.protocol import Backend, Response


@dataclass(frozen=True)
class Summary:
    """The arrays share their leading axes, usually (codes, folds)."""

    sums: Array
    """The weight, then the weighted sum of each target column."""
    spread: Array | None = None
    """Weighted squared distances from the cell's own mean. Kept only for a continuous target, when needed."""
    quantiles: Array | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary, (to_host(self.sums), to_host(self.spread), to_host(self.quantiles))

    @property
    def n(self) -> Array:
        return self.sums[..., :1]

    @property
    def mean(self) -> Array:
        """0 for an empty cell."""
        return divide(self.sums[..., 1:], self.n)

    @property
    def squares(self) -> Array:
        """`spread`, which for the zeros and ones of a class follows from the sums."""
        if self.spread is not None:
            return self.spread
        return namespace(self.sums).maximum(self.sums[..., 1:] * (1 - self.mean), 0.0)

    def map(self, function: Callable[[Array], Array]) -> "Summary":
        return Summary(*(None if part is None else function(part) for part in (self.sums, self.spread, self.quantiles)))

    def take(self, cells: Array) -> "Summary":
        return self.map(lambda part: part.take(cells, axis=0))

    def clear(self, cells: Array | slice) -> None:
        """Empty these cells, in place."""
        for part in (self.sums, self.spread, self.quantiles):
            if part is not None:
                part[cells] = 0

    @classmethod
    def join(cls, summaries: Sequence["Summary"]) -> "Summary":
        """One after another along the first axis."""
        fields = zip(*((summary.sums, summary.spread, summary.quantiles) for summary in summaries), strict=True)
        return cls(*(None if parts[0] is None else namespace(parts[0]).concatenate(parts) for parts in fields))

    def __add__(self, other: "Summary") -> "Summary":
        """The summary of the rows of both. Quantiles do not carry over."""
        spread = None if self.spread is None else self.spread + other.spread + spread_gain(self, other)
        return Summary(self.sums + other.sums, spread)


def divide(numerator: Array, denominator: Array) -> Array:
    """For a numerator that is 0 wherever the denominator is: 0/0 gives 0."""
    return numerator / (denominator + (denominator == 0))


def spread_gain(a: Summary, b: Summary) -> Array:
    """What pooling adds to the two spreads (Chan's update), free of the cancellation in a sum of squares."""
    return divide(a.n * b.n, a.n + b.n) * (a.mean - b.mean) ** 2


def summarise(
    codes: Array | None,
    size: int,
    folds: Array | None,
    n_folds: int,
    response: Response,
    with_spread: bool,
    backend: Backend,
) -> Summary:
    """Each (code, fold) cell's own rows."""
    summary = Summary(backend.group_sums(codes, size, folds, n_folds, response))
    if not with_spread:
        return summary
    return Summary(summary.sums, backend.group_squares(codes, folds, response, summary.mean[..., 0])[..., None])


def leave_folds_out(own: Summary, backend: Backend) -> tuple[Summary, Summary]:
    """For each fold the summary of all the others, and the total over folds. `own` is used up."""
    if own.spread is None:
        totals = backend.sum_other_folds(own.sums)
        return own, Summary(totals[:, None])
    before = _earlier_folds(own)
    after = _earlier_folds(own.map(_reverse)).map(_reverse)
    return before + after, before.map(lambda part: part[:, -1:]) + own.map(lambda part: part[:, -1:])


def _earlier_folds(own: Summary) -> Summary:
    def accumulate(terms: Array) -> Array:
        earlier = namespace(terms).zeros(terms.shape)
        earlier[:, 1:] = terms[:, :-1].cumsum(axis=1)
        return earlier

    earlier = Summary(accumulate(own.sums))
    return Summary(earlier.sums, accumulate(own.spread + spread_gain(earlier, own)))


def _reverse(part: Array) -> Array:
    return part[:, ::-1]
