"""Triton's Python backend: each instance of a model.py runs in a process of its own.

In the server: `backend` loads, `host` restarts, and `process` holds one child and its sockets.
In the child: `stub` (the main loop), `link` (calls back to the server), and `pb_utils`, which the
model imports as `triton_python_backend_utils`. Both sides use `channel`.
"""
