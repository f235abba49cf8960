"""What `worker` and `run --workers` refuse before they need Locust."""

import sys

import pytest
from click.testing import CliRunner

from perfkit.cli import run, worker
from perfkit.errors import InputError


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        (run, "mixed_shapes --listen 127.0.0.1:5557", "Add --workers N"),
        (run, "mixed_shapes --workers 2 --processes 2", "do not go together"),
        (run, "mixed_shapes --workers 2 --listen :5557", "--listen: ':5557' is not HOST:PORT"),
        (run, "mixed_shapes --workers 2", "--workers needs Locust.*`locust` extra"),
        (worker, "--master tcp://127.0.0.1:5557", "with no scheme"),
        (worker, "--master 127.0.0.1:0", "0 is not a port"),
        (worker, "", "`perfkit worker` needs Locust.*`locust` extra"),
    ],
)
def test_the_refusal_says_what_to_do(command, words, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "locust", None)  # As if it were not installed.
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(command.command, words, catch_exceptions=False)
