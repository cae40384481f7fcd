"""What the features are called: the `names` parameter, and keeping clear of the columns beside them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.targets import TargetSpec
from gpu_mte.limits import MAX_OUTPUT_COLUMNS


def output_names(
    schema: Schema, settings: Settings, targets: Sequence[TargetSpec], labels: Mapping[Hashable, str] | None = None
) -> list[str]:
    """The names of the encoded columns, or an error if there are too many or two are alike."""
    layout, labels = Layout.of(schema, settings, targets), with_bin_details(schema, settings, labels or schema.labels)
    if (n_columns := len(layout.keys) * layout.key_width) > MAX_OUTPUT_COLUMNS:
        raise ValueError(
            f"The output would have {n_columns:,} columns, over the limit of {MAX_OUTPUT_COLUMNS:,}. "
            "Encode fewer columns or statistics at a time, or group the rare classes."
        )
    return final_names(layout.names(labels), settings.names, schema, labels, {key.label(labels) for key in layout.keys})


def with_bin_details(schema: Schema, settings: Settings, labels: Mapping[Hashable, str]) -> Mapping[Hashable, str]:
    """With the detail of each `Bins` that needs one to be told apart. "safe" numbers those instead."""
    binned = [key for key in schema.output_keys if any(isinstance(leaf, Bins) for leaf in key.leaves)]
    uses = Counter(key.label(labels) for key in binned if settings.names != "safe")
    alike = [leaf for key in binned if uses[key.label(labels)] > 1 for leaf in key.leaves]
    return {**labels, **{leaf: leaf.detail for leaf in alike if isinstance(leaf, Bins)}}


def final_names(
    defaults: Sequence[str], rule: Any, schema: Schema, labels: Mapping[Hashable, str], key_labels: Collection[str] = ()
) -> list[str]:
    """The default names under the `names` parameter, `rule`, and clear of the input columns beside them."""
    names = _rename(defaults, rule)
    beside = [labels[name] for name in (schema.names if schema.keeps_all else schema.kept)]
    if schema.keeps_all or rule == "safe":
        bare_means = {name for name, default in zip(names, defaults, strict=True) if default in key_labels}
        names, beside = clear_of(names, beside, bare_means), []
    if repeated := [name for name, uses in Counter(names + beside).items() if uses > 1]:
        raise ValueError(
            f"Two output columns would be named {repeated[0]!r}. Rename an input column or a class, or set "
            "names='safe'."
        )
    return names


def with_kept_columns(names: Sequence[str], schema: Schema, labels: Mapping[Hashable, str]) -> list[str]:
    """The names of the whole output."""
    if schema.keeps_all:
        return [*(labels[name] for name in schema.names), *names]
    return [*names, *(labels[name] for name in schema.kept)]


def names_by_key(schema: Schema, settings: Settings, targets: Sequence[TargetSpec]) -> dict[Key, list[str]]:
    names, width = output_names(schema, settings, targets), Layout.of(schema, settings, targets).key_width
    return {key: names[number * width : (number + 1) * width] for number, key in enumerate(schema.output_keys)}


def _rename(defaults: Sequence[str], rule: Any) -> list[str]:
    """`rule` is None, "safe" or a function of a default name."""
    if rule is None:
        return list(defaults)
    if rule == "safe":
        # Names that were safe already have the first choice.
        safe = [_safe(name) for name in defaults]
        order = sorted(range(len(safe)), key=lambda position: safe[position] != defaults[position])
        numbered = dict(zip(order, _numbered([safe[position] for position in order], ()), strict=True))
        return [numbered[position] for position in range(len(safe))]
    names = [rule(name) for name in defaults]
    for default, name in zip(defaults, names, strict=True):
        if not isinstance(name, str):
            raise ValueError(f"names must give text for every column, but gave {name!r} for {default!r}.")
    return names


def clear_of(names: Sequence[str], taken: Collection[str], bare_means: Collection[str]) -> list[str]:
    """Names that no column in `taken` has. A mean that bears its column's name, one of `bare_means`, says "_mean"."""
    lowered = {name.lower() for name in taken}
    clashes = {name: f"{name}_mean" if name in bare_means else name for name in names if name.lower() in lowered}
    others = [*taken, *(name for name in names if name not in clashes)]
    changed = dict(zip(clashes, _numbered(clashes.values(), others), strict=True))
    return [changed.get(name, name) for name in names]


def _safe(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return name
    unaccented = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    words = "_".join(re.findall("[A-Za-z0-9]+", unaccented))
    return words if words[:1].isalpha() else f"_{words}"


def _numbered(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Each name, or if that is in use the first of name_2, name_3, ... that is not. As in SQL, case is ignored."""
    names = list(names)
    used, wanted, numbers, result = set(map(str.lower, taken)), set(map(str.lower, names)), dict[str, Any](), []
    for name in names:
        if name.lower() in used:
            candidates = (f"{name}_{number}" for number in numbers.setdefault(name.lower(), count(2)))
            name = next(other for other in candidates if other.lower() not in used and other.lower() not in wanted)
        used.add(name.lower())
        result.append(name)
    return result
