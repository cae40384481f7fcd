"""What kernels take and return."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gpu_mte.arrays import Array, Values, namespace
from gpu_mte.backends.threads import cached_property

if TYPE_CHECKING:
    from gpu_mte.encoding.schemes.timeline import Timeline

UNKNOWN = 0
"""The code of a key that is not in the vocabulary."""
MISSING = 1
"""The code of a missing key."""
FIRST = 2
"""The code of a vocabulary's first value."""
MAX_FOLDS = 64
"""The longest fold axis of a table of sums."""
# A category's size bin is the exponent and top five mantissa bits of its float64 weight, rounded:
# whole sizes up to 64 have a bin each, and the others share one with sizes within 3%.
SIZE_BINS = 2048
SIZE_BIN_SHIFT = 47
SIZE_BIN_ZERO = (1023 - 16) << 5
ROUNDING_MARGIN = 1 + 2.0**-36
"""Faded weights are multiplied by this before a strength is estimated. Whole half-lives make weights that lie exactly
between two size bins, and rounding would decide which one they join."""


may_compile = ContextVar("may_compile", default=True)
"""`auto` turns this off to ask for a compiled loop without waiting for the compiler."""


class NotCompiledError(Exception):
    """A loop is neither in memory nor on disk, and `may_compile` is off."""


class Response(NamedTuple):
    """What is summed: finite float64 numbers, or int32 class numbers that stand for one-hot rows.

    Numbers that are all 0 or 1 may be uint8, or on a device int32.
    """

    values: Array
    weights: Array | None = None
    """float64; None means ones."""
    n_classes: int = 0
    """0 for numbers."""

    @property
    def width(self) -> int:
        return max(self.n_classes, 1)

    def scaled(self, factors: Array) -> "Response":
        return self._replace(weights=factors if self.weights is None else factors * self.weights)

    def take(self, rows: Array | slice) -> "Response":
        weights = None if self.weights is None else self.weights[rows]
        return Response(self.values[rows], weights, self.n_classes)


class Decay(NamedTuple):
    """Times in half-lives, as float64."""

    added: Array
    """When each row joins its group's sums; non-decreasing within a group."""
    read: Array
    """When each reader reads them; no earlier than any row that it may use."""


class Window(NamedTuple):
    """For rows in some order: reader i may use those of the first `before[i]` rows that share its code."""

    codes: Array | None
    size: int
    before: Array | None
    """Non-decreasing. None: all the rows that precede it."""
    decay: Decay | None = None
    readers: Array | None = None
    """The readers' codes, unless the readers are the rows themselves."""


class Parent(NamedTuple):
    """A key's encodings, (width, rows), and as (1, rows) whether each row's category has any rows to go by."""

    values: Array
    is_known: Array


class Smoothing(NamedTuple):
    """What `smooth` reads. Row i of fold f reads `sums[cells[i], f]`, `strength[f]`, and `prior[f]` or `prior[i]`."""

    sums: Array
    """(size, n_folds, 1 + width). A fold axis of length 1 serves every fold."""
    cells: Array | None
    """None means i."""
    folds: Array | None
    """None means 0."""
    prior: Array
    prior_by_row: bool
    strength: Array
    """(n_folds, width)."""
    parents: Sequence[Parent] = ()
    """If there are any, `parents_prior` takes the place of `prior`."""
    is_auto: bool = False
    """For `smooth="auto"`: `strength` is the variance of all rows, and a cell's strength is its own over that."""
    spread: Array = None
    """(size, n_folds, 1): squared distances from each cell's mean. None for zeros and ones."""
    is_std: bool = False
    """Whether the standard deviation is wanted, and `prior` is one, rather than the mean."""


class JointRows(NamedTuple):
    """The rows of a joint model: (lookups, rows) int32 `slots`, (columns, rows) `numbers`, and each row's fold."""

    slots: Array
    numbers: Array
    weights: Array | None
    folds: Array | None


class KeyIndex(Protocol):
    def find(self, values: Values) -> Array:
        """A new array of codes: `FIRST` plus each value's position, or `UNKNOWN`. Thread-safe."""


@dataclass(frozen=True)
class Order:
    rows: Array | None = None
    """The input rows, first to last. None if they are in order already."""

    @cached_property
    def positions(self) -> Array | None:
        """Where each input row stands in the order."""
        if self.rows is None:
            return None
        xp = namespace(self.rows)
        positions = xp.empty(len(self.rows), dtype="int32")
        positions[self.rows] = xp.arange(len(self.rows), dtype="int32")
        return positions

    def arrange(self, values: Array | None) -> Array:
        return values if self.rows is None or values is None else values.take(self.rows, axis=0)

    def arrange_response(self, response: Response) -> Response:
        return Response(self.arrange(response.values), self.arrange(response.weights), response.n_classes)

    def restore(self, values: Array) -> Array:
        return values if self.positions is None else values.take(self.positions, axis=0)


@dataclass(frozen=True)
class Queue:
    """Rows in the order in which they fall due. Times are floats: ticks since the timeline's origin."""

    order: Order
    times: Array
    decay_times: Array
    """The latest time so far, as of which sums are weighed once a row has joined them."""

    def pre_faded(self, response: Response, rate: float) -> Response:
        """Of rows in this order, weighed as of their decay times. `rate` is in half-lives per tick."""
        if self.decay_times is self.times or not rate:
            return response
        return response.scaled(namespace(self.times).exp2((self.times - self.decay_times) * rate))

    def label_decay_times(self, weights: Array | None) -> Array:
        """`decay_times` that move on only at rows with a label, so that rows without one do not fade the prior away."""
        if weights is None:
            return self.decay_times
        xp = namespace(weights)
        is_labelled = weights > 0
        return xp.concatenate([xp.zeros(1), self.decay_times[is_labelled]]).take(is_labelled.cumsum(dtype="int32"))


class SweptTarget(NamedTuple):
    labels: Response
    """In the order in which they become usable."""
    is_amount: bool
    prior: Array | None
    """(1, width), or None for the mean of the labels that a row may use."""
    stops: list[int]
    """Numbers of labels. A new "bayes" strength is estimated at each but the last, which is for the fitted sums."""
    units: Array | None
    """For each number of usable labels, what a row divides their weights by. None is 1."""

    @property
    def n_outcomes(self) -> int:
        """A row with no usable label gets one over this for its prior. It is 0 for amounts, which get NaN."""
        return 0 if self.is_amount else self.labels.n_classes or 2


class SweepJob(NamedTuple):
    timeline: "Timeline"
    targets: Sequence[SweptTarget]
    rates: Sequence[float]
    """Half-lives per tick, or a single 0 for no fading."""
    strength: float
    """Until the first is estimated."""
    n_keys: int
    has_activity: bool
    """Whether rows need their key's count, recent counts or idle time."""
    row_weights: Array | None
    """What each row adds to those counts, in input order."""
    tick_in_seconds: float

    @property
    def suits_host_loops(self) -> bool:
        """One plain running sum has a quicker loop, and the loops are unrolled for each half-life."""
        return (any(self.rates) or self.has_activity) and len(self.rates) <= 16


class MeanSpace(NamedTuple):
    """Where a key's means of one target go, under all half-lives at once. Rows are in input order."""

    values: Array
    """(half-lives * width, rows), float32 or float64, to fill in."""
    is_known: Array | None
    """(half-lives, rows), to fill in if the key is a parent: whether a row's category has any weight it may use."""
    parents: Sequence[Sequence[Parent]]
    """For each half-life, what the key shrinks toward in place of the prior. Empty if it has no parents."""


class SweptKey(NamedTuple):
    """A key's sums at the last stop."""

    totals: Sequence[Array]
    """For each track, (size, 1 + width)."""
    counts: Array | None = None
    """Unless the sweep did not count the rows."""
    recent: Array | None = None
    idle: Array | None = None


Estimate = Callable[[int, slice, Array], Array]
"""From a track's number, some of its checkpoints and a key's (cells, checkpoints, 1 + width) sums to the strengths."""


class KeyJob(NamedTuple):
    codes: Array
    size: int
    first_used: int
    """Rows with a lower code get the prior."""
    estimate: Estimate
    means: Sequence[MeanSpace | None]
    activity: Sequence[Array | None]
    """The count, recent counts and idle time, as (columns, rows)."""


class Sweeps(Protocol):
    """Means in time, without a table of sums for each row. A checkpoint is weighed as of its newest label."""

    def overall(self, target: int) -> Array:
        """(half-lives, stops, channels): the weight and sums of all labels, and the spread of amounts. Call first."""

    def encode_key(self, key: KeyJob) -> SweptKey:
        """Fill in the key's `means` and `activity`."""
