# For locustfile.py, and for `perfkit run` too. Locust's --host takes the place of `target`.
name: classifier
target: reference
model: image_classifier
requests:
  - name: thumbnail
    weight: 3
    inputs:
      images: [1, 64, 64, 3]
  - name: album
    inputs:
      images: [4, 128, 96, 3]
load:
  concurrency: 8
  timeout: 10s
