"""Choosing records by their user, agent or tenant. No column holds those, so this reads the records."""

from collections.abc import Mapping

from maf_audit.evidence.facts import Agent, Facts, Host
from maf_audit.evidence.identity import fingerprint, person

Whose = Mapping[str, str]
"""A name for any of `user`, `agent` and `tenant`."""

_GAP_OF = {"user": "host.user", "agent": "agent.name", "tenant": "host.tenant"}
_NO_HOST, _NO_AGENT = Host("host"), Agent()


def is_of(facts: Facts, whose: Whose) -> bool:
    return all(_names(facts, field, name) for field, name in whose.items())


def may_be_of(facts: Facts, whose: Whose) -> bool:
    """Also if the run had a user or a tenant that is not on record."""
    return all(_names(facts, field, name) or _is_unknown(facts, field) for field, name in whose.items())


def _names(facts: Facts, field: str, name: str) -> bool:
    gap, host, agent = facts.gaps.get(_GAP_OF[field]), facts.host or _NO_HOST, facts.agent or _NO_AGENT
    if gap and gap.sha256 == fingerprint(name):  # it was not fit for a record
        return True
    if field == "user":
        return host.user is not None and person(host.user) == person(name)
    if field == "tenant":
        return name == host.tenant
    return name in (agent.name, agent.id)


def _is_unknown(facts: Facts, field: str) -> bool:
    if field == "agent" or getattr(facts.host or _NO_HOST, field):
        return False
    gap = facts.gaps.get(_GAP_OF[field]) or facts.gaps.get("host")
    return gap is not None and gap.sha256 is None and gap.reason != "empty"
