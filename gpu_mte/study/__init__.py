"""Which encoding suits a table: `compare_encodings`."""

from gpu_mte.study.comparison import Study, compare_encodings

__all__ = ["Study", "compare_encodings"]
