"""Real peers for the tests and benchmarks: Triton, perf_analyzer and nginx, all on loopback."""
