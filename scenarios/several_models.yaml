# Three models share one server. The figures are given for each request, so it shows when the
# heavy one slows the light ones.
name: several_models
target: reference
model: text_embedder # For the requests that name none.
requests:
  - name: query
    weight: 6 # Six of every ten requests.
    inputs:
      input_ids: {shape: [1, 32], range: [1, 29999]}
      attention_mask: [1, 32]
  - name: features
    weight: 3
    model: echo
    inputs:
      x: [4, 256]
  - name: photo
    weight: 1
    model: image_classifier
    inputs:
      images: [1, 224, 224, 3]
load:
  concurrency: 4
  duration: 10s
thresholds:
  - request: query # Without this key, a limit holds for the whole mix.
    p95: 2s
