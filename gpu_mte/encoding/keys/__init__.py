"""From columns to codes. A new key is a file here, and a line below."""

from gpu_mte.encoding.keys import column, cross
from gpu_mte.encoding.keys.base import Key

KEY_CLASSES: tuple[type[Key], ...] = (
    column.ColumnKey,
    cross.Cross,
)
