"""A confusion matrix as a picture and as HTML. Labels are always shown as plain text."""

import math
from html import escape
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from gpu_mte.arrays import Array
from gpu_mte.limits import require_package
from gpu_mte.metrics.counts import margins_of, to_dense
from gpu_mte.metrics.formulas import divide, fraction

_MOST_PIXELS = 400
_MOST_TICKS = 40
_MOST_ANNOTATED = 20
_MOST_IN_HTML = 30
_LONGEST_NAME = 24
_SCALES = {None: "Rows", "true": "Share of true class", "pred": "Share of predicted class", "all": "Share of rows"}


def amount(count: float) -> str:
    return f"{count:,.0f}" if count == round(count) or count >= 100 else f"{count:.3g}"


def import_matplotlib() -> Any:
    require_package("matplotlib")
    import matplotlib.pyplot

    return matplotlib


def plot(matrix: Any, labels: Array, ax: Any, normalize: str | None, cmap: Any) -> Any:
    matplotlib = import_matplotlib()
    n_classes = len(labels)
    pooled = math.ceil(n_classes / _MOST_PIXELS)
    side, cells = math.ceil(n_classes / pooled), coo_array(matrix)
    counts = coo_array((cells.data, (cells.row // pooled, cells.col // pooled)), shape=(side, side)).toarray()
    shades = to_dense(counts, normalize)
    if ax is None:
        inches = min(3.5 + 0.3 * n_classes, 9)
        ax = matplotlib.pyplot.subplots(figsize=(inches + 1, inches), layout="constrained")[1]

    is_annotated = n_classes <= _MOST_ANNOTATED
    top = 1 if normalize in ("true", "pred") and pooled == 1 else shades.max() or 1
    # With many classes each error is a small share, which a linear scale would leave white.
    norm = matplotlib.colors.PowerNorm(1 if is_annotated else 0.4, vmin=0, vmax=top)
    end = side * pooled - 0.5
    image = ax.imshow(shades, cmap=cmap, norm=norm, interpolation="nearest", extent=(-0.5, end, end, -0.5))
    ax.figure.colorbar(image, ax=ax, label=_SCALES[normalize], shrink=0.8)
    ax.set(xlabel="Predicted label", ylabel="True label")
    ax.grid(False)
    if pooled > 1:
        ax.set_title(f"{n_classes:,} classes, {pooled:,} to a cell")
    _name_ticks(ax, labels)
    if is_annotated:
        _annotate(ax, counts, image.to_rgba(shades))
    return ax


def _name_ticks(ax: Any, labels: Array) -> None:
    ticks = np.arange(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
    names = [shorten(str(label)) for label in labels[ticks]]
    style = {"parse_math": False, "fontsize": 10 if len(labels) <= _MOST_ANNOTATED else 8}
    is_crowded = len(names) * max(map(len, names)) > 40
    ax.set_xticks(ticks, names, rotation=90 if is_crowded else 0, **style)
    ax.set_yticks(ticks, names, **style)


def _annotate(ax: Any, counts: Array, colours: Array) -> None:
    is_dark = colours[..., :3] @ [0.3, 0.6, 0.1] < 0.5
    width = ax.get_position().width * ax.figure.get_figwidth() * 72 / len(counts)
    spell = amount if len(amount(counts.max())) * 8 < 1.5 * width else _brief
    size = min(11, 1.5 * width / max(len(spell(count)) for count in counts.flat))
    for (row, column), count in np.ndenumerate(counts):
        if count or len(counts) <= 10:
            colour = "white" if is_dark[row, column] else "black"
            ax.text(column, row, spell(count), ha="center", va="center", color=colour, fontsize=size)


def _brief(count: float) -> str:
    """At most five characters: 1.24k, 134k, 7M."""
    return str(import_matplotlib().ticker.EngFormatter(sep="")(float(f"{count:.3g}")))


def shorten(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def html(matrix: Any, labels: Array) -> str:
    """A table of the largest classes, shaded by each cell's share of its true class."""
    margins = margins_of(matrix)
    shown = np.sort(np.argsort(-margins.true, kind="stable")[:_MOST_IN_HTML])
    counts = to_dense(matrix[shown][:, shown])
    shares = divide(counts, margins.true[shown, None])
    recalls = divide(*fraction("recall", margins))[shown]
    names = [f"<th>{escape(str(label))}</th>" for label in labels[shown]]

    caption = f"{len(labels):,} classes, {amount(margins.true.sum())} rows"
    if len(shown) < len(labels):
        caption += f"; the {len(shown)} largest classes are shown"
    lines = [f"<tr><th>true \\ predicted</th>{''.join(names)}<th>recall</th></tr>"]
    for name, row, row_shares, recall in zip(names, counts, shares, recalls, strict=True):
        cells = "".join(
            f'<td style="background:rgba(49,130,189,{0.8 * share:.2f})">{amount(count)}</td>'
            for count, share in zip(row, row_shares, strict=True)
        )
        lines.append(f"<tr>{name}{cells}<td>{recall:.2f}</td></tr>")
    # The classes keep MathJax from typesetting labels that hold dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{caption}</caption>{"".join(lines)}</table>'
