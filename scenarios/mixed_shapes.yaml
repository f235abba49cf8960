# Four clients send images of four shapes to a model with dynamic batching. Triton 22.03 to 22.08
# merged such requests into one batch; add `--fault merge-shapes` to see that bug caught.
name: mixed_shapes
seed: 0
target: reference
model: image_classifier
requests:
  - name: wide
    inputs:
      images: [8, 256, 384, 3]
  - name: medium
    inputs:
      images: [6, 256, 336, 3]
  - name: tall
    inputs:
      images: [2, 384, 256, 3]
  - name: square
    inputs:
      images: [6, 256, 256, 3]
load:
  concurrency: 4
  duration: 10s
  warmup: 1s
  timeout: 10s
