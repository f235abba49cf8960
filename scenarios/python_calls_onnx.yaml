# A Python model normalizes each image, then calls the ONNX model image_classifier from inside the
# server: what Triton calls business logic scripting (BLS).
name: python_calls_onnx
target: reference
model: normalize_and_classify
requests:
  - name: single
    weight: 3
    inputs:
      images: [1, 224, 224, 3]
  - name: batch
    inputs:
      images: [4, 256, 192, 3]
load:
  concurrency: 2
  duration: 5s
