"""The engine. It runs in worker processes, which take orders and hand back records."""
