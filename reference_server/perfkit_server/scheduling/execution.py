"""One batch, from the batcher to its responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfkit_server.backends.base import Stopwatch
from perfkit_server.errors import ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.scheduling.job import Job
from perfkit_server.statistics import ComputeTime


@dataclass(slots=True)
class Execution:
    ticket: int  # Its place in scheduling order.
    jobs: list[Job]
    watch: Stopwatch
    requests: list[InferRequest]  # The jobs', and any that a fault has added.
    has_begun: bool = False  # A remote instance has the requests, and owes their responses.
    # Stays empty when a decoupled model has taken the requests.
    responses: list[InferResponse] = field(default_factory=list)
    compute: ComputeTime = ComputeTime()  # noqa: RUF009


def responses_of(
    requests: Sequence[InferRequest], run: Callable[..., list[InferResponse]], *arguments: object
) -> list[InferResponse]:
    """Whatever a runtime raises becomes the error of each request in the batch."""
    try:
        return run(*arguments)
    except ServerError as error:
        return fail_all(requests, ServerError(error.message, error.status))
    except Exception as error:
        return fail_all(requests, ServerError(f"{type(error).__name__}: {error}", Status.INTERNAL))


def fail_all(requests: Sequence[InferRequest], error: ServerError) -> list[InferResponse]:
    return [InferResponse(error=error) for _ in requests]
