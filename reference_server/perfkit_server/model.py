"""One version of one model, ready to serve: checks requests, schedules them, shapes answers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perfkit_server import log
from perfkit_server.errors import ServerError, Status
from perfkit_server.faults import NoFault
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.request_checks import RequestRules, TensorRule, fits, reshaped
from perfkit_server.scheduling.job import Deliver, Job, Scheduler
from perfkit_server.scheduling.priority_queue import queue_full
from perfkit_server.statistics import Statistics
from perfkit_server.tensors import Tensor, shape_text

MAX_REQUESTS_IN_FLIGHT = 10_000  # For each model.


@dataclass
class MemoryBudget:
    """The input bytes that all models together may hold, queued or running."""

    limit_bytes: int
    used_bytes: int = 0


class Model:
    def __init__(
        self,
        config: ModelConfig,
        version: int,
        scheduler: Scheduler,
        statistics: Statistics,
        budget: MemoryBudget,
        fault: NoFault,
        labels: dict[str, list[str]],
    ) -> None:
        self.config, self.version, self.scheduler = config, version, scheduler
        self.statistics, self.fault, self.labels = statistics, fault, labels
        self.name: str = config.name
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.rules = RequestRules(config)
        self.jobs: set[Job] = set()  # Accepted, and not yet answered in full.
        self._budget = budget

    def submit(self, request: InferRequest, deliver: Deliver) -> Job:
        """Raises ServerError, or calls `deliver` later, until a response is final."""
        request.rows = self.rules.check(request)
        wanted = list(dict.fromkeys(request.outputs or self.rules.outputs))
        if log.is_verbose():
            log.prepared(request, self.version, self.rules.batched, wanted)
        byte_size = sum(len(tensor.data) for tensor in request.inputs.values())
        byte_size, budget = max(byte_size, request.message_bytes), self._budget
        # An idle model always takes a request, so that one full queue cannot starve the others.
        is_full = budget.used_bytes + byte_size > budget.limit_bytes and self.jobs
        if is_full or len(self.jobs) >= MAX_REQUESTS_IN_FLIGHT:
            raise queue_full(request)
        request.version, request.outputs = self.version, wanted
        self.reshape_inputs(request)
        job = Job(request, time.monotonic_ns(), self._respond, deliver, wanted, byte_size)
        self.statistics.in_flight += 1  # Before an instance can see the job.
        try:
            self.scheduler.submit(job)
        except ServerError:
            self.statistics.in_flight -= 1
            raise
        self.jobs.add(job)
        budget.used_bytes += byte_size
        return job

    def cancel(self, job: Job) -> None:
        if job in self.jobs:
            job.request.cancelled = True
            self.scheduler.cancel(job)

    def abandon(self, reason: str) -> None:
        """Ends every request in flight with an error."""
        for job in list(self.jobs):
            job.request.cancelled = True
            job.respond(InferResponse(error=ServerError(reason, Status.UNAVAILABLE)))

    def reshape_inputs(self, request: InferRequest) -> None:
        for name, tensor in request.inputs.items():
            rule = self.rules.inputs[name]
            if rule.reshape is not None:
                request.inputs[name] = reshaped(tensor, rule.dims, rule.reshape, rule.batched)

    def metadata(self, versions: Sequence[int]) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [str(version) for version in versions],
            "platform": self.config.platform or self.config.backend,
            "inputs": [_describe(name, rule) for name, rule in self.rules.inputs.items()],
            "outputs": [_describe(name, rule) for name, rule in self.rules.outputs.items()],
        }

    def _respond(self, job: Job, response: InferResponse) -> None:
        deliver = job.deliver
        if deliver is None:
            return
        if response.final:
            self._release(job)
        try:
            response.outputs = self._client_outputs(job, response.outputs)
        except ServerError as error:
            response = InferResponse(error=error, final=response.final)
        deliver(response)

    def _release(self, job: Job) -> None:
        self.jobs.discard(job)
        self.statistics.in_flight -= 1
        self._budget.used_bytes -= job.byte_size
        job.deliver = None
        if job.timer:
            job.timer.cancel()
        if self.decoupled:
            job.request.send = lambda response: None  # It led back to the job, making a cycle.

    def _client_outputs(self, job: Job, outputs: list[Tensor]) -> list[Tensor]:
        by_name = {tensor.name: tensor for tensor in outputs}
        return [self._reshape_output(by_name[name]) for name in job.wanted if name in by_name]

    def _reshape_output(self, tensor: Tensor) -> Tensor:
        """Otherwise outputs go as the model gave them, as in Triton, right or wrong."""
        rule = self.rules.outputs[tensor.name]
        if rule.reshape is None:
            return tensor
        if not fits((-1,) * rule.batched + rule.reshape, tensor.shape):
            raise ServerError(
                f"output '{tensor.name}' of model '{self.name}' has shape "
                f"{shape_text(tensor.shape)}, but its reshape is {shape_text(rule.reshape)}",
                Status.INTERNAL,
            )
        return reshaped(tensor, rule.reshape, rule.dims, rule.batched)


def _describe(name: str, rule: TensorRule) -> dict[str, Any]:
    return {"name": name, "datatype": rule.datatype, "shape": [-1] * rule.batched + [*rule.dims]}
