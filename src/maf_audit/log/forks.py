"""No connection may cross a fork: SQLite in the child would believe that it holds the parent's locks."""

import os
import threading
import weakref
from typing import Protocol


class Connected(Protocol):
    """A `Writer`."""

    def before_fork(self) -> None: ...

    def after_fork_in_parent(self) -> None: ...

    def after_fork_in_child(self) -> None: ...


no_fork = threading.Lock()
"""Held through a fork, and by whoever has a connection to SQLite that no `Writer` would close first."""
_watched: weakref.WeakSet[Connected] = weakref.WeakSet()
_forking: list[Connected] = []


def watch(writer: Connected) -> None:
    _watched.add(writer)


def _before() -> None:
    no_fork.acquire()
    _forking[:] = _watched
    for writer in _forking:
        writer.before_fork()


def _after_in_parent() -> None:
    while _forking:
        _forking.pop().after_fork_in_parent()
    no_fork.release()


def _after_in_child() -> None:
    while _forking:
        _forking.pop().after_fork_in_child()
    no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
