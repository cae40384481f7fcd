"""`min_count`: a category with too few usable rows counts as one that has none."""

from dataclasses import replace

from gpu_mte.arrays import Array
from gpu_mte.encoding.statistics.evidence import Evidence


def fewest_rows(min_count: float) -> float:
    """A little under it, so that ten weights of 0.1 make a row in whichever order they were added."""
    return min_count * (1 - 1e-9)


def without_rare(evidence: Evidence, min_count: float) -> tuple[Evidence, Array]:
    """The evidence with nothing left for the rows of rare categories, and a flag for each such row."""
    rows = evidence.rows.map(lambda part: part.astype("float64"))
    is_rare = rows.n[:, 0] < fewest_rows(min_count)
    rows.clear(is_rare)
    return replace(evidence, table=rows.map(lambda part: part[:, None]), cells=None), is_rare
