"""What is kept about the targets of a group of rows: their sums, and whatever else a statistic needs."""
