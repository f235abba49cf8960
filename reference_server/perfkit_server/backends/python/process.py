"""One child process that runs a model.py, as the server sees it.

Commands and their replies use one socket. The child starts everything on a second: decoupled
responses, calls to other models, questions and log lines, from any of its threads at any time.
"""

import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import perfkit_server
from perfkit_server.backends.base import ModelSource
from perfkit_server.backends.python import channel
from perfkit_server.backends.python.channel import Channel, Packed
from perfkit_server.errors import LoadError, ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse

_log = logging.getLogger(__name__)

_FINALIZE_S = 5.0
_EXIT_S = 2.0
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from perfkit_server.backends.python.stub import main; main(*map(int, sys.argv[2:]))"
)


class ModelProcess:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._keys = itertools.count()
        self._open: dict[int, InferRequest] = {}  # Sent to the model, and not yet finished.
        self._calls: dict[int, InferRequest] = {}  # Sent by the model to other models.
        self._busy = threading.Lock()
        self._ended = threading.Event()
        (commands, far_commands), (events, far_events) = socket.socketpair(), socket.socketpair()
        started: Future[subprocess.Popen[bytes]] = Future()
        with far_commands, far_events, os.fdopen(channel.create_shared_file(), "rb") as shared:
            self._commands, self._events = Channel(commands, shared.fileno()), Channel(events)
            inherited = [each.fileno() for each in (far_commands, far_events, shared)]
            threading.Thread(target=self._keep, args=(inherited, started), daemon=True).start()
            self._child = started.result()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    @property
    def replies(self) -> Channel:
        return self._commands

    def command(self, *message: object) -> Any:
        """Raises ServerError if the model's code raises, or its process ends."""
        self._busy.acquire()
        self._send(message)
        return self._result()

    def execute(self, requests: Sequence[InferRequest]) -> list[InferResponse]:
        batch = self._register(requests)
        self._busy.acquire()
        self._send(("execute", batch))
        return self.end()

    def begin(self, requests: Sequence[InferRequest]) -> bool:
        """The first half of `execute`, unless the process has ended or is closing."""
        if not (self.alive and self._busy.acquire(blocking=False)):
            return False
        self._send(("execute", self._register(requests)))
        return True

    def end(self) -> list[InferResponse]:
        try:
            return [channel.unpack_response(each) for each in self._result()]
        finally:
            self._open.clear()

    def execute_decoupled(self, requests: Sequence[InferRequest]) -> None:
        try:
            self.command("execute", self._register(requests))
        except ServerError as error:  # The process ended; the stub answers for a model that raises.
            self._listener.join(_EXIT_S)  # What it did send goes first.
            self._fail_open(error)

    def close(self) -> None:
        """Lets an idle model finalize, and ends the process in any case."""
        if self.alive and self._busy.acquire(blocking=False):
            with contextlib.suppress(EOFError):
                self._commands.send(("finalize",))
            self._ended.wait(_FINALIZE_S)
            self._busy.release()
        self._child.kill()
        self._ended.wait(_EXIT_S)
        self._listener.join(_EXIT_S)
        self._commands.close()
        self._events.close()

    def _send(self, message: object) -> None:
        try:
            self._commands.send(message)
        except EOFError:  # No reply will come, so `_result` must not wait for one.
            self._commands.shut_down()
        except Exception:
            self._busy.release()
            raise

    def _result(self) -> Any:
        """Ends the turn that acquiring `_busy` began."""
        try:
            try:
                failure, result = self._commands.receive()
            finally:
                self._busy.release()
        except EOFError:
            raise self._death() from None
        if failure is not None:
            raise ServerError(failure, Status.INTERNAL)
        return result

    def _register(self, requests: Sequence[InferRequest]) -> list[tuple[int, Packed]]:
        batch = []
        for request in requests:
            self._open[key := next(self._keys)] = request
            batch.append((key, channel.pack_request(request)))
        return batch

    def _keep(self, inherited: list[int], started: "Future[subprocess.Popen[bytes]]") -> None:
        """Lives as long as the child, which Linux kills when the thread that started it ends."""
        root = Path(perfkit_server.__file__).parents[1]
        try:
            child = subprocess.Popen(
                [sys.executable, "-Pu", "-c", _START, root, *map(str, inherited)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A model's prints belong in the log.
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C must reach only the server, which then drains.
            )
        except OSError as error:
            started.set_exception(LoadError(f"cannot start a process for model.py: {error}"))
            return
        started.set_result(child)
        child.wait()
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)  # Whatever the model started.
        self._ended.set()
        self._commands.shut_down()
        self._events.shut_down()

    def _death(self) -> ServerError:
        if not self._ended.wait(_EXIT_S):  # It closed its socket but lives on.
            self._child.kill()
            self._ended.wait(_EXIT_S)
        code = self._child.returncode or 0
        how = f"exited with code {code}"
        if code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        name = self._source.config.name
        return ServerError(f"the process of model '{name}' {how}", Status.INTERNAL)

    def _fail_open(self, error: ServerError) -> None:
        for key in list(self._open):
            if request := self._open.pop(key, None):
                request.send(InferResponse(error=error))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._handle(self._events.receive())
        for call in list(self._calls.values()):
            call.cancelled = True
        if self._source.config.model_transaction_policy.decoupled:
            self._fail_open(self._death())

    def _handle(self, event: Packed) -> None:
        match event:
            case ("respond", key, packed):
                response = channel.unpack_response(packed)
                if request := (self._open.pop if response.final else self._open.get)(key, None):
                    request.send(response)
            case ("call", ticket, packed):
                self._calls[ticket] = channel.unpack_request(packed)
                threading.Thread(target=self._call, args=(ticket,), daemon=True).start()
            case ("cancel", ticket):
                if call := self._calls.get(ticket):
                    call.cancelled = True
            case ("is_cancelled", ticket, key):
                asked = self._open.get(key)
                self._reply(ticket, asked is not None and asked.cancelled)
            case ("is_ready", ticket, name, version):
                self._reply(ticket, self._source.is_ready(name, version))
            case ("log", level, text):
                _log.log(level, "%s: %s", self._source.config.name, text)

    def _call(self, ticket: int) -> None:
        try:
            for response in self._source.call_model(self._calls[ticket]):
                self._reply(ticket, channel.pack_response(response), last=response.final)
        except Exception as error:  # The model is waiting, so it must get an answer.
            failure = InferResponse(error=ServerError(str(error), Status.INTERNAL))
            self._reply(ticket, channel.pack_response(failure))
        finally:
            del self._calls[ticket]

    def _reply(self, ticket: int, value: object, last: bool = True) -> None:
        with contextlib.suppress(EOFError):
            self._events.send((ticket, value, last))
