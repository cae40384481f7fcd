from gpu_mte.data.column import is_missing, read_array

__all__ = ["is_missing", "read_array"]
