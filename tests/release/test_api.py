"""What programs are written against. A line of api.txt may be added, and a released one never changed.

`python -m tests.release.test_api` prints the lines as they are now.
"""

import inspect
from pathlib import Path

import typer

import maf_audit
from maf_audit import instrumentor, testing
from maf_audit.cli import app
from maf_audit.export import agt
from maf_audit.policy import acs
from maf_audit.review import verify

PUBLIC = {
    maf_audit: maf_audit.__all__,
    testing: testing.__all__,
    instrumentor: instrumentor.__all__,
    acs: ["AcsPolicy"],
    agt: ["AgtMirror", "SessionSink"],
    verify: ["verify_log", "Verification"],
}
INTERNAL = {
    *("Capture.__init__", "Counters.at_least", "Counters.with_call", "Counters.with_denial"),
    *("Verification.__init__", "Verification.fail", "Verification.note_unfinished"),
}


def signature(name, function):
    """A line for each parameter, so that adding an optional one changes no line."""
    yield f"{name}()"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{position}: "
        yield f"{name}({place}{each.replace(annotation=each.empty)})"


def members(name, cls):
    yield name
    for base in cls.__mro__:
        ours = base.__module__.startswith("maf_audit")
        if (
            base not in (cls, object)
            and not base.__name__.startswith("_")
            and (ours or base in cls.__bases__)
        ):
            yield f"{name} is a {base.__name__}"
        for member in [*vars(base), *inspect.get_annotations(base)] if ours else ():
            value = getattr(cls, member, None)
            if f"{cls.__name__}.{member}" in INTERNAL:
                continue
            if member.startswith("_") and member not in ("__init__", "__call__", "__enter__"):
                continue
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from signature(f"{name}.{member}", value)
                if inspect.iscoroutinefunction(value):
                    yield f"await {name}.{member}"
            else:
                yield f"{name}.{member}"


def commands(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {spelling}" for spelling in parameter.opts)
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {child}", subcommand)


def surface():
    for module, names in PUBLIC.items():
        for name in names:
            value = getattr(module, name)
            yield from (members if inspect.isclass(value) else signature)(f"{module.__name__}.{name}", value)
    yield from commands("maf-audit", typer.main.get_command(app))


def test_the_public_names_are_those_on_record():
    recorded, now = set(Path(__file__).with_name("api.txt").read_text().splitlines()), set(surface())
    assert sorted(recorded - now) == [], "programs depend on these"
    assert sorted(now - recorded) == [], "add these to api.txt, if they are meant to be public"


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
