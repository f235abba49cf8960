"""The run folder: what a run writes, and all that reports, comparisons and notebooks read."""
