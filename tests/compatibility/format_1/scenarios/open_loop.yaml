# With its two neighbours, every key of format 1. Some keys exclude each other, hence three files.
version: 1
name: open loop
seed: 7
labels: {model: Ranker, device: T4, precision: FP16, accelerator: TensorRT}
target:
  - url: https://a.example:8443/triton
    headers: {Authorization: "Bearer ${PERFKIT_TEST_TOKEN}"}
    tls: {ca: ca.pem, cert: client.pem, key: client.key, verify: true, verify_host: false}
    wait: 2m
    metrics: http://a.example:8002/metrics
  - http://b.example:8000
transport: {tensors: json, output_tensors: binary, output_memory: 1MiB, compression: gzip}
model: {name: ranker, version: 3}
requests:
  - name: drawn
    weight: 3
    dims:
      length: {range: [16, 512], distribution: normal, mean: 100, std: 30}
      rows: {choices: [1, 4], weights: [9, 1]}
      width: 8
    inputs:
      ids: {shape: [rows, length], range: [1, 29999], distribution: log_uniform}
      noise: {shape: [rows, width], distribution: normal, mean: 0, std: 1}
      text: {shape: [rows, 1], length: 20}
      mask: [rows, length]
      bias: zeros
    outputs: [scores]
    parameters: {style: terse, beams: 4, greedy: true, temperature: 0.5}
    priority: 1
  - name: given
    model: other
    inputs:
      a: {value: [[1, 2], [3, 4]]}
      b: {file: data.npz, key: features}
      c: {lines: texts.txt}
      d: {files: "images/*.jpg"}
      e: data.npy
    expected:
      v: {value: 1}
      w: {file: data.npz, key: scores}
      x: {lines: labels.txt}
      y: {files: captions}
      z: answers.npy
  - name: dialogue
    data: [first.json, second.json]
    sequence: {length: [2, 9], live: 8, ids: [1, 1000]}
load:
  rate: [50, {from: 10, to: 200}, {base: 50, spike: 400, at: 5s, for: 2s}]
  arrivals: poisson
  max_in_flight: 64
  batch_size: [1, 8]
  duration: 1m30s
  warmup: 500ms
  timeout: 5s
checks:
  values: true
  rtol: 0.01
  atol: 0.001
  outputs:
    labels: {exact: true}
    scores: {rtol: 0.1, atol: 0.01}
    sample: {values: false}
    other: false
  oracle: ranker.onnx
  keep_tensors: false
pool: {size: 32, memory: 1GB, baseline_time: 20s}
thresholds:
  - {mean: 10ms, p50: 9ms, p90: 20ms, p95: 30ms, p99: 50ms, p99.9: 90ms, max: 1s, error_rate: 0.1%}
  - {stage: 0, request: drawn, requests_per_s: 30, inferences_per_s: 30, gpu_memory: 12GiB}
data_sha256: {data.npy: "00"}
