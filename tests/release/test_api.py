"""What programs are written against. A line of api.txt may be added, and a released one never changed.

`python -m tests.release.test_api` prints the lines as they are now.
"""

import inspect
from contextlib import contextmanager
from pathlib import Path

import typer
from agentmesh.governance import AuditLog

import maf_audit
from maf_audit import inbox, instrumentor, testing
from maf_audit.cli import app
from maf_audit.export import agt
from maf_audit.policy import acs
from maf_audit.review import verify

PUBLIC = {
    maf_audit: maf_audit.__all__,
    testing: testing.__all__,
    inbox: inbox.__all__,
    instrumentor: instrumentor.__all__,
    acs: ["AcsPolicy"],
    agt: ["AgtMirror", "SessionSink"],
    verify: ["verify_log", "Verification"],
}
INTERNAL = {
    *("OIDC.begin", "OIDC.finish", "OIDC.serves", "OIDC.signed_out", "OIDC.realm", "OIDC.seconds"),
    *("Capture.__init__", "Counters.at_least", "Counters.with_call", "Counters.with_denial"),
    *("Rules.remember", "Rules.result_rules"),
    *("Verification.__init__", "Verification.fail", "Verification.note_unfinished"),
}

RECORDED = set(Path(__file__).with_name("api.txt").read_text().splitlines())


@contextmanager
def instances():
    """One of each class that sets attributes as it is made, which the class itself does not show."""
    with testing.capture() as evidence:
        evidence.records()
        yield [
            evidence,
            evidence.governance,
            evidence.governance.audit,
            maf_audit.ApprovalError("Refused"),
            maf_audit.AuditError("Not written"),
            maf_audit.Rules("default: deny"),
            testing.ScriptedClient(),
            acs.AcsPolicy(Path(__file__).parents[1] / "policy/acs/cedar.yaml"),
            agt.AgtMirror(AuditLog(), evidence.log),
            agt.SessionSink(None),
            verify.verify_log(evidence.log),
        ]


def own_attributes(instance):
    inherited = ()
    if isinstance(instance, testing.ScriptedClient):  # the rest are MAF's to keep
        inherited = vars(bare := object.__new__(testing.ScriptedClient))
        super(testing.ScriptedClient, bare).__init__()
    names = getattr(instance, "__dict__", ())
    return [name for name in names if not name.startswith("_") and name not in inherited]


def public_name(cls):
    [name] = {
        f"{module.__name__}.{name}"
        for module, names in PUBLIC.items()
        for name in names
        if getattr(module, name) is cls
    }
    return name


def signature(name, function):
    """A line for each parameter, so that adding an optional one changes no line."""
    yield f"{name}()"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    parameters = [each for each in parameters if not each.name.startswith("_")]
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
    with instances() as made:
        for each in made:
            yield from (f"{public_name(type(each))}.{name}" for name in own_attributes(each))
    yield from commands("maf-audit", typer.main.get_command(app))


def test_the_public_names_are_those_on_record():
    now = set(surface())
    assert sorted(RECORDED - now) == [], "programs depend on these"
    assert sorted(now - RECORDED) == [], "add these to api.txt, if they are meant to be public"


def test_each_attribute_on_record_can_be_read_from_an_instance():
    """An annotation alone would keep its line in api.txt."""
    with instances() as made:
        for each in made:
            prefix = f"{public_name(type(each))}."
            names = [line.removeprefix(prefix) for line in RECORDED if line.startswith(prefix)]
            assert [name for name in names if name.isidentifier() and not hasattr(each, name)] == [], prefix


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
