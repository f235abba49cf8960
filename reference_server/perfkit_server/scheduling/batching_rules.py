"""Triton's rules for choosing a batch from the front of a queue."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perfkit_server.inference import InferRequest
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.scheduling.job import Job


class ShapeKeys:
    """Requests may share a batch when they have the same inputs, in the same shapes."""

    def __init__(self, config: ModelConfig) -> None:
        self._ragged = {each.name for each in config.input if each.allow_ragged_batch}
        self._by_value = {each.name for each in config.input if each.is_shape_tensor}

    def of(self, request: InferRequest) -> Hashable:
        key: list[tuple[str, Hashable]] = []
        for name, tensor in request.inputs.items():
            if name in self._by_value:
                key.append((name, bytes(tensor.data)))
            else:
                key.append((name, None if name in self._ragged else tensor.shape[1:]))
        return frozenset(key)


@dataclass(slots=True)
class Batch:
    jobs: list[Job] = field(default_factory=list)
    rows: int = 0
    closed: bool = False  # It takes no more requests from the queue.
    saturated: bool = False  # It was closed by a different shape, and is never merged.

    def extend(self, jobs: list[Job]) -> None:
        self.jobs += jobs
        self.rows += sum(job.request.rows for job in jobs)


class Choice(NamedTuple):
    jobs: list[Job]  # A prefix of the queue, to add to the batch now.
    closed: bool = False
    saturated: bool = False
    retry_ns: int | None = None  # When the delay ends, if the prefix waits for it.


@dataclass(frozen=True, slots=True)
class BatchingRules:
    max_rows: int = 0  # With 0, every request runs alone.
    preferred: frozenset[int] = frozenset()
    delay_ns: int = 0

    @classmethod
    def of(cls, max_batch_size: int, batching: Any) -> "BatchingRules":
        """`batching` is a config's dynamic_batching, or its sequence_batching.oldest."""
        preferred = frozenset(batching.preferred_batch_size or [max_batch_size])
        return cls(max_batch_size, preferred, batching.max_queue_delay_microseconds * 1000)

    def choose(self, batch: Batch, queue: Iterable[Job], now_ns: int) -> Choice:
        """What joins `batch`, which is either empty or handed over but still open."""
        largest = max(self.preferred, default=0)
        first = batch.jobs[0] if batch.jobs else None
        prefix: list[Job] = []
        rows, best = batch.rows, 0  # `best` is the length of the prefix to prefer.
        closed = saturated = blocked = False
        for job in queue:
            total = rows + job.request.rows
            if first is None:
                first = job
            else:
                if total > largest and not best:
                    best, closed = len(prefix), True
                saturated = total <= self.max_rows and job.shape_key != first.shape_key
                blocked = saturated or total > self.max_rows
                if blocked:
                    break
            prefix.append(job)
            rows = total
            if rows in self.preferred:
                best = len(prefix)
        if not prefix:
            return Choice([], closed or blocked, saturated)

        due_ns = min(job.arrived_ns for job in prefix) + self.delay_ns
        delay_is_over = self.delay_ns > 0 and now_ns >= due_ns
        if best and not delay_is_over:
            return Choice(prefix[:best], closed or saturated or not self.delay_ns, saturated)
        if blocked or rows >= largest:
            return Choice(prefix, True, saturated)
        # A batch that has already waited for its own delay does not make newcomers wait.
        if delay_is_over or not self.delay_ns or (batch.jobs and batch.rows not in self.preferred):
            return Choice(prefix, closed)
        return Choice([], retry_ns=due_ns)
