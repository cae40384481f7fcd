"""Gaussian noise on the encodings of training rows."""

import math

from gpu_mte.arrays import Array
from gpu_mte.backends.dealing import scramble
from gpu_mte.backends.protocol import Backend
from gpu_mte.encoding.output import Features
from gpu_mte.encoding.statistics.evidence import Evidence


def target_std(evidence: Evidence) -> Array:
    """Of the rows that each row may use, so that not even the size of its noise tells a row's target."""
    return (evidence.baseline_rows(evidence.baseline.variance) ** 0.5).T


def add_noise(features: Features, stds: list[Array], amount: float, seed: int) -> None:
    """`stds` holds the `target_std` of each target."""
    backend = features.backend
    rows = scramble(backend.xp.arange(features.n_rows, dtype="int64"))
    for key in features.layout.keys:
        for target, std in enumerate(stds):
            for stat, part in features.target_parts(key, target):
                streams = scramble(seed + backend.xp.arange(len(part), dtype="int64"))[:, None]
                seed += len(part)
                part += (amount * stat.noise_scale(std) * _normal(rows, streams, backend)).astype(part.dtype)


def _normal(rows: Array, streams: Array, backend: Backend) -> Array:
    """Box-Muller on hashed row numbers, because NumPy's and CuPy's generators differ."""
    radius, angle = ((scramble(rows + scramble(streams + salt)) + 0.5) / 2**32 for salt in (1, 2))
    return backend.xp.sqrt(-2 * backend.xp.log(radius)) * backend.xp.cos(2 * math.pi * angle)
