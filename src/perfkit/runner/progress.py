"""How a job says where it is. The command line draws it; the library says nothing."""

from collections.abc import Callable
from dataclasses import dataclass

from perfkit.scenario.load import Stage


@dataclass(frozen=True)
class Update:
    doing: str
    fraction: float | None = None  # Of this step, where its length is known.
    detail: str = ""


Progress = Callable[[Update], None]


def silently(update: Update) -> None:
    pass


def spell_stage(stage: Stage) -> str:
    if stage.rate:
        level = f"{stage.rate.base:g} requests/s" if stage.rate.is_steady else "varying rate"
    else:
        level = f"concurrency {stage.concurrency}" if stage.concurrency else "replay"
    return f"batch {stage.batch_size}, {level}" if stage.batch_size else level
