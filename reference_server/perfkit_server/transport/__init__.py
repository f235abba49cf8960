"""HTTP/1.1, HTTP/2 and gRPC's framing, with no knowledge of inference.

These are callbacks on asyncio protocols, because on aiohttp and grpc.aio the server fell well
short of half of Triton's throughput (see docs/server.md).
"""
