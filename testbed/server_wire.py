"""Drives one of the reference server's connections with no socket."""

import asyncio
import functools


class Wire(asyncio.Transport):
    def __init__(self, connection):
        self.connection = connection
        self.output = bytearray()
        self.closed = self.half_closed = False
        self.reading = True
        connection.connection_made(self)

    async def send(self, data, piece=None):
        """Feeds the bytes in pieces of that size. Returns what the connection has written."""
        for start in range(0, len(data), piece or len(data) or 1):
            if not self.closed:
                self.connection.data_received(data[start : start + (piece or len(data))])
        for _ in range(5):
            await asyncio.sleep(0)
        output, self.output = bytes(self.output), bytearray()
        return output

    def write(self, data):
        self.output += data

    def write_eof(self):
        self.half_closed = True

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    abort = close

    def is_closing(self):
        return self.closed

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True


def run_async(test):
    """Makes a coroutine function a plain test, which fails if a callback on its loop raises."""

    async def watched(*arguments, **options):
        failures = []
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: failures.append(context)
        )
        await test(*arguments, **options)
        assert not failures

    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(watched(*arguments, **options))

    return run
