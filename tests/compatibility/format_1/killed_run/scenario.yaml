version: 1
name: stored
seed: 0
target:
  url: reference
  wait: 0s
transport:
  output_memory: 100KiB
  compression: none
  grpc_client: thin
model:
  name: echo
requests:
  - name: short
    weight: 1
    inputs:
      x:
        shape: [1, 8]
  - name: long
    weight: 1
    inputs:
      x:
        shape: [1, 16]
load:
  rate: 50
  arrivals: constant
  duration: 60s
  warmup: 0s
  warmup_count: 0
  timeout: 30s
checks:
  keep_tensors: true
pool:
  size: 4
  memory: 256MiB
  baseline_time: 10s
thresholds:
  p99: 1s
