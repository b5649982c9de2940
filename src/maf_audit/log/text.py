"""Reading the text files that people give us, as an editor or a shell saved them."""

import gzip
import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

_MARK = "\ufeff"
_GZIP = b"\x1f\x8b"


def as_text(
    file: io.BufferedReader | gzip.GzipFile, errors: str = "backslashreplace", newline: str | None = None
) -> io.TextIOWrapper:
    """UTF-8, with or without a byte-order mark, or UTF-16, which Windows PowerShell's `>` writes."""
    start = file.peek(4)[:4].lstrip(b"\0")  # a power cut leaves zeros, which are no sign of an encoding
    return io.TextIOWrapper(file, json.detect_encoding(start), errors, newline)


def read_text(path: Path, limit: int = -1, errors: str = "backslashreplace") -> str:
    """Up to `limit` characters, with LF line ends."""
    with path.open("rb") as file, as_text(file, errors) as text:
        return text.read(limit)


def read_lines(file: io.BufferedReader, limit: int) -> Iterator[bytes]:
    """The lines of a file that may be gzipped, in UTF-8. One of over `limit` characters comes in pieces."""
    unzipped = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    with as_text(unzipped, newline="\n") as text:
        yield from map(str.encode, iter(partial(text.readline, limit), ""))


def trimmed(line: bytes) -> bytes:
    """Without the space around it, or the mark that stands where two files were joined."""
    mark = _MARK.encode()
    return line.strip().removeprefix(mark).removesuffix(mark).strip()
