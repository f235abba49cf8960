"""A KServe v2 inference server that reads Triton model repositories."""
