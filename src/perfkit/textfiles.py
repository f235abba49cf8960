"""Text as people save it and as servers send it: any usual encoding in, harmless text out."""

import codecs
import re
import sys
from pathlib import Path

from perfkit.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Control characters but tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sniff_encoding(head: bytes) -> str:
    """The encoding of a file that starts with `head` (a few kilobytes are enough)."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: mostly ASCII text has a zero in every other byte.
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if odd_zeros > len(head) // 4 and even_zeros * 8 < odd_zeros:
        return "utf-16-le"
    if even_zeros > len(head) // 4 and odd_zeros * 8 < even_zeros:
        return "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def read_text(path: Path, limit_bytes: int) -> str:
    """A whole text file, with "\\n" line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit_bytes + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(raw) > limit_bytes:
        raise InputError(
            f"{path}: larger than {limit_bytes:,} bytes, the limit for this kind of file. "
            "Check that it is the right file."
        )
    encoding = sniff_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not {encoding} text. Save the file as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be read ({error.strerror or error}). Check the path.")


def printable(text: str) -> str:
    """`text` with everything that could steer a terminal spelt out as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def file_stem(name: str, gap: str) -> str:
    """What of `name` can name a file, if anything, with `gap` in place of the rest."""
    encoding = sys.getfilesystemencoding()  # Under some locales, not every letter can.
    spellable = name.encode(encoding, errors="replace").decode(encoding)
    return re.sub(r"[^\w.-]+", gap, spellable).strip(f".-{gap}")[:60]
