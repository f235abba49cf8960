"""Responses in, findings out. Pure: no clocks, no sockets."""
