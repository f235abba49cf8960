"""The sequence batcher: a sequence keeps one slot of one instance, and runs in order."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfkit_server.backends.base import ModelSource
from perfkit_server.errors import ServerError
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.samples import zero_tensor
from perfkit_server.scheduling.batching_rules import Batch, BatchingRules, ShapeKeys
from perfkit_server.scheduling.job import Job
from perfkit_server.scheduling.sequence_inputs import SequenceInputs
from perfkit_server.tensors import Tensor


@dataclass(eq=False)
class _Sequence:
    id: int | str
    jobs: deque[Job] = field(default_factory=deque)
    state: dict[str, Tensor] = field(default_factory=dict)
    running: bool = False
    last_active_ns: int = 0


class SequenceBatcher:
    def __init__(self, source: ModelSource, instances: int) -> None:
        config, batching = source.config, source.config.sequence_batching
        self._model: str = config.name
        self._inputs = SequenceInputs(source)
        self._shape_keys = ShapeKeys(config)
        self._idle_ns: int = batching.max_sequence_idle_microseconds * 1000
        self._slot_count: int = max(1, config.max_batch_size)
        self._oldest = None
        if batching.HasField("oldest"):
            self._oldest = BatchingRules.of(config.max_batch_size, batching.oldest)
            self._slot_count = batching.oldest.max_candidate_sequences or self._slot_count
        self._direct_delay_ns: int = batching.direct.max_queue_delay_microseconds * 1000
        self._direct_minimum: float = batching.direct.minimum_slot_utilization * self._slot_count
        self._slots: list[dict[int, _Sequence]] = [{} for _ in range(instances)]
        self._backlog: deque[_Sequence] = deque()
        self._open: dict[int | str, _Sequence] = {}  # Those whose last request has not come.
        self._sequence_of: dict[Job, _Sequence] = {}
        self.waiting = 0

    def add(self, job: Job, now_ns: int) -> None:
        request = job.request
        self._free_slots(now_ns)
        self._check(request)
        sequence = self._open.get(request.sequence_id)
        if sequence is None:
            sequence = self._open[request.sequence_id] = _Sequence(request.sequence_id)
            self._backlog.append(sequence)
        if request.sequence_end:
            del self._open[request.sequence_id]
        sequence.jobs.append(job)
        self._sequence_of[job] = sequence
        self.waiting += 1
        self._fill_slots()

    def take(self, instance: int, now_ns: int) -> tuple[list[Job], int | None]:
        self._free_slots(now_ns)
        slots = self._slots[instance]
        heads = {self._next_job(each): slot for slot, each in slots.items() if each.jobs}
        jobs, retry_ns = self._choose(sorted(heads, key=lambda job: job.arrived_ns), now_ns)
        if not jobs:
            times = [] if retry_ns is None else [retry_ns]
            if self._backlog:  # A sequence that falls idle gives up its slot.
                times += [s.last_active_ns + self._idle_ns for s in slots.values() if not s.jobs]
            return [], min(times, default=None)
        for job in jobs:
            self._start(job)
        if self._oldest:
            return jobs, None
        # A model may keep its state by position in the batch, so empty slots are padded.
        by_slot = {heads[job]: job for job in jobs}
        return [
            by_slot.get(slot) or self._filler(jobs[0]) for slot in range(max(by_slot) + 1)
        ], None

    def executed(
        self, jobs: Sequence[Job], responses: Sequence[InferResponse], now_ns: int
    ) -> None:
        for position, job in enumerate(jobs):
            sequence = self._sequence_of.pop(job, None)
            if sequence is None:
                continue
            sequence.running, sequence.last_active_ns = False, now_ns
            for tensor in responses[position].outputs if responses else ():
                if name := self._inputs.state_input_of.get(tensor.name):
                    sequence.state[name] = dataclasses.replace(tensor, name=name)
        self._free_slots(now_ns)

    def remove(self, job: Job) -> bool:
        return False  # The requests behind it rely on its step.

    def expire(self, job: Job) -> bool:
        return False

    def _check(self, request: InferRequest) -> None:
        if request.rows > 1:
            raise ServerError(
                f"inference request to model '{self._model}' must specify batch-size 1 due to "
                "requirements of sequence batcher"
            )
        if not request.sequence_id:
            raise ServerError(
                f"inference request to model '{self._model}' must specify a non-zero or "
                "non-empty correlation ID"
            )
        self._inputs.check_id(request)
        if not request.sequence_start and request.sequence_id not in self._open:
            raise ServerError(
                f"inference request for sequence {request.sequence_id} to model '{self._model}' "
                "must specify the START flag on the first request of the sequence"
            )

    def _free_slots(self, now_ns: int) -> None:
        """Releases the sequences that have ended or fallen idle."""
        for slots in self._slots:
            for slot, sequence in list(slots.items()):
                if sequence.jobs or sequence.running:
                    continue
                if self._open.get(sequence.id) is not sequence:
                    del slots[slot]
                elif now_ns >= sequence.last_active_ns + self._idle_ns:
                    del slots[slot], self._open[sequence.id]
        self._fill_slots()

    def _fill_slots(self) -> None:
        while self._backlog and len(slots := min(self._slots, key=len)) < self._slot_count:
            lowest = next(slot for slot in range(self._slot_count) if slot not in slots)
            slots[lowest] = self._backlog.popleft()

    def _next_job(self, sequence: _Sequence) -> Job:
        """Its state is known only now, and its shape decides what the job can be batched with."""
        job = sequence.jobs[0]
        if job.shape_key is None:
            if job.request.sequence_start:
                sequence.state = dict(self._inputs.initial_state)
            job.request.inputs |= sequence.state
            job.shape_key = self._shape_keys.of(job.request)
        return job

    def _choose(self, heads: list[Job], now_ns: int) -> tuple[list[Job], int | None]:
        if not heads:
            return [], None
        if self._oldest:
            choice = self._oldest.choose(Batch(), heads, now_ns)
            return choice.jobs, choice.retry_ns
        jobs = [job for job in heads if job.shape_key == heads[0].shape_key]
        due_ns = jobs[0].arrived_ns + self._direct_delay_ns
        if len(jobs) < self._direct_minimum and now_ns < due_ns:
            return [], due_ns
        return jobs, None

    def _start(self, job: Job) -> None:
        sequence, request = self._sequence_of[job], job.request
        sequence.jobs.popleft()
        sequence.running = True
        self.waiting -= 1
        request.inputs |= self._inputs.controls(request, ready=True)
        request.outputs = list(dict.fromkeys([*request.outputs, *self._inputs.state_input_of]))

    def _filler(self, like: Job) -> Job:
        inputs = {
            name: zero_tensor(name, tensor.datatype, tensor.shape)
            for name, tensor in like.request.inputs.items()
        }
        request = InferRequest(self._model, inputs, version=like.request.version)
        request.inputs |= self._inputs.controls(request, ready=False)
        return Job(request, like.arrived_ns)
