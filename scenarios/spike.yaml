# Traffic jumps to five times its rate for two seconds. Requests go out on schedule whether or not
# the server keeps up, so the report's plots show the queue build and drain.
name: spike
target: reference
model: image_classifier
requests:
  - inputs:
      images: [1, 128, 128, 3]
load:
  rate: {base: 20, spike: 100, at: 3s, for: 2s} # Requests a second.
  arrivals: poisson # At random, as from independent users.
  duration: 10s
