"""Runs an engine on TensorRT 10 or 11, from model.plan or built from model.onnx.

`backend` loads the model, `plans` opens a plan, `build` makes and caches one, `profiles` holds
the shapes that an engine takes, `instance` executes it, and `library` reaches TensorRT itself.
"""
