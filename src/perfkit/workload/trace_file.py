"""Reads a trace, CSV or JSON Lines, as people save it: a row at a time, gzipped or not."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from perfkit.errors import InputError
from perfkit.scenario.fields import plain_key
from perfkit.tensors import Shape
from perfkit.textfiles import read_text, sniff_encoding, unreadable
from perfkit.units import NS_PER_MS, NS_PER_S, parse_duration_ns, parse_number, parse_whole

NS_PER_TIME_UNIT = {
    **dict.fromkeys(("time", "time_s", "timestamp"), NS_PER_S),
    "time_ms": NS_PER_MS,
    "time_us": 1_000,
    "time_ns": 1,
}

_JSON_START = re.compile(r"\s*(?:(?:#|//).*\s+)*\[?\s*\{")
_SNIFF_BYTES = 64 * 1024
_MOST_TITLE_LINES = 20
_LATEST_NS = 2**62
_MAX_GAPS_BYTES = 64 * 1024**2
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Row = dict[str, Any]  # Without its empty cells.


def rows_of(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row, with its line number."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            encoding = sniff_encoding(file.read(_SNIFF_BYTES))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, newline="")
            is_json = bool(_JSON_START.match(text.read(_SNIFF_BYTES)))
            text.seek(0)
            yield from _json_rows(text, path) if is_json else _csv_rows(text, path)
    except (UnicodeDecodeError, csv.Error, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}: not a whole text file ({error}). Save it as UTF-8 CSV."
        ) from None
    except OSError as error:
        raise unreadable(path, error) from error


def read_gaps_ns(path: Path) -> list[int]:
    """A gap a line: microseconds, or a duration with its unit. A title may stand above them."""
    lines = enumerate(read_text(path, _MAX_GAPS_BYTES).split("\n"), 1)
    cells = [(number, cell) for number, line in lines if (cell := line.strip().strip('",; \t'))]
    if cells and not any(map(str.isdigit, cells[0][1])):
        del cells[0]
    gaps_ns = []
    for line_number, cell in cells:
        try:
            gaps_ns.append(parse_time_ns(cell, NS_PER_TIME_UNIT["time_us"]))
            if gaps_ns[-1] < 0 or ":" in cell:
                raise ValueError(f"{cell!r} is not a gap")
        except ValueError as error:
            raise InputError(
                f"{path}:{line_number}: {error}. Put one gap on each line, in microseconds."
            ) from None
    if not 0 < sum(gaps_ns) < _LATEST_NS:
        raise InputError(f"{path}: its gaps add up to no usable time. Check the file.")
    return gaps_ns


def _json_rows(text: IO[str], path: Path) -> Iterator[tuple[int, Row]]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Row:
        _require_no_repeats([key for key, _ in pairs], f"{path}:{line_number}")
        return {key.strip(): value for key, value in pairs if value not in (None, "")}

    for line_number, line in enumerate(text, 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                row = json.loads(line, object_pairs_hook=without_repeats)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise InputError(
                    f"{path}:{line_number}: not a JSON object. Put one on each line, in no array."
                )
            yield line_number, row


def _csv_rows(text: IO[str], path: Path) -> Iterator[tuple[int, Row]]:
    header_line, delimiter, columns = _find_header(text, path)
    _require_no_repeats([name for name in columns if name], f"{path}:{header_line}")
    time_column = next(name for name in columns if plain_key(name) in NS_PER_TIME_UNIT)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        row = {
            n: c.strip()
            for n, c in itertools.zip_longest(columns, cells, fillvalue="")
            if c.strip()
        }
        if "" in row:
            raise InputError(
                f"{path}:{header_line + reader.line_num}: {row['']!r} is under no column. "
                "Write shapes as 8x128, or put them in quotes."
            )
        if delimiter == ";" and time_column in row:  # Semicolons go with decimal commas.
            row[time_column] = re.sub(r"\.(?=.*,)", "", row[time_column]).replace(",", ".")
        if row:
            yield header_line + reader.line_num, row


def _find_header(text: IO[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names a time column. Titles may stand above it."""
    for line_number, line in enumerate(itertools.islice(text, _MOST_TITLE_LINES), 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(plain_key(cell) in NS_PER_TIME_UNIT for cell in cells):
                return line_number, delimiter, [cell.strip() for cell in cells]
    raise InputError(
        f"{path}: no header names the time column. Call it `time` (seconds or ISO 8601), "
        "`time_ms`, `time_us` or `time_ns`."
    )


def _require_no_repeats(names: list[str], place: str) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{place}: {repeated!r} is given twice. Remove one.")


def parse_time_ns(cell: Any, ns_per_unit: int) -> int:
    """A number in the column's unit, a duration with its own, or a date. Raises ValueError."""
    if isinstance(cell, str) and ":" in cell:
        try:
            moment = datetime.fromisoformat(cell if cell[4:5] == "-" else f"1970-01-01T{cell}")
        except ValueError:
            raise ValueError(f"{cell!r} is not ISO 8601, as in 2026-01-31T09:30:00.250") from None
        since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
        return round(since_epoch.total_seconds() * 1e6) * 1_000
    with contextlib.suppress(ValueError):
        if isinstance(cell, str) and cell[-1].isalpha():
            return parse_duration_ns(cell)
    time_ns = round((int(cell) if str(cell).isdigit() else parse_number(cell)) * ns_per_unit)
    if abs(time_ns) > _LATEST_NS:
        raise ValueError(f"{cell} is too large for this unit. Name the column time_ms or time_us")
    return time_ns


def parse_shape(cell: Any) -> Shape:
    """From [8, 128], 8x128 or 8 128. Raises ValueError."""
    sizes = (
        cell if isinstance(cell, list) else re.split(r"[\s,;xX\u00d7*]+", str(cell).strip("[]() "))
    )
    try:
        shape = tuple(parse_whole(size) for size in sizes if size != "")
    except ValueError:
        shape = ()
    if not shape or min(shape) < 0:
        raise ValueError(f"{cell!r} is not a shape. Write it as 8x128")
    return shape
