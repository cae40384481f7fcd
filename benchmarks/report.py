"""Results as a Markdown table and as a chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

_COLOURS = {
    "numba": "#0b6e4f",
    "numpy": "#6cbf9b",
    "polars": "#555555",
    "category_encoders": "#999999",
    "scikit-learn": "#cccccc",
}


def add_ratios(results: Sequence[dict[str, Any]]) -> None:
    """Each time over that of its job's first entry."""
    firsts: dict[str, float] = {}
    for row in results:
        if row.get("seconds") is not None:
            row["time_ratio"] = row["seconds"] / firsts.setdefault(row["job"], row["seconds"])


def table(results: Sequence[dict[str, Any]]) -> str:
    lines = [
        "| Job | What ran | Time | Over the job's first | Peak MB | Beyond output, in outputs |",
        "|---" * 6 + "|",
    ]
    for row in results:
        peak, output, seconds = row.get("peak_mb"), row.get("output_mb"), row.get("seconds")
        cells = [
            row["job"],
            row["library"],
            "" if seconds is None else _duration(seconds),
            "" if seconds is None else f"{row['time_ratio']:.3g}x",
            "" if peak is None else f"{peak:,.0f}",
            f"{peak / output - 1:.1f}" if output and output > 1 else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results: Sequence[dict[str, Any]], jobs: Sequence[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    frame = pd.DataFrame(results)
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(jobs), sharey=True), jobs, strict=True):
        rows = frame[(frame["job"] == job) & frame["library"].isin(list(_COLOURS))].set_index("library")
        seconds = rows["seconds"].reindex([name for name in _COLOURS if name in rows.index])[::-1]
        names = [f"gpu_mte, {name}" if name.startswith("num") else name for name in seconds.index]
        bars = axes.barh(names, seconds, color=[_COLOURS[name] for name in seconds.index])
        axes.bar_label(bars, [_duration(value) for value in seconds], padding=3)
        axes.set(title=job, xlim=(0, 1.3 * seconds.max()), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def _duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{value:.3g} {unit}"
