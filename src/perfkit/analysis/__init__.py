"""Records in, figures out: percentiles, findings, thresholds and comparisons. No clocks."""
