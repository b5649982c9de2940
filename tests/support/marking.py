"""Marks `server` on each test that needs a server, a browser, another program or the network.

Those are all `slow` too, as are the fault tests, which start whole processes. `make test` runs
`-m "not slow"` and `make test-all` adds `-m slow`, so each test is in exactly one half.

A test gets the mark if it or one of its fixtures uses `programs` or a server class, also through a helper, or
if a parameter names such a fixture, as "postgres" does. A test that this misses fails when it asks for the
program, and is told to carry the mark.
"""

import inspect
from functools import cache

import pytest

from tests.support import process, programs


def _names(code):
    yield from code.co_names
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _names(nested)


@cache
def uses_a_program(function):
    seen, waiting = set(), [function]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function in seen or not inspect.isfunction(function):
            continue
        seen.add(function)
        if function.__module__ == programs.__name__:
            return True
        names = set(_names(function.__code__))
        for value in map(function.__globals__.get, names):
            for used in map(vars(value).get, names) if inspect.ismodule(value) else [value]:
                if inspect.isclass(used) and issubclass(used, process.Server):
                    return True
                if inspect.isfunction(used) and (used.__module__ or "").startswith("tests."):
                    waiting.append(used)
    return False


def needs_a_server(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [*item.fixturenames, *(each for each in parameters if isinstance(each, str))]
    # pytest has no public way from a fixture's name to its function.
    fixtures = [item.session._fixturemanager.getfixturedefs(name, item) or () for name in names]
    return any(map(uses_a_program, [item.function, *(each.func for found in fixtures for each in found)]))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("server") or needs_a_server(item):
            item.add_marker("server")
            item.add_marker("slow")
        elif item.path.parent.name == "faults":
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # before the fixtures
def pytest_runtest_setup(item):
    process.allowed = item.get_closest_marker("server") is not None
