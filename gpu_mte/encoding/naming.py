"""Temporary: goes with the last import of it."""

from gpu_mte.encoding.output import clear_of as clear_of
from gpu_mte.encoding.output import final_names as final_names
from gpu_mte.encoding.output import names_by_key as names_by_key
from gpu_mte.encoding.output import output_names as output_names
from gpu_mte.encoding.output import with_bin_details as with_bin_details
from gpu_mte.encoding.output import with_kept_columns as with_kept_columns
