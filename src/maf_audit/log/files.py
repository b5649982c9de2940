"""Making files and folders. Each has its mode from the start, since whoever once opens a file can read on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import BinaryIO


class Readers(IntEnum):
    """Who may read what is made, as the mode of a folder. The umask may narrow it."""

    OWNER = 0o700
    GROUP = 0o750
    ANYONE = 0o777


def make_folder(folder: Path, readers: Readers = Readers.OWNER) -> None:
    """Make `folder` and those above it, where they are missing. Those that exist keep their modes."""
    missing = [each for each in folder.parents if not each.exists()]
    for each in [*reversed(missing), folder]:
        each.mkdir(readers, exist_ok=True)


def write_file(path: Path, data: bytes, readers: Readers = Readers.OWNER) -> None:
    with replacing(path, readers) as file:
        file.write(data)


@contextmanager
def replacing(path: Path, readers: Readers = Readers.OWNER) -> Iterator[BinaryIO]:
    """Write or replace a file, whole or not at all."""
    make_folder(path.parent, readers)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=readers & 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable."""
    if os.name == "posix":  # Windows cannot open a folder, and journals the new name itself
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
