target: {url: reference, protocol: grpc, repository: models, options: {instances: 2}, fault: nan=1%}
transport: {tensors: shared_memory, streaming: true, grpc_client: grpcio}
model: echo
load: {concurrency: [1, 4], count: 1000, warmup_count: 10}
checks: {exact: true}
thresholds: {p99: 500ms}
