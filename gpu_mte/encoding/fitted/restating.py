"""A state in terms of targets that have since gained classes or changed their shift."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import FIRST, Backend, Response
from gpu_mte.data.column import Column
from gpu_mte.encoding.accumulators.summary import Summary
from gpu_mte.encoding.reading.targets import Target, TargetSpec
from gpu_mte.encoding.state import KeySums, State


def restated(state: State, positions: Sequence[int], targets: Sequence[TargetSpec], backend: Backend) -> State:
    """`positions` says which of the state's own targets each of `targets` is."""
    changes = [_Change(state.targets[position], new, backend) for position, new in zip(positions, targets, strict=True)]
    starts = range(0, len(state.tracks), len(targets))
    tracks = [
        (start + position, change) for start in starts for position, change in zip(positions, changes, strict=True)
    ]

    is_unchanged = all(change.is_none for change in changes) and list(positions) == list(range(len(targets)))

    def restate(sums: KeySums) -> KeySums:
        if is_unchanged:
            return sums
        sums = sums.map(backend.asarray)
        summaries = tuple(change.summary(sums.summaries[track]) for track, change in tracks)
        return KeySums(sums.counts, summaries, sums.recent, sums.idle, sums.waiting)

    history, strengths = state.history and state.history.map(backend.asarray), state.strengths
    absent = history.absent_strengths if history else ()
    if strengths and (absent or all(change.old.width == change.new.width for change in changes)):
        strengths = {
            key: tuple(change.strength(own[track], absent[track] if absent else 0.0) for track, change in tracks)
            for key, own in strengths.items()
        }
    else:  # Those of a pruned state do not reach to new classes.
        strengths = None
    if history is not None:
        waiting = [
            change.rows(history.rows.targets[position]) for position, change in zip(positions, changes, strict=True)
        ]
        history = replace(
            history,
            rows=replace(history.rows, targets=tuple(waiting)),
            label_weights=tuple(history.label_weights[position] for position in positions),
            absent_strengths=tuple(absent[track] for track, _ in tracks if absent),
        )
    sums = {key: restate(own) for key, own in state.sums.items()}
    return replace(
        state, targets=tuple(targets), sums=sums, overall=restate(state.overall), strengths=strengths, history=history
    )


class _Change:
    def __init__(self, old: TargetSpec, new: TargetSpec, backend: Backend) -> None:
        self.old, self.new, self._backend = old, new, backend
        self._positions: Array | None = None
        """Where each old class is among the new ones, if there are more now."""
        if old.classes is not None and new.classes is not None and len(old.classes) != len(new.classes):
            self._positions = new.classes.find(Column(old.name, old.classes.type, old.classes.values), NumpyBackend())
            self._positions -= FIRST

    @property
    def is_none(self) -> bool:
        return self._positions is None and self.old.shift == self.new.shift

    def summary(self, summary: Summary) -> Summary:
        old, new, positions, xp = self.old, self.new, self._positions, self._backend.xp
        if positions is None:
            return summary if old.shift == new.shift else summary.shifted(old.shift - new.shift)
        if new.type == "binary":  # A lone class has met a second, and may no longer be the positive one.
            return summary.shifted(new.positives[positions[0]] - old.positives[0]) if len(positions) else summary
        n, sums = summary.n, summary.sums[..., 1:]
        if old.type == "binary":
            sums = n if len(positions) == 1 else xp.concatenate([xp.maximum(n - sums, 0.0), sums], axis=-1)
        by_class = xp.zeros((*n.shape[:-1], new.width))
        by_class[..., xp.asarray(positions)] = sums
        return Summary(xp.concatenate([n, by_class], axis=-1))

    def strength(self, strength: Array, of_absent_class: float) -> Array:
        """The two classes of a binary target have one strength."""
        if self._positions is None or self.new.type == "binary":
            return strength
        by_class = np.full((1, self.new.width), of_absent_class)
        by_class[:, self._positions] = to_host(strength)
        return by_class

    def rows(self, target: Target) -> Target:
        (values, weights, _), new, backend = target.response, self.new, self._backend
        if new.classes is None:
            return Target(new, Response(values + (self.old.shift - new.shift), weights))
        if self._positions is None:
            return replace(target, spec=new)
        strata = backend.take(
            backend.asarray(np.append(self._positions, len(new.classes)).astype("int32")), target.strata
        )
        if new.type == "binary":
            return Target(
                new, Response(backend.take(backend.asarray(np.append(new.positives, 0)), strata), weights), strata
            )
        return Target(new, Response(backend.xp.minimum(strata, new.width - 1), weights, new.width), strata)
