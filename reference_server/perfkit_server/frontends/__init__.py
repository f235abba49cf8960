"""The network faces of the server: HTTP, gRPC and Prometheus metrics."""
