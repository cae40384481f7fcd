"""The encodings under study. Each is a function from training keys, their targets and test keys to features."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.time_settings import Expanding

Encoding = Callable[[Any, Any, Any], tuple[Any, Any]]

MAX_ONE_HOT_CELLS = 2**25
MAX_ONE_HOT_COLUMNS = 2000


def choose_encodings(encodings: Any, target_type: str, random_state: Any) -> dict[str, Encoding]:
    """`encodings` is None, a dict from names to transformers, or a list of built-in names and such pairs."""
    ours = partial(TargetEncoder, target_type=target_type, random_state=random_state)
    built_in: dict[str, Encoding] = {
        "label": _label,
        "one-hot": _one_hot,
        "frequency": partial(_cross_fitted, ours(stats="frequency")),
        "mean": partial(_in_sample, ours(smooth=0)),
        "smoothed": partial(_in_sample, ours(smooth=5)),
        "k-fold": partial(_cross_fitted, ours(smooth=5, cv=4)),
        "expanding": partial(_cross_fitted, ours(smooth=0, cv=Expanding())),
        "defaults": partial(_cross_fitted, ours()),
    }
    if encodings is None:
        return built_in
    entries = encodings.items() if isinstance(encodings, Mapping) else encodings
    chosen: dict[str, Encoding] = {}
    for entry in entries if hasattr(entries, "__len__") and not isinstance(entries, str) else [entries]:
        name, method = entry if isinstance(entry, tuple) else (entry if isinstance(entry, str) else repr(entry), entry)
        is_known = method in built_in if isinstance(method, str) else hasattr(method, "fit_transform")
        if not is_known or name in chosen:
            raise ValueError(
                f"encodings has {entry!r}. Give each a name of its own, "
                f"and use a transformer or one of {list(built_in)}."
            )
        if getattr(method, "target_type", None) == "auto":  # It is given class numbers, and would guess anew.
            method = clone(method).set_params(target_type=target_type)
        chosen[name] = built_in[method] if isinstance(method, str) else partial(_cross_fitted, method)
    if not chosen:
        raise ValueError(f"encodings is empty. Choose from {list(built_in)}, or leave it out.")
    return chosen


def _cross_fitted(transformer: Any, train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    transformer = clone(transformer, safe=False)
    return transformer.fit_transform(train, y), transformer.transform(test)


def _in_sample(encoder: TargetEncoder, train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    encoder = clone(encoder).fit(train, y)
    return encoder.transform(train), encoder.transform(test)


def _label(train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)
    return _cross_fitted(encoder, _as_objects(train), y, _as_objects(test))


def _one_hot(train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    """Boosted trees need dense input, so past a budget the rarest levels of a column share one feature."""
    budget = min(MAX_ONE_HOT_COLUMNS, MAX_ONE_HOT_CELLS // len(train))
    levels = train.nunique(dropna=False).to_numpy()
    most = max((cap for cap in range(2, budget + 1) if np.minimum(levels, cap).sum() <= budget), default=2)
    encoder = OneHotEncoder(
        handle_unknown="infrequent_if_exist", max_categories=most, sparse_output=False, dtype=np.float32
    )
    return _cross_fitted(encoder, _as_objects(train), y, _as_objects(test))


def _as_objects(keys: Any) -> Any:
    """scikit-learn's encoders take numbers or text, with NaN alone for a gap."""
    columns = [column if _is_plain_number(column) else column.astype(object).map(str) for _, column in keys.items()]
    return np.where(
        keys.isna().to_numpy(),
        np.nan,
        np.stack([column.to_numpy(dtype=object) for column in columns], axis=1),
    )


def _is_plain_number(column: Any) -> bool:
    return column.dtype.kind in "biuf"
