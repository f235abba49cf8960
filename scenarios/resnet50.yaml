# The batch-size table for ResNet-50 v1.5, one request at a time.
#   On a CPU, cut it short:  --set load.batch_size=[1,2,4]
#   On a GPU:  --set target.options.precision=fp16 --set target.options.accelerator=tensorrt
name: resnet50
target:
  url: reference
  options:
    precision: fp32 # or fp16
    accelerator: auto # or cpu, cuda, tensorrt
    weights: seeded # or published, from Hugging Face
model: resnet50
load:
  concurrency: 1
  batch_size: [1, 2, 4, 8, 16, 32, 64, 128]
  duration: 20s
  warmup_count: 2 # A GPU chooses its kernels on first meeting each batch size.
  timeout: 5m
