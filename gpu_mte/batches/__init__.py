"""Jobs on data that comes in batches: sums by fold, sources read in two passes, Parquet files, and late labels."""
