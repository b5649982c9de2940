"""Rules that follow their file. A thread reads it, so no call waits for a disk.

Half a policy can be a valid one that lacks its later rules. So a new text counts only once two readings
agree, and only if it ends as the one in force does.
"""

import logging
import os
import re
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.evidence.errors import PolicyError
from maf_audit.policy.yaml_reader import read_text

logger = logging.getLogger("maf_audit")

_ENDINGS = {
    "the line '...'": re.compile(r"^\.\.\.\s*\Z", re.MULTILINE),
    "a line break": re.compile(r"\n\Z"),
}


class Loaded(Protocol):
    text: str
    version: str

    def __call__(self, call: ToolCall) -> Decision: ...

    def judge_input(self, run: RunInput) -> Decision: ...


class Listener(Protocol):
    def file_changed(self, watched: "Watched[Any]") -> None:
        """Called on the watching thread, when there is a new `current` or a new `refusal`."""


R = TypeVar("R", bound=Loaded)


class Watched(Generic[R]):
    """What `Rules.watch` returns. Its thread ends when nothing refers to it any more."""

    def __init__(self, path: str | os.PathLike[str], parse: Callable[[str, str], R], interval: float) -> None:
        if not 0 < interval <= 3600:
            raise ValueError("interval must be above zero, and an hour at most")
        self._path = Path(path).absolute()  # not resolved: Kubernetes updates a file by swapping a symlink
        self._parse = parse
        self._interval = interval
        self.current = parse(read_text(self._path), str(self._path))
        self.refusal: str | None = None
        """Why the file, as it is now, is not in force."""
        self._seen = self._settled = (self.current.text, "")
        self._listeners: list[weakref.ref[Listener]] = []
        self._start()
        _watched.add(self)

    @property
    def version(self) -> str:
        return self.current.version

    def __call__(self, call: ToolCall) -> Decision:
        return self.current(call)

    def judge_input(self, run: RunInput) -> Decision:
        return self.current.judge_input(run)

    def __repr__(self) -> str:
        return f"Rules.watch({str(self._path)!r})"

    def tell(self, listener: Listener) -> None:
        """Tell `listener` of every change from now on, for as long as it lives."""
        reference = weakref.ref(listener)
        if reference not in self._listeners:
            self._listeners.append(reference)

    def poll(self) -> None:
        try:
            reading = read_text(self._path), ""
        except PolicyError as error:
            reading = "", str(error)
        before, self._seen = self._seen, reading
        if reading != before or reading == self._settled:
            return
        self._settled = text, unreadable = reading
        self.refusal = unreadable or self._load(text)
        if self.refusal:
            logger.error("The last good policy stays in force. %s", self.refusal)
        for listener in filter(None, [each() for each in self._listeners]):
            listener.file_changed(self)

    def _load(self, text: str) -> str | None:
        """Put `text` in force, or say why not."""
        try:
            loaded = self._parse(text, str(self._path))
        except PolicyError as error:
            return str(error)
        except Exception as error:
            return f"{self._path}: loading it raised {type(error).__name__}"
        for name, ending in _ENDINGS.items():
            if ending.search(self.current.text) and not ending.search(text):
                where = f"{self._path}:{len(text.splitlines())}"
                return f"{where}: the file may be cut short. End it with {name}, like the policy in force"
        self.current = loaded
        logger.info("%s is now version %s", self._path, loaded.version)
        return None

    def _start(self) -> None:
        collected = threading.Event()
        arguments = (weakref.ref(self, lambda _: collected.set()), collected, self._interval)
        threading.Thread(target=_keep_polling, args=arguments, name="maf-audit-watch", daemon=True).start()


def _keep_polling(
    reference: "weakref.ref[Watched[Loaded]]", collected: threading.Event, interval: float
) -> None:
    while not collected.wait(interval):
        try:
            watched = reference()
            if watched:
                watched.poll()
        except Exception:
            logger.exception("A change to the policy's file could not be applied")
        watched = None


def _restart() -> None:
    """Threads do not survive a fork, and servers such as Gunicorn fork after loading the application."""
    for watched in _watched:
        watched._start()


_watched: "weakref.WeakSet[Watched[Any]]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
