"""`TargetEncoder`'s own fitted attributes. They are built on first use, so that a fit does not pay for sorting."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.base import BaseEncoder
from gpu_mte.encoding.naming import output_names, with_kept_columns


class FittedAttributes(BaseEncoder):
    @property
    def categories_(self) -> list[Array]:
        """For each key, its sorted values with missing last. A cross has tuples."""
        return self._fitted.listing.categories

    @property
    def encodings_(self) -> list[Array]:
        """For each key, then each target or class: the smoothed mean of each of its `categories_`."""
        return self._fitted.listing.encodings

    @property
    def smooth_(self) -> Any:
        """The strength that `transform` uses for each of `encodings_`. NaN for "auto", which has one per category."""
        lookups, targets = self._fitted.lookups(), self._fitted.state.tracks
        strengths = [
            np.full(spec.width, np.nan) if evidence.strength is None else evidence.strength[0]
            for key in self._fitted.schema.output_keys
            for evidence, spec in zip(lookups[key].evidence, targets, strict=True)
        ]
        return np.concatenate(strengths)

    def _feature_names(self, labels: Mapping[Hashable, str]) -> list[str]:
        fitted = self._fitted
        names = output_names(fitted.schema, fitted.settings, fitted.targets, labels)
        return with_kept_columns(names, fitted.schema, labels)
