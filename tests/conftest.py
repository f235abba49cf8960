import os

import pytest


@pytest.fixture(autouse=True)
def _no_terminal_size(monkeypatch):
    """Importing readline sets these behind Python's back, and output would then wrap."""
    for name in ("COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)
        os.unsetenv(name)
