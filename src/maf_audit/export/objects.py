"""Named objects in a folder, or under a prefix in S3, Azure Blob Storage or Google Cloud Storage."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from maf_audit.evidence.errors import MafAuditError, needs_extra
from maf_audit.log.files import Readers, make_folder, sync_folder, write_file

T = TypeVar("T")


class _Cloud(NamedTuple):
    extra: str
    store: str
    """The class in obstore."""
    endpoint_settings: tuple[str, ...]
    usage: str


_CLOUDS = {
    "s3": _Cloud(
        "s3",
        "S3Store",
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "s3://BUCKET/PREFIX. Credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
        "and another server's address in AWS_ENDPOINT_URL.",
    ),
    "az": _Cloud(
        "azure",
        "AzureStore",
        ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "az://CONTAINER/PREFIX. The account goes in AZURE_STORAGE_ACCOUNT_NAME, "
        "and a key or signature in AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN.",
    ),
    "gs": _Cloud(
        "gcs",
        "GCSStore",
        ("GOOGLE_BASE_URL",),
        "gs://BUCKET/PREFIX. GOOGLE_APPLICATION_CREDENTIALS names a file of credentials.",
    ),
}
# Taken for a folder, `s3:/audit` would keep on this machine what its user believes to be in a bucket.
_MISTYPED_URL = re.compile(rf"(?:{'|'.join(_CLOUDS)}|file)(?::(?!///)|//)", re.IGNORECASE)
_LASTING_ERRORS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG}
# obstore has one class for most failures, and tells the status only in its text.
_LASTING_ANSWER = re.compile(
    r"status code: (?!408|429|400 .*(?:RequestTimeout|OperationTimedOut))(?:[34]\d\d|501|505)"
    r"|redirect without LOCATION|ETag Header missing",
    re.DOTALL,
)


class StorageError(MafAuditError):
    def __init__(self, message: str, *, transient: bool) -> None:
        super().__init__(message)
        self.transient = transient


class NameTaken(StorageError):
    """It is transient for `ship`, which takes another name."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=True)


class Objects(Protocol):
    """Names are relative, with `/` between their parts. Failures are `OSError` or `MafAuditError`."""

    name: str
    address: str
    """The place in full: one name may mean two, from another folder or with other settings."""

    def names(self) -> Iterator[str]:
        """Every object, at any depth. If the location is itself an object, that one alone."""

    def open(self, name: str) -> io.BufferedReader:
        """A stream of the object's bytes. Raises FileNotFoundError if there is none."""

    def lacks(self, name: str) -> bool:
        """Whether that object is gone or, if `name` is empty, there is none. False if we may not look."""

    def create(self, name: str, data: bytes, *, public: bool = False) -> None:
        """Store a new object, whole and durably. It replaces none. Every failure is a `StorageError`."""


def is_bucket(location: str) -> bool:
    scheme, is_url, _ = location.partition("://")
    return bool(is_url) and scheme.lower() in _CLOUDS


def local_path(location: str) -> Path | None:
    """The path that `location` is, or that a `file:///` URL names."""
    if location.lower().startswith("file:///"):
        from urllib.request import url2pathname  # not above: it loads an HTTP client

        return Path(url2pathname(location[len("file://") :]))
    if location and "://" not in location:
        return Path(location).expanduser()
    return None


def open_objects(location: str | os.PathLike[str]) -> Objects:
    location = os.fspath(location).strip()
    if is_bucket(location):
        return _Bucket(location)
    path = local_path(location)
    if path and not _MISTYPED_URL.match(location):
        return _Folder(path)
    # The location is not repeated, as a URL may hold a password.
    raise MafAuditError("Expected a folder, s3://BUCKET/PREFIX, az://CONTAINER/PREFIX or gs://BUCKET/PREFIX.")


class _Folder:
    def __init__(self, path: Path) -> None:
        self.name, self.address = str(path), str(path.resolve())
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

    def lacks(self, name: str) -> bool:
        try:
            if name:
                (self._path / name).stat()
                return False
            self._path.stat()
            return next(self.names(), None) is None
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def create(self, name: str, data: bytes, *, public: bool = False) -> None:
        path = self._path / name
        try:
            changed = [folder.parent for folder in (path, *path.parents) if not folder.exists()]
            if not changed:
                raise NameTaken(f"{path} exists already")
            make_folder(self._path, Readers.ANYONE if public else Readers.OWNER)
            write_file(path, data, Readers.ANYONE if public else self._readers())
            for folder in changed:  # or a power cut could keep the cursor, and lose the file's name
                sync_folder(folder)
        except OSError as error:
            message = f"Cannot write to the folder {self.name}: {error.strerror}"
            raise StorageError(message, transient=error.errno not in _LASTING_ERRORS) from None

    def _readers(self) -> Readers:
        """The set-group-ID bit is how an operator gives a folder, and all that will be in it, to a group."""
        if self._path.stat().st_mode & stat.S_ISGID:
            return Readers.GROUP
        return Readers.OWNER


def _raise(error: OSError) -> None:
    raise error


class _Bucket:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme, (bucket, _, prefix) = scheme.lower(), rest.partition("/")
        cloud = _CLOUDS[scheme]
        account = ""
        if scheme == "az":
            account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
        if not bucket or re.search("[@:?]", bucket) or (scheme == "az" and ("?" in prefix or not account)):
            raise MafAuditError(f"Expected {cloud.usage}")
        with needs_extra(cloud.extra):
            from obstore import store
        endpoint = next(filter(None, map(os.environ.get, cloud.endpoint_settings)), "")
        self._prefix, self._is_object = prefix.strip("/"), False
        self.name, self.address = url, f"{scheme}://{bucket}/{self._prefix} {account} {endpoint}"
        self._new_client = partial(
            getattr(store, cloud.store),
            bucket,
            # A bucket with Object Lock refuses a put that has no checksum.
            config={"checksum_algorithm": "SHA256"} if scheme == "s3" else None,
            # The clouds' SDKs take an http:// endpoint at its word; obstore wants to be told twice.
            client_options={"allow_http": True} if endpoint.startswith("http://") else None,
            retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
        )
        with _errors(url):
            self._client = self._new_client()

    def request(self, send: Callable[[Any], T]) -> T:
        """A refusal gets one more try with a new client, since the old one keeps its credentials."""
        try:
            with _errors(self.name):
                return send(self._client)
        except StorageError as error:
            if error.transient:
                raise
        with _errors(self.name):
            self._client = self._new_client()
            return send(self._client)

    def names(self) -> Iterator[str]:
        found = False
        with _errors(self.name):
            for page in self._client.list(self._prefix or None):
                for item in page:
                    found = True
                    if item["size"]:  # consoles make an empty object for each "folder"
                        yield item["path"].removeprefix(self._prefix).lstrip("/")
            if found or not self._prefix:
                return
            try:
                self._client.head(self._prefix)
            except FileNotFoundError:
                return
        self._is_object = True
        yield self._prefix.rpartition("/")[2]

    def open(self, name: str) -> io.BufferedReader:
        key = self._key(name)
        return io.BufferedReader(_Download(self, key, self._size(key)), _Download.CHUNK)

    def lacks(self, name: str) -> bool:
        try:
            if name:
                self._size(self._key(name))
                return False
            return next(self.names(), None) is None
        except FileNotFoundError:
            return True
        except StorageError as error:
            if error.transient:
                raise
            return False

    def create(self, name: str, data: bytes, *, public: bool = False) -> None:
        if self._is_object:  # every name stands for that object
            raise StorageError(f"{self.name} is an object. Name a prefix to write under.", transient=False)
        try:
            self.request(lambda client: client.put(self._key(name), data, mode="create"))
        except FileNotFoundError as error:  # the bucket
            raise StorageError(str(error), transient=False) from None

    def _size(self, key: str) -> int:
        return int(self.request(lambda client: client.head(key))["size"])

    def _key(self, name: str) -> str:
        if self._is_object:
            return self._prefix
        return f"{self._prefix}/{name}".lstrip("/")


class _Download(io.RawIOBase):
    """Reads by range, since one request for a large object would time out while its reader works."""

    CHUNK = 8 * 2**20

    def __init__(self, bucket: _Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._offset)
        if length:
            chunk = self._bucket.request(
                lambda client: client.get_range(self._key, start=self._offset, length=length)
            )
            length = len(chunk)
            buffer[:length] = memoryview(chunk)
            self._offset += length
        return length


@contextmanager
def _errors(name: str) -> Iterator[None]:
    from obstore.exceptions import AlreadyExistsError, BaseError, GenericError

    try:
        yield
    except AlreadyExistsError as error:  # also when obstore's own retry meets the put that was stored
        raise NameTaken(f"{name}: {_summary(error)}") from None
    except (BaseError, ValueError, NotImplementedError) as error:
        transient = isinstance(error, GenericError) and not _LASTING_ANSWER.search(_summary(error))
        raise StorageError(f"{name}: {_summary(error)}", transient=transient) from None
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{name}: {_summary(error)}") from None


def _summary(error: Exception) -> str:
    """obstore quotes the request's URL, whose query may hold Azure's shared access signature."""
    text = str(error).partition("\n\nDebug source")[0]
    return " ".join(re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", text).split())
