"""HTTP/1.1, HTTP/2 and gRPC's framing, with no knowledge of inference.

These are callbacks on asyncio protocols, because aiohttp and grpc.aio cost several times as much
CPU for each request as all the rest of the server (see docs/server.md).
"""
