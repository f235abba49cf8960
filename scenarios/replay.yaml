# Replays recorded traffic: each row of replay.csv gives a request's time, its name in the mix and
# its sizes. `perfkit init --from-log` makes such a pair of files from a Triton log.
name: replay
target: reference
model: text_embedder
requests:
  - name: search
    dims:
      length: {range: [8, 64]} # The trace's column of this name sets it.
    inputs:
      input_ids: {shape: [1, length], range: [1, 29999]}
      attention_mask: [1, length]
  - name: upload
    model: image_classifier
    inputs:
      images: [1, 224, 224, 3] # The trace's batch_size sets the first dimension.
load:
  trace:
    file: replay.csv
    speed: 1 # 2 replays twice as fast.
