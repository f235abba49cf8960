target: grpc://localhost:8001
model: echo
load:
  trace: {file: trace.csv, speed: 2, ignore: [user], gaps: false}
