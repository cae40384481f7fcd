"""From columns to codes. A new key is a file here, and a line below."""

from gpu_mte.encoding.keys import base, bins, combined, date_part, within, words
from gpu_mte.encoding.keys.base import Key

KEY_CLASSES: tuple[type[Key], ...] = (
    base.ColumnKey,
    combined.Cross,
    bins.Bins,
    date_part.DatePart,
    within.Within,
    words.Words,
)
