"""A request that a model has accepted, and what the parts of scheduling promise each other."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.statistics import ComputeTime

Deliver = Callable[[InferResponse], None]


@dataclass(slots=True, eq=False)
class Job:
    request: InferRequest
    arrived_ns: int
    # The model's way back to the client; None for a request that only pads a batch.
    on_response: Callable[["Job", InferResponse], None] | None = None
    deliver: Deliver | None = None  # None once the final response has gone.
    wanted: Sequence[str] = ()  # The outputs that the client asked for.
    byte_size: int = 0
    shape_key: Hashable = None  # Jobs may share a batch only if these are equal.
    timeout_ns: int = 0  # How long it may wait in the queue; 0 is for ever.
    timer: asyncio.TimerHandle | None = None
    compute: ComputeTime = ComputeTime()  # noqa: RUF009

    def respond(self, response: InferResponse) -> None:
        if self.on_response:
            self.on_response(self, response)


class Scheduler(Protocol):
    """Called on the event loop, except for `close`, which blocks."""

    def submit(self, job: Job) -> None:
        """Raises ServerError, or sees to it that the job gets a final response."""

    def cancel(self, job: Job) -> None: ...

    def pending(self) -> int:
        """How many jobs wait for an instance."""

    def close(self) -> None: ...


class Batcher(Protocol):
    """Decides what runs together, and when. It has no clock, thread or lock of its own."""

    waiting: int  # Jobs added and not yet taken or removed.

    def add(self, job: Job, now_ns: int) -> None:
        """Raises ServerError to refuse the job."""

    def take(self, instance: int, now_ns: int) -> tuple[list[Job], int | None]:
        """A batch for an idle instance; or no jobs, and the time by which to ask again."""

    def executed(
        self, jobs: Sequence[Job], responses: Sequence[InferResponse], now_ns: int
    ) -> None: ...

    def remove(self, job: Job) -> bool:
        """Takes a job out of the queue, unless it is too late for that."""

    def expire(self, job: Job) -> bool:
        """Applies the timeout action. True if the job is now out of the queue, rejected."""
