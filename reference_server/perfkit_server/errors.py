"""What can go wrong: a request that is refused, and a model or server that cannot start."""

from enum import Enum


class Status(Enum):
    """Named as the gRPC status code, valued (name, HTTP status) as Triton pairs them."""

    INVALID_ARGUMENT = ("INVALID_ARGUMENT", 400)
    NOT_FOUND = ("NOT_FOUND", 404)
    ALREADY_EXISTS = ("ALREADY_EXISTS", 400)
    RESOURCE_EXHAUSTED = ("RESOURCE_EXHAUSTED", 413)
    CANCELLED = ("CANCELLED", 400)
    INTERNAL = ("INTERNAL", 500)
    UNIMPLEMENTED = ("UNIMPLEMENTED", 501)
    UNAVAILABLE = ("UNAVAILABLE", 503)

    @property
    def http(self) -> int:
        return self.value[1]


class ServerError(Exception):
    """Ends one request. The client gets the message and the status."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.message = message
        self.status = status

    def __reduce__(self) -> tuple[type["ServerError"], tuple[str, Status]]:
        return ServerError, (self.message, self.status)


class LoadError(Exception):
    """A model, a repository or a flag cannot be used. The message gives the cause and the fix.

    A backend leaves out the model's name, which the repository puts in front.
    """
