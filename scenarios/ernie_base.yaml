# The batch-size table for BERT-base, which stands in for ERNIE Base: the same size and inputs,
# 128 tokens long, one request at a time.
#   On a CPU, cut it short:  --set load.batch_size=[1,2,4]
#   On a GPU:  --set target.options.precision=fp16 --set target.options.accelerator=tensorrt
name: ernie_base
target:
  url: reference
  options:
    precision: fp32 # or fp16
    accelerator: auto # or cpu, cuda, tensorrt
    weights: seeded # or published, from Hugging Face
model: ernie_base
requests:
  - inputs:
      input_ids: {range: [1, 30521]} # The whole vocabulary but 0, which is padding.
      token_type_ids: {range: [0, 1]}
load:
  concurrency: 1
  batch_size: [1, 2, 4, 8, 16, 32]
  duration: 20s
  warmup_count: 2 # A GPU chooses its kernels on first meeting each batch size.
  timeout: 5m
