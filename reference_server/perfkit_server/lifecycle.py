"""Starts the server, serves until told to stop, and drains."""

import asyncio
import contextlib
import dataclasses
import errno
import gc
import ipaddress
import json
import signal
import socket
import time
from collections.abc import Iterator
from typing import TextIO

from perfkit_server import devices, faults, models
from perfkit_server.config import is_ensemble
from perfkit_server.errors import LoadError
from perfkit_server.frontends.grpc import GrpcFrontend
from perfkit_server.frontends.http import HttpFrontend
from perfkit_server.frontends.metrics import MetricsFrontend
from perfkit_server.loading import Loader
from perfkit_server.log import logger
from perfkit_server.model import MemoryBudget
from perfkit_server.options import Options
from perfkit_server.process import Process
from perfkit_server.repository import Repository
from perfkit_server.server import Server
from perfkit_server.shared_memory import SharedMemory
from perfkit_server.threads import in_thread
from perfkit_server.transport.http1 import Http1Connection
from perfkit_server.transport.http2 import Http2Connection
from perfkit_server.transport.limits import Limits
from perfkit_server.transport.listener import Listener

_FLUSH_S = 1.0  # For the last replies to reach their clients.
_SERVICE_NAMES = {
    "grpc": "GRPCInferenceService",
    "http": "HTTPService",
    "metrics": "Metrics Service",
}


class Lifecycle:
    def __init__(self, options: Options, process: Process, to_parent: TextIO | None) -> None:
        self._options, self._process, self._to_parent = options, process, to_parent
        self._fault = None
        if options.fault is not None:
            self._fault = dataclasses.replace(faults.parse(options.fault), exit_now=process.exit)
        loader = Loader(
            asyncio.get_running_loop(), MemoryBudget(options.max_queue_mb << 20), self._fault
        )
        path = options.model_repository or process.temporary_folder()
        self._limits = Limits(options.max_request_mb << 20, options.max_queue_mb << 20)
        self._server = Server(
            Repository(path.expanduser().absolute(), loader),
            SharedMemory(self._limits.request_bytes),
        )
        self._host = _resolve(options.host)
        self._listeners: dict[str, Listener] = {}
        self._stop = asyncio.Event()
        self._hurry = False
        self._exit_code = 0

    async def run(self) -> int:
        """Returns the exit code, or raises LoadError."""
        self._listen_for_stop()
        starting = asyncio.create_task(self._start())
        stopping = asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                await stopping
                await self._drain()
        finally:
            starting.cancel()
            await self._server.repository.close()
        await asyncio.gather(*(each.stop(_FLUSH_S) for each in self._listeners.values()))
        return self._exit_code

    def _listen_for_stop(self) -> None:
        loop = asyncio.get_running_loop()

        def stop(exit_code: int, hurry: bool) -> None:
            self._hurry = hurry or self._stop.is_set()  # A second signal ends the drain.
            self._exit_code = exit_code
            self._stop.set()

        def on_orphaned() -> None:
            loop.call_soon_threadsafe(stop, 0, True)

        self._process.on_orphaned = on_orphaned
        with contextlib.suppress(NotImplementedError):  # Windows.
            loop.add_signal_handler(signal.SIGTERM, stop, 0, False)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
                loop.add_signal_handler(signal.SIGHUP, stop, 0, False)
            if self._to_parent:  # Ctrl-C reaches the parent too, which may have more to ask.
                loop.add_signal_handler(signal.SIGINT, lambda: None)
            else:
                loop.add_signal_handler(signal.SIGINT, stop, 130, False)

    async def _start(self) -> None:
        options, repository = self._options, self._server.repository
        self._bind()  # First, so that a busy port shows before a long load.
        names = options.model
        if options.model_repository is None:
            settings = dict(options.model_option)
            await in_thread(models.write_repository, repository.path, names, settings)
            names = []
        await repository.load_at_start(names)
        # What exists by now lives for good; the collector need not walk it again and again.
        gc.freeze()
        for service, listener in self._listeners.items():
            with self._explaining_port_errors(service):
                await listener.start()
        self._server.started = True
        self._announce()

    def _bind(self) -> None:
        server, limits = self._server, self._limits
        http, grpc, metrics = HttpFrontend(server), GrpcFrontend(server), MetricsFrontend(server)
        for service, connect in (
            ("http", lambda: Http1Connection(limits, http.handle)),
            ("grpc", lambda: Http2Connection(limits, grpc.on_stream)),
            ("metrics", lambda: Http1Connection(limits, metrics.handle)),
        ):
            with self._explaining_port_errors(service) as port:
                self._listeners[service] = Listener(self._host, port, connect)
        if not ipaddress.ip_address(self._host).is_loopback:
            logger.warning(
                "anyone who can reach %s can use this server: it has no login", self._host
            )

    @contextlib.contextmanager
    def _explaining_port_errors(self, service: str) -> Iterator[int]:
        port: int = getattr(self._options, f"{service}_port")
        try:
            yield port
        except OSError as error:
            fix = f"Choose another with --{service}-port, or 0 for any free port."
            if error.errno == errno.EADDRNOTAVAIL:
                fix = "Give --host an address of this machine."
            raise LoadError(
                f"cannot listen on {self._host} port {port} ({error.strerror}). {fix}"
            ) from error

    def _announce(self) -> None:
        host = f"[{self._host}]" if ":" in self._host else self._host
        addresses = {service: f"{host}:{each.port}" for service, each in self._listeners.items()}
        loaded = self._server.repository.models()
        for model in loaded:
            where = "its steps" if is_ensemble(model.config) else devices.describe([model])
            logger.info("model %s version %d runs on %s", model.name, model.version, where)
        for service, name in _SERVICE_NAMES.items():
            logger.info("Started %s at %s", name, addresses[service])
        if self._fault:
            logger.info("%s", self._fault.describe())
        if self._to_parent:
            line = json.dumps(addresses | {"device": devices.describe(loaded)})
            with contextlib.suppress(BrokenPipeError):
                print(line, file=self._to_parent, flush=True)

    async def _drain(self) -> None:
        self._server.stopping = True
        deadline_s = time.monotonic() + self._options.drain_seconds
        logger.info("Waiting for in-flight requests to complete.")
        while self._in_flight() and not self._hurry and time.monotonic() < deadline_s:
            await asyncio.sleep(0.01)
        if left := self._in_flight():
            logger.info("Stopping with %d requests unanswered.", left)

    def _in_flight(self) -> int:
        unfinished = self._server.repository.unfinished_models()
        return sum(len(model.jobs) for model in unfinished if not model.fault.stuck)


def _resolve(host: str) -> str:
    """One address for all three services, IPv4 if the name has one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise LoadError(f"--host '{host}' is not an address of this machine ({error}).") from error
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
