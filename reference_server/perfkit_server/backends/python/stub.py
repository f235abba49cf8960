"""The main loop of a model's process: imports model.py and runs the server's commands on it."""

import contextlib
import ctypes
import faulthandler
import functools
import importlib.util
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from perfkit_server.backends.python import channel, pb_utils
from perfkit_server.backends.python.channel import Channel, Packed
from perfkit_server.backends.python.link import end_process_group, server
from perfkit_server.backends.python.pb_errors import TritonModelException
from perfkit_server.backends.python.pb_requests import InferenceRequest, InferenceResponse
from perfkit_server.process import keep_freed_memory

_PR_SET_PDEATHSIG = 1


class _BrokenContract(Exception):
    """The model did not keep to Triton's interface. There is no traceback worth showing."""


def main(commands_socket: int, events_socket: int, shared_file: int) -> None:
    faulthandler.enable()
    keep_freed_memory()
    if sys.platform == "linux":  # This works even if the model hangs while it holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    for descriptor in (commands_socket, events_socket, shared_file):
        os.set_inheritable(descriptor, False)
    commands = Channel(socket.socket(fileno=commands_socket), shared_file)
    server.connect(Channel(socket.socket(fileno=events_socket)))
    sys.modules["triton_python_backend_utils"] = pb_utils
    host = _Host()
    try:
        while (command := commands.receive()) != ("finalize",):
            commands.send(host.run(*command))
    except EOFError:
        end_process_group()
    if failure := host.run("finalize")[0]:
        server.tell("log", logging.ERROR, f"finalize failed: {failure}")


class _Host:
    def __init__(self) -> None:
        self._class: Any = None
        self._model: Any = None
        self._name = ""
        self._decoupled = False

    def run(self, command: str, *arguments: Any) -> tuple[str | None, Any]:
        """What failed, if anything, and the result."""
        try:
            return None, getattr(self, f"_{command}")(*arguments)
        except (Exception, SystemExit) as error:
            return self._failure(error) if command == "execute" else _describe(error), None

    def _import(self, path: Path, model_folder: Path) -> None:
        server.version_folder = path.parent
        sys.path += [str(path.parent), str(model_folder)]
        # Named as in Triton, so that relative imports work. Compiled here, so that no bytecode
        # is left in the repository to outlive a quick edit.
        spec = importlib.util.spec_from_file_location(f"{path.parent.name}.{path.stem}", path)
        if spec is None:
            raise _BrokenContract(f"{path} must be a Python file, with a name that ends in .py.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        self._class = getattr(module, "TritonPythonModel", None)
        if not hasattr(self._class, "execute"):
            raise _BrokenContract(f"{path} needs a class TritonPythonModel with a method execute.")
        if hasattr(self._class, "is_ready"):
            server.tell("log", logging.WARNING, "the reference server does not call is_ready")

    def _complete(self, config_json: str) -> str | None:
        if not hasattr(self._class, "auto_complete_config"):
            return None
        config = self._class.auto_complete_config(pb_utils.ModelConfig(config_json))
        if not isinstance(config, pb_utils.ModelConfig):
            raise _BrokenContract("auto_complete_config must return the ModelConfig that it gets.")
        return str(config)

    def _initialize(self, arguments: dict[str, str], decoupled: bool) -> None:
        self._name, self._decoupled = arguments["model_instance_name"], decoupled
        model = self._class()
        if hasattr(model, "initialize"):
            model.initialize(arguments)
        self._model = model

    def _finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _execute(self, batch: list[tuple[int, Packed]]) -> list[Packed]:
        requests = [
            InferenceRequest.received(key, channel.unpack_request(packed), self._decoupled)
            for key, packed in batch
        ]
        if self._decoupled:
            self._execute_decoupled(requests)
            return []
        returned = self._model.execute(list(requests))
        if type(returned) is not list and isinstance(returned, Coroutine):
            returned = self._schedule(returned).result()
        answers = [
            request.answer(response)
            for request, response in zip(requests, _checked(returned, len(batch)), strict=True)
        ]
        del requests  # A request that the model has dropped unanswered can now fail.
        return [each if isinstance(each, tuple) else each.get() for each in answers]

    def _execute_decoupled(self, requests: list[InferenceRequest]) -> None:
        senders = [request.get_response_sender() for request in requests]

        def finish(outcome: Future[Any]) -> None:
            error = outcome.exception()
            if error is None and outcome.result() is not None:
                error = _BrokenContract("the execute of a decoupled model must return None.")
            if error is not None:
                message = self._failure(error)
                for sender in senders:
                    sender.fail(message)

        outcome: Future[Any] = Future()
        try:
            returned = self._model.execute(requests)
        except (Exception, SystemExit) as error:
            outcome.set_exception(error)
        else:
            if isinstance(returned, Coroutine):  # As in Triton, the next batch need not wait.
                outcome = self._schedule(returned)
            else:
                outcome.set_result(returned)
        outcome.add_done_callback(finish)

    def _schedule(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        import asyncio  # Slow to import, and most models do without.

        return asyncio.run_coroutine_threadsafe(_without_exit(coroutine), _event_loop())

    def _failure(self, error: BaseException) -> str:
        start = f"Failed to process the request(s) for model '{self._name}', message: "
        server.tell("log", logging.ERROR, message := start + _describe(error))
        return message


async def _without_exit(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except SystemExit as error:  # It would stop the event loop.
        raise TritonModelException(f"execute called sys.exit({error.code!r})") from None


@functools.cache
def _event_loop() -> Any:
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _checked(returned: object, count: int) -> Sequence[InferenceResponse | None]:
    if returned is None:
        return [None] * count
    if not isinstance(returned, list):
        raise _BrokenContract(f"execute must return a list, not {type(returned).__name__}.")
    if len(returned) != count:
        raise _BrokenContract(f"execute returned {len(returned)} responses for {count} requests.")
    for each in returned:
        if each is not None and not isinstance(each, InferenceResponse):
            kind = type(each).__name__
            raise _BrokenContract(f"execute must return InferenceResponse objects, not {kind}.")
    return returned


def _describe(error: BaseException) -> str:
    """In Triton's layout: the exception, then the model's own frames, innermost first."""
    if isinstance(error, _BrokenContract):
        return str(error)
    text = type(error).__name__
    with contextlib.suppress(Exception):
        text += f": {error}"
    frames = [
        f"  {frame.filename}({frame.lineno}): {frame.name}\n"
        for frame in reversed(traceback.extract_tb(error.__traceback__))
        if Path(frame.filename).parent != Path(__file__).parent
    ]
    text += f"\n\nAt:\n{''.join(frames)}" if frames else ""
    return text.encode(errors="backslashreplace").decode()
