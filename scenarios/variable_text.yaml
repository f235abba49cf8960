# Token sequences of 16 to 512, mostly short, as a text encoder gets them. Requests of unequal
# length cannot share a batch, and the report shows what that costs.
name: variable_text
target: reference
model: text_embedder
requests:
  - dims:
      length: {range: [16, 512], distribution: log_uniform} # Drawn once for both inputs.
    inputs:
      input_ids: {shape: [1, length], range: [1, 29999]}
      attention_mask: [1, length] # A mask is all ones.
load:
  concurrency: 8
  duration: 10s
