"""Files that are slow to make (engines, benchmark models), kept between runs of the server."""

import os
import tempfile
from pathlib import Path

from perfkit_server.errors import LoadError


def cache_folder(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "perfkit", name)


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """No reader sees part of the file, even if this process dies or another writes it too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(data)
            partial.replace(path)
    except OSError as error:
        raise LoadError(
            f"{path.parent} cannot be written ({error.strerror}). "
            "Make room there, or set XDG_CACHE_HOME to another folder."
        ) from error
