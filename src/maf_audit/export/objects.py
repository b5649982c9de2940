"""Named objects under a folder or an `s3://bucket/prefix`."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from maf_audit.evidence.errors import MafAuditError, needs_extra


class Objects(Protocol):
    """Names are relative, with `/` between their parts. Failures are `OSError` or `MafAuditError`."""

    name: str

    def names(self) -> Iterator[str]:
        """Every object, at any depth. If the location is itself an object, that one alone."""

    def open(self, name: str) -> io.BufferedReader:
        """A stream of the object's bytes. Raises FileNotFoundError if there is none."""

    def write(self, name: str, data: bytes) -> None:
        """Store or replace an object, durably, and either whole or not at all."""


def is_s3(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).lower().startswith("s3://")


def open_objects(location: str | os.PathLike[str]) -> Objects:
    location = os.fspath(location).strip()
    if is_s3(location):
        return _Bucket(location)
    if "://" in location or not location:
        raise MafAuditError("Expected a folder or s3://BUCKET/PREFIX.")  # a URL may hold a password
    return _Folder(Path(location).expanduser())


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def names(self) -> Iterator[str]:
        """Hidden files are left out: they are a file manager's, or half written."""
        if self._path.is_file():
            yield self._path.name
            return
        if not self._path.is_dir():
            raise MafAuditError(f"There is no folder or file at {self.name}")
        for folder, folders, files in os.walk(self._path, onerror=_raise):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(files):
                if not name.startswith(".") and Path(folder, name).is_file():
                    yield Path(folder, name).relative_to(self._path).as_posix()

    def open(self, name: str) -> io.BufferedReader:
        return (self._path if self._path.is_file() else self._path / name).open("rb")

    def write(self, name: str, data: bytes) -> None:
        write_file(self._path / name, data)


def _raise(error: OSError) -> None:
    raise error


class _Bucket:
    def __init__(self, url: str) -> None:
        bucket, _, prefix = url[len("s3://") :].partition("/")
        if not bucket or "@" in bucket or ":" in bucket:
            raise MafAuditError(
                "Expected s3://BUCKET/PREFIX. Credentials go in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and another server's address in AWS_ENDPOINT_URL."
            )
        with needs_extra("s3"):
            from obstore.store import S3Store
        self.name = url
        self._prefix = prefix.strip("/")
        self._is_object = False
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
        with _errors(url):
            self._store = S3Store(
                bucket,
                # The AWS SDKs take an http:// endpoint at its word; obstore wants to be told twice.
                client_options={"allow_http": True} if endpoint.startswith("http://") else None,
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
            )

    def names(self) -> Iterator[str]:
        found = False
        with _errors(self.name):
            for page in self._store.list(self._prefix or None):
                for item in page:
                    found = True
                    if item["size"]:  # consoles make an empty object for each "folder"
                        yield item["path"].removeprefix(self._prefix).lstrip("/")
            if found or not self._prefix:
                return
            try:
                self._store.head(self._prefix)
            except FileNotFoundError:
                return
        self._is_object = True
        yield self._prefix.rpartition("/")[2]

    def open(self, name: str) -> io.BufferedReader:
        key = self._key(name)
        with _errors(self.name):
            size = self._store.head(key)["size"]
        return io.BufferedReader(_Download(self._store, key, size, self.name), _Download.CHUNK)

    def write(self, name: str, data: bytes) -> None:
        with _errors(self.name):
            self._store.put(self._key(name), data)

    def _key(self, name: str) -> str:
        return self._prefix if self._is_object else f"{self._prefix}/{name}".lstrip("/")


class _Download(io.RawIOBase):
    """Reads by range, since one request for a large object would time out while its reader works."""

    CHUNK = 8 * 2**20

    def __init__(self, store: Any, key: str, size: int, name: str) -> None:
        self._store, self._key, self._size, self._name = store, key, size, name
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._offset)
        if length:
            with _errors(self._name):
                chunk = self._store.get_range(self._key, start=self._offset, length=length)
            length = len(chunk)
            buffer[:length] = memoryview(chunk)
            self._offset += length
        return length


@contextmanager
def _errors(name: str) -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, ValueError) as error:
        raise MafAuditError(f"{name}: {_summary(error)}") from None
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{name}: {_summary(error)}") from None


def _summary(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
