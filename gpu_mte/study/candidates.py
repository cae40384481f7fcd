"""The encodings under study."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import NoTargetError
from gpu_mte.joint.encoder import JointEncoder
from gpu_mte.table.encoder import TableEncoder

Encode = Callable[[Any, Any, Any], tuple[Any, Any]]
"""From training rows, their targets and test rows to the features of both."""

MAX_ONE_HOT_CELLS = 2**25
MAX_ONE_HOT_COLUMNS = 2000


class Encoding(NamedTuple):
    encode: Encode
    takes_numbers: bool = False
    """Whether it is given the other columns as well as the keys."""
    gives_numbers: bool = False
    """Whether its output has them, so that they need not be put beside it."""


def choose_encodings(encodings: Any, target_type: str, random_state: Any) -> dict[str, Encoding]:
    """`encodings` is None, a dict from names to transformers, or a list of built-in names and such pairs."""
    shared = {"target_type": target_type, "random_state": random_state}
    ours = partial(TargetEncoder, **shared)
    built_in: dict[str, Encoding] = {
        "label": Encoding(_label),
        "one-hot": Encoding(_one_hot),
        "frequency": _by(ours(stats="frequency")),
        "mean": Encoding(partial(_in_sample, ours(smooth=0))),
        "smoothed": Encoding(partial(_in_sample, ours(smooth=5))),
        "k-fold": _by(ours(smooth=5, cv=4)),
        "expanding": _by(ours(smooth=0, cv=Expanding())),
        "defaults": _by(ours()),
        "joint": _by(JointEncoder(**shared)),
        "table": _by(TableEncoder(**shared)),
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
        chosen[name] = built_in[method] if isinstance(method, str) else _by(method)
    if not chosen:
        raise ValueError(f"encodings is empty. Choose from {list(built_in)}, or leave it out.")
    return chosen


def _by(transformer: Any) -> Encoding:
    if isinstance(transformer, TableEncoder):
        return Encoding(partial(_whole_table, transformer), takes_numbers=True, gives_numbers=True)
    has_slopes = isinstance(transformer, JointEncoder) and transformer.numeric is not None
    return Encoding(partial(_cross_fitted, transformer), takes_numbers=has_slopes)


def _whole_table(encoder: TableEncoder, train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    try:
        return _cross_fitted(encoder, train, y, test)
    except NoTargetError:  # It dropped every column, as it would in a study of how ids leak.
        return np.zeros((len(train), 1)), np.zeros((len(test), 1))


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
