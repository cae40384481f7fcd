"""The encoder's fitted attributes. They are built on first use, so that a fit does not pay for sorting."""

from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from gpu_mte.arrays import Array, to_host
from gpu_mte.encoding.fitted import Fitted
from gpu_mte.encoding.output import Layout


class FittedAttributes:
    """With several targets, the attributes that describe a target are lists."""

    _learned: Fitted

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learned")

    @property
    def _fitted(self) -> Fitted:
        try:
            return self._learned
        except AttributeError:
            raise NotFittedError("This TargetEncoder is not fitted yet. Call fit or fit_transform first.") from None

    @property
    def categories_(self) -> list[Array]:
        """For each key, its sorted values with missing last. A cross has tuples."""
        return self._fitted.listing.categories

    @property
    def encodings_(self) -> list[Array]:
        """For each key, then each target or class: the smoothed mean of each of its `categories_`."""
        return self._fitted.listing.encodings

    @property
    def target_mean_(self) -> Any:
        """The weighted mean of the target; one per class if it is multiclass."""
        state = self._fitted.state
        means = [to_host(summary.mean)[0, 0] for summary in state.overall.summaries]
        pairs = zip(means, state.targets, strict=True)
        return _one_or_all([mean if spec.type == "multiclass" else mean[0] + spec.shift for mean, spec in pairs])

    @property
    def target_type_(self) -> Any:
        """One of "binary", "multiclass" and "continuous"."""
        return _one_or_all([spec.type for spec in self._fitted.targets])

    @property
    def classes_(self) -> Any:
        """The sorted classes, or None for a continuous target."""
        classes = [spec.classes for spec in self._fitted.targets]
        return _one_or_all([None if labels is None else labels.to_numpy().copy() for labels in classes])

    @property
    def smooth_(self) -> Any:
        """The strength that `transform` uses for each of `encodings_`. NaN for "auto", which has one per category."""
        lookups, targets = self._fitted.lookups(), self._fitted.targets
        strengths = [
            np.full(spec.width, np.nan) if evidence.strength is None else evidence.strength[0]
            for key in self._fitted.schema.output_keys
            for evidence, spec in zip(lookups[key].evidence, targets, strict=True)
        ]
        return np.concatenate(strengths)

    @property
    def crosses_(self) -> list[tuple[Any, ...]]:
        """The crosses that are encoded, as tuples of column names."""
        return [cross.given for cross in self._fitted.schema.crosses]

    @property
    def backend_(self) -> str:
        """The backend that did the last fit."""
        return self._fitted.backend_name

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted.schema.names)

    @property
    def feature_names_in_(self) -> Array:
        """Only where all of X's column names were text."""
        names = self._fitted.schema.names
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ is set only when X has text column names.")
        return np.array(names, dtype=object)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The output's column names. `input_features` names the columns of an X that had no text names."""
        fitted = self._fitted
        labels = fitted.schema.labels
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to number of features ({self.n_features_in_}), "
                    f"got {len(input_features)}."
                )
            if hasattr(self, "feature_names_in_") and list(input_features) != list(fitted.schema.names):
                raise ValueError("input_features is not equal to feature_names_in_. Leave it out.")
            labels = dict(zip(fitted.schema.names, map(str, input_features), strict=True))
        names = Layout.of(fitted.schema, fitted.settings, fitted.targets).names(labels)
        return np.array(names + [labels[name] for name in fitted.schema.kept], dtype=object)


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
