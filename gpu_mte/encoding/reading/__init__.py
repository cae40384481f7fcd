"""The parameters and arguments of a fit, read and checked into a `Batch`."""
