"""Load tests and diagnostics for KServe v2 inference servers that check every answer."""
