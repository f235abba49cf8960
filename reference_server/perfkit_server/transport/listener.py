"""A listening port and its connections."""

import asyncio
import socket
import time
from collections.abc import Callable
from typing import cast

from perfkit_server.transport.limits import Limits

_BACKLOG = 4096
_WRITE_HIGH_WATER_BYTES = 4 << 20


class Connection(asyncio.Protocol):
    """Closes on a client that stalls in mid-request, and stops reading from one that won't read."""

    transport: asyncio.Transport

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.peers: set[Connection] = set()  # The listener's.
        self.write_blocked = False
        self._heard_s = 0.0
        self._stall_timer: asyncio.TimerHandle | None = None

    def receive(self, data: bytes) -> None:
        raise NotImplementedError

    def is_mid_request(self) -> bool:
        raise NotImplementedError

    def say_goodbye(self) -> None:
        """Closes, once what has been written is sent."""
        self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_WRITE_HIGH_WATER_BYTES)
        self.peers.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.peers.discard(self)
        if self._stall_timer:
            self._stall_timer.cancel()

    def data_received(self, data: bytes) -> None:
        self.receive(data)
        if self.is_mid_request():
            self._heard_s = time.monotonic()
            if self._stall_timer is None:
                self._stall_timer = self.loop.call_later(self.limits.stall_s, self._check_stall)

    def pause_writing(self) -> None:
        self.write_blocked = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self.write_blocked = False
        self._heard_s = time.monotonic()
        self.transport.resume_reading()

    def _check_stall(self) -> None:
        self._stall_timer = None
        if not self.is_mid_request():
            return
        left_s = self._heard_s + self.limits.stall_s - time.monotonic()
        if left_s <= 0:
            self.transport.abort()
        else:
            self._stall_timer = self.loop.call_later(left_s, self._check_stall)


class Listener:
    def __init__(self, host: str, port: int, connect: Callable[[], Connection]) -> None:
        """Takes the port, or raises OSError. Until `start`, connections are refused."""
        self._connect = connect
        self._connections: set[Connection] = set()
        self._server: asyncio.Server | None = None
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((host, port))
        self.port: int = self._socket.getsockname()[1]

    async def start(self) -> None:
        self._socket.listen(_BACKLOG)  # Raises if another server has taken the port meanwhile.
        self._server = await asyncio.get_running_loop().create_server(
            self._accept, sock=self._socket, backlog=_BACKLOG
        )

    async def stop(self, grace_s: float) -> None:
        """Lets the replies that are being written go out."""
        if self._server:
            self._server.close()
        for connection in list(self._connections):
            connection.say_goodbye()
        deadline_s = time.monotonic() + grace_s
        while self._connections and time.monotonic() < deadline_s:
            await asyncio.sleep(0.005)

    def _accept(self) -> Connection:
        connection = self._connect()
        connection.peers = self._connections
        return connection
