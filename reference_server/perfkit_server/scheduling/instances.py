"""Runs a model's instances, each on its own thread, on the batches that a batcher gives them.

An idle instance asks the batcher itself, so that it starts its next batch without a trip through
the event loop, whose timers are too coarse for delays of some microseconds anyway.
"""

import asyncio
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from perfkit_server import log
from perfkit_server.backends.base import (
    Instance,
    InstanceSpec,
    LoadedModel,
    RemoteInstance,
    Stopwatch,
)
from perfkit_server.errors import ServerError, Status
from perfkit_server.faults import NoFault
from perfkit_server.inference import InferResponse
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.scheduling.execution import Execution, fail_all, responses_of
from perfkit_server.scheduling.job import Batcher, Job
from perfkit_server.scheduling.relay import Relay
from perfkit_server.statistics import Statistics

_IDLE_CLOSE_S = 10.0  # A Python model's `finalize` runs in this time.
_BUSY_CLOSE_S = 0.2
_QUICK_EXECUTION_NS = 1_000_000  # For a slower one, a relay saves too little.


class InstancePool:
    def __init__(
        self,
        config: ModelConfig,
        runtime: LoadedModel,
        batcher: Batcher,
        statistics: Statistics,
        fault: NoFault,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._model: str = config.name
        self._decoupled: bool = config.model_transaction_policy.decoupled
        self._sequences: bool = config.HasField("sequence_batching")
        self._keeps_order: bool = (
            config.dynamic_batching.preserve_ordering
            or config.sequence_batching.oldest.preserve_ordering
        )
        self._runtime, self._batcher, self._statistics = runtime, batcher, statistics
        self._fault, self._loop = fault, loop
        self._changed = threading.Condition(threading.Lock())  # Guards the batcher and tickets.
        self._closing = False
        self._is_quick = False  # Of the last execution.
        self._names: list[str] = []
        self._threads: dict[int, threading.Thread] = {}
        self._instances: dict[int, Instance] = {}
        self._busy: set[int] = set()
        self._tickets_issued = self._tickets_answered = 0
        self._held: dict[int, Execution] = {}

    def start(self, specs: Sequence[InstanceSpec], warm_up: Callable[[Instance], None]) -> None:
        """Blocks until every instance exists and is warm, and raises what any of them raised."""
        self._names = [spec.name for spec in specs]
        started: list[Future[None]] = [Future() for _ in specs]
        for index, spec in enumerate(specs):
            arguments = index, spec, warm_up, started[index]
            thread = threading.Thread(target=self._run, args=arguments, name=spec.name, daemon=True)
            thread.start()
            self._threads[index] = thread
        for error in [each.exception() for each in started]:
            if error:
                raise error

    def submit(self, job: Job) -> None:
        if self._decoupled:
            job.request.send = functools.partial(self._post, job.respond)
        with self._changed:
            self._batcher.add(job, job.arrived_ns)
            self._wake()
        if job.timeout_ns:
            job.timer = self._loop.call_later(job.timeout_ns / 1e9, self._expire, job)

    def cancel(self, job: Job) -> None:
        with self._changed:
            removed = self._batcher.remove(job)
        if removed:
            self._refuse(job, "CANCELED", ServerError("Request cancelled", Status.CANCELLED))

    def pending(self) -> int:
        return self._batcher.waiting

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for index, thread in self._threads.items():
            thread.join(_BUSY_CLOSE_S if index in self._busy else _IDLE_CLOSE_S)
            self._close_instance(index)
        self._runtime.close()

    def _wake(self) -> None:
        # Only one instance can serve a given sequence, and we do not know here which.
        self._changed.notify(len(self._threads) if self._sequences else 1)

    def _expire(self, job: Job) -> None:
        with self._changed:
            rejected = self._batcher.expire(job)
            self._wake()
        if rejected:
            self._refuse(
                job, "REJECTED", ServerError("Request timeout expired", Status.UNAVAILABLE)
            )

    def _refuse(self, job: Job, reason: str, error: ServerError) -> None:
        self._statistics.count_failure(reason, time.monotonic_ns() - job.arrived_ns)
        job.respond(InferResponse(error=error))

    def _finish(self, execution: Execution) -> None:
        if not self._keeps_order:
            self._answer(execution)
            return
        self._held[execution.ticket] = execution
        while self._tickets_answered in self._held:
            self._answer(self._held.pop(self._tickets_answered))
            self._tickets_answered += 1

    def _answer(self, execution: Execution) -> None:
        statistics, now_ns = self._statistics, time.monotonic_ns()
        rows = sum(request.rows for request in execution.requests)
        statistics.count_execution(rows, execution.compute)
        for position, job in enumerate(execution.jobs):
            if job.on_response is None:
                continue
            response = execution.responses[position] if execution.responses else None
            job.compute = execution.compute
            if response and response.error:
                statistics.count_failure("BACKEND", now_ns - job.arrived_ns)
            else:
                queue_ns = execution.watch.start_ns - job.arrived_ns
                total_ns = now_ns - job.arrived_ns
                statistics.count_success(job.request.rows, total_ns, queue_ns, job.compute)
            if response:
                job.respond(response)

    # These run on an instance's thread.

    def _post(self, callback: Callable[..., None], *arguments: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _run(
        self,
        index: int,
        spec: InstanceSpec,
        warm_up: Callable[[Instance], None],
        started: Future[None],
    ) -> None:
        try:
            instance = self._instances[index] = self._runtime.create_instance(spec)
            warm_up(instance)
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            self._serve(index, instance)
        self._close_instance(index)

    def _close_instance(self, index: int) -> None:
        if instance := self._instances.pop(index, None):
            try:
                instance.close()
            except Exception:
                log.logger.exception("an instance of '%s' did not close cleanly", self._model)

    def _serve(self, index: int, instance: Instance) -> None:
        relay = None
        # A fault's hooks may block.
        if isinstance(instance, RemoteInstance) and type(self._fault) is NoFault:
            advance = functools.partial(self._advance, index)
            relay = Relay(instance, self._loop, advance, self._finish)
        while self._serve_batch(index, instance, relay):
            pass

    def _serve_batch(self, index: int, instance: Instance, relay: Relay | None) -> bool:
        batch = self._await_batch(index)
        if not batch:
            return False
        first = self._prepare(index, *batch)
        is_backlog = self._is_quick and self._batcher.waiting
        if execution := relay.run(first) if relay and is_backlog else first:
            execution.responses = responses_of(execution.requests, _execute, instance, execution)
            self._conclude(index, execution)
            self._post(self._finish, execution)
        return True

    def _await_batch(self, index: int) -> tuple[int, list[Job]] | None:
        """None once the pool closes."""
        with self._changed:
            while not self._closing:
                now_ns = time.monotonic_ns()
                batch, retry_ns = self._take(index, now_ns)
                if batch:
                    return batch
                wait_s = None if retry_ns is None else min((retry_ns - now_ns) / 1e9, 3600)
                self._changed.wait(wait_s)
        return None

    # These run on an instance's thread, or on the event loop while that thread waits in a relay.

    def _advance(self, index: int, execution: Execution) -> Execution | None:
        self._conclude(index, execution)
        with self._changed:
            batch = None if self._closing else self._take(index, time.monotonic_ns())[0]
        return self._prepare(index, *batch) if batch else None

    def _take(self, index: int, now_ns: int) -> tuple[tuple[int, list[Job]] | None, int | None]:
        """Under the lock. A ticket and its jobs; or none, and the time by which to ask again."""
        jobs, retry_ns = self._batcher.take(index, now_ns)
        if not jobs:
            return None, retry_ns
        if self._batcher.waiting:
            self._wake()
        self._busy.add(index)
        self._tickets_issued += 1
        return (self._tickets_issued - 1, jobs), None

    def _prepare(self, index: int, ticket: int, jobs: list[Job]) -> Execution:
        if log.is_verbose():
            text = "model %s, instance %s, executing %d requests"
            log.logger.debug(text, self._model, self._names[index], len(jobs))
        watch = Stopwatch()
        requests = self._fault.before_execution([job.request for job in jobs])
        return Execution(ticket, jobs, watch, requests)

    def _conclude(self, index: int, execution: Execution) -> None:
        requests, count = execution.requests, len(execution.responses)
        if count != len(requests) and not (self._decoupled and not count):
            message = f"the model gave {count} responses to {len(requests)} requests"
            execution.responses = fail_all(requests, ServerError(message, Status.INTERNAL))
        self._fault.after_execution(execution.responses)
        execution.compute = execution.watch.stop()
        self._is_quick = sum(execution.compute) < _QUICK_EXECUTION_NS
        if log.is_verbose():
            log.released(self._names[index], len(execution.jobs), execution.responses)
        self._busy.discard(index)
        if self._sequences:
            with self._changed:
                self._batcher.executed(execution.jobs, execution.responses, time.monotonic_ns())
                self._wake()


def _execute(instance: Instance, execution: Execution) -> list[InferResponse]:
    if execution.has_begun and isinstance(instance, RemoteInstance):
        return instance.end()
    return instance.execute(execution.requests, execution.watch)
