"""Samplers of what the hardware did during a run: NVML, the server's metrics, the host."""
