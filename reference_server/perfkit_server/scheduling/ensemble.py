"""Runs an ensemble: each step starts as soon as its inputs exist."""

import asyncio
import dataclasses
import functools
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from perfkit_server.errors import ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.scheduling.job import Deliver, Job
from perfkit_server.statistics import ComputeTime, Statistics
from perfkit_server.tensors import Tensor

# Sends a step's request to its model; returns the job, and a way to cancel it.
Submit = Callable[[InferRequest, Deliver], tuple[Job, Callable[[], None]]]


@dataclass(frozen=True, eq=False)
class Step:
    model: str
    version: int
    inputs: dict[str, str]  # The model's name for a tensor, and the ensemble's.
    outputs: dict[str, str]
    decoupled: bool


def steps_of(config: ModelConfig, decoupled_models: Collection[str] = ()) -> list[Step]:
    return [
        Step(
            step.model_name,
            step.model_version or -1,
            dict(step.input_map),
            dict(step.output_map),
            step.model_name in decoupled_models,
        )
        for step in config.ensemble_scheduling.step
    ]


def steps_needed(steps: Sequence[Step], outputs: Collection[str]) -> list[Step]:
    wanted, needed = set(outputs), set[Step]()
    while fresh := [s for s in steps if s not in needed and wanted & set(s.outputs.values())]:
        needed.update(fresh)
        wanted.update(name for step in fresh for name in step.inputs.values())
    return [step for step in steps if step in needed]


class EnsembleScheduler:
    def __init__(
        self, config: ModelConfig, steps: list[Step], statistics: Statistics, submit: Submit
    ) -> None:
        self.name: str = config.name
        self.input_names = [each.name for each in config.input]
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.statistics, self.submit_step = statistics, submit
        self.runs: dict[Job, _Run] = {}
        self._steps = steps
        self._all_outputs = [each.name for each in config.output]
        self._steps_for_all = steps_needed(steps, self._all_outputs)

    def submit(self, job: Job) -> None:
        wants_all = len(job.wanted) == len(self._all_outputs)
        steps = self._steps_for_all if wants_all else steps_needed(self._steps, job.wanted)
        self.runs[job] = _Run(self, job, steps)
        asyncio.get_running_loop().call_soon(self.runs[job].start)

    def cancel(self, job: Job) -> None:
        if run := self.runs.get(job):
            run.fail(ServerError("Request cancelled", Status.CANCELLED), "CANCELED")

    def pending(self) -> int:
        return 0

    def close(self) -> None:
        pass


class _Scope:
    """The tensors of one pass. Each response of a decoupled step starts a pass of its own."""

    def __init__(self, tensors: ChainMap[str, Tensor | None]) -> None:
        self.tensors = tensors  # None stands for an optional input that was left out.
        self.children: list[_Scope] = []
        self.started: set[Step] = set()
        self.answered = False

    def completes(self, names: Collection[str]) -> bool:
        """Whether all these tensors exist, and would not without this pass."""
        own = self.tensors.maps[0]
        is_new = len(self.tensors.maps) == 1 or any(name in own for name in names)
        return is_new and all(name in self.tensors for name in names)


class _Run:
    def __init__(self, ensemble: EnsembleScheduler, job: Job, steps: list[Step]) -> None:
        self._ensemble, self._job, self._steps = ensemble, job, steps
        self._running: dict[InferRequest, tuple[Job, Callable[[], None]]] = {}
        self._outputs: list[Tensor] | None = None
        self._compute = ComputeTime()
        self._ended = False

    def start(self) -> None:
        inputs = self._job.request.inputs
        self._advance(_Scope(ChainMap({n: inputs.get(n) for n in self._ensemble.input_names})))
        self._end_if_idle()

    def fail(self, error: ServerError, reason: str = "OTHER") -> None:
        if self._end():
            self._ensemble.statistics.count_failure(reason, self._elapsed_ns())
            message = f"in ensemble '{self._ensemble.name}', {error.message}"
            self._job.respond(InferResponse(error=ServerError(message, error.status)))
            for _, cancel in list(self._running.values()):
                cancel()

    def _advance(self, scope: _Scope) -> None:
        for step in self._steps:
            if (
                not self._ended
                and step not in scope.started
                and scope.completes(step.inputs.values())
            ):
                scope.started.add(step)
                self._start_step(scope, step)
        if not self._ended and not scope.answered and scope.completes(self._job.wanted):
            scope.answered = True
            self._outputs = [t for name in self._job.wanted if (t := scope.tensors[name])]
            if self._ensemble.decoupled:
                self._job.respond(InferResponse(self._outputs, final=False))
        for child in scope.children:
            self._advance(child)

    def _start_step(self, scope: _Scope, step: Step) -> None:
        inputs = {
            own: dataclasses.replace(tensor, name=own)
            for own, shared in step.inputs.items()
            if (tensor := scope.tensors[shared])
        }
        request = dataclasses.replace(
            self._job.request,
            model=step.model,
            version=step.version,
            inputs=inputs,
            outputs=list(step.outputs),
            message_bytes=0,
        )
        deliver = functools.partial(self._on_step_response, scope, step, request)
        try:
            self._running[request] = self._ensemble.submit_step(request, deliver)
        except ServerError as error:
            self.fail(error)

    def _on_step_response(
        self, scope: _Scope, step: Step, request: InferRequest, response: InferResponse
    ) -> None:
        if response.final:
            step_job, _ = self._running.pop(request)
            self._compute = ComputeTime(
                *map(sum, zip(self._compute, step_job.compute, strict=True))
            )
        if response.error:
            self.fail(response.error)
        elif response.outputs:
            if step.decoupled:
                scope.children.append(_Scope(scope.tensors.new_child()))
                scope = scope.children[-1]
            for tensor in response.outputs:
                name = step.outputs[tensor.name]
                scope.tensors[name] = dataclasses.replace(tensor, name=name)
            self._advance(scope)
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if self._running:
            return
        ensemble, job = self._ensemble, self._job
        if self._outputs is None and not ensemble.decoupled:
            message = "a step left out an output, so not every ensemble output could be made"
            self.fail(ServerError(message, Status.INTERNAL))
        elif self._end():
            job.compute = self._compute
            ensemble.statistics.count_execution(job.request.rows, job.compute)
            ensemble.statistics.count_success(job.request.rows, self._elapsed_ns(), 0, job.compute)
            job.respond(InferResponse([] if ensemble.decoupled else self._outputs or []))

    def _end(self) -> bool:
        """True the first time only."""
        self._ended = True
        return self._ensemble.runs.pop(self._job, None) is not None

    def _elapsed_ns(self) -> int:
        return time.monotonic_ns() - self._job.arrived_ns
