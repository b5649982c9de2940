"""Whom a run works for. That must hold for the whole piece of work: in a sub-agent, and after a resume."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.copies import detach
from maf_audit.evidence.decision import Counters
from maf_audit.evidence.facts import Conversation, Facts, Host
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.gate.host import facts_in_scope, in_scope
from maf_audit.log.signing import Keys
from maf_audit.state.approvals.request import UNKNOWN_TENANT, Request
from maf_audit.state.approvals.votes import requester_of
from maf_audit.state.memory import NO_ENTRIES

LOST = Gap("lost")
"""The work had this value before a pause, and the run that goes on with it was not given it."""

ANY_FACT = "*"
_NOTHING_DROPPED: frozenset[str] = frozenset()
_GAP_OF = {"user": "host.user", "tenant": "host.tenant", "agent": "agent.name"}


@dataclass(frozen=True, slots=True)
class LostFacts:
    """Their names, which the log knows only as keyed digests."""

    digests: frozenset[str]
    keys: Keys

    @staticmethod
    def named(names: Iterable[str], keys: Keys) -> "LostFacts":
        return LostFacts(frozenset(name if name == ANY_FACT else _digest(keys, name) for name in names), keys)

    def __contains__(self, name: object) -> bool:
        return ANY_FACT in self.digests or _digest(self.keys, str(name)) in self.digests


class Caller(NamedTuple):
    run_id: str
    facts: Facts
    """What every record of the run says."""
    tenant: str | None = None
    """The tenant's fingerprint."""
    host_facts: Mapping[str, Any] = MappingProxyType({})
    """What the application tells the policy. Only `record:` keeps it, sealed."""
    lost_facts: LostFacts | None = None
    around: tuple[Facts, ...] = ()
    """Of the runs that this one is inside or goes on for. They own its sealed values too."""
    resumer: str | None = None
    """The fingerprint of the user whom the host named, if the run goes on for another."""
    outermost: "Caller | None" = None
    """Of a sub-agent: the run whose conversation it belongs to."""
    outer_name: str | None = None
    """Of a sub-agent that is resumed: its `conversation_name` when it asked. The outer run may be gone."""

    @staticmethod
    def in_scope(run_id: str, facts: Facts) -> "Caller":
        """Whom the scope names at this moment."""
        asserted = in_scope()
        gaps = {field: gap for field, gap in facts.gaps.items() if not field.startswith("host")}
        facts = replace(facts, host=asserted.host, gaps=gaps | asserted.gaps)
        return Caller(run_id, facts, asserted.tenant, facts_in_scope())

    def with_scope(self) -> "Caller":
        """For a run with no agent, whose code may open a scope after the run has begun."""
        scoped = Caller.in_scope(self.run_id, self.facts)
        if scoped.facts.host is None and not scoped.host_facts:
            return self
        scoped = scoped.inside(self)
        return scoped._replace(facts=replace(scoped.facts, conversation=self.facts.conversation))

    @property
    def user(self) -> str | None:
        """The user's fingerprint. It holds even when the name is not fit for a record."""
        host, gap = self.facts.host, self.facts.gaps.get("host.user")
        if host and host.user:
            return fingerprint(host.user)
        return gap.sha256 if gap else None

    @property
    def tenant_to_ask_in(self) -> str | None:
        """A tenant that was lost must not pass for "no tenant", whose approvers are others."""
        if self.facts.gaps.get("host") == LOST:
            return UNKNOWN_TENANT
        return self.tenant

    @property
    def conversation(self) -> Conversation:
        correlation = self.facts.correlation
        session_id = correlation.session_id if correlation else None
        return self.facts.conversation or Conversation(self.run_id, session_id)

    @property
    def conversation_name(self) -> str | None:
        """Its conversation's tenant, user and session, as one digest. None if the host has failed to say."""
        owner = self.outermost or self
        outer_name = self.outer_name or owner.outer_name
        if outer_name:
            return outer_name
        host, gaps = owner.facts.host, owner.facts.gaps
        if "host" in gaps and not (host and host.user and host.tenant):
            return None
        run_id, session_id = self.conversation.run_id, self.conversation.session_id
        unfit = gaps.get("session_id")
        session = fingerprint(session_id) if session_id else unfit and unfit.sha256
        return fingerprint(f"{owner.tenant} {owner.user} {session or run_id}")

    def question(self, counters: Counters, kind: type[Counters] = Counters) -> dict[str, Any]:
        """What every question to the policy says."""
        facts = self.facts
        return {
            "run_id": self.run_id,
            "session_id": facts.correlation and facts.correlation.session_id,
            "agent": facts.agent and facts.agent.name,
            "agent_id": facts.agent and facts.agent.id,
            "tenant": facts.host and facts.host.tenant,
            "user": facts.host and facts.host.user,
            "counters": kind(counters.calls, counters.denials, dict(counters.by_tool)),
            "facts": {name: detach(value) for name, value in self.host_facts.items()},
            "seen": NO_ENTRIES,
            "dropped": _dropped_in(facts) if facts.gaps else _NOTHING_DROPPED,
            "_lost_facts": None if "host" in facts.gaps else self.lost_facts,
        }

    def fact_digests(self, keys: Keys) -> tuple[str, ...]:
        """The facts that the work has, for a request to remember."""
        digests = {_digest(keys, name) for name in self.host_facts}
        if self.lost_facts:
            digests |= self.lost_facts.digests
        if "host" in self.facts.gaps:
            digests.add(ANY_FACT)
        return tuple(sorted(digests))

    def inside(self, outer: "Caller") -> "Caller":
        """A sub-agent's. It takes from the run around it whatever the host has not said of it."""
        facts = replace(self.facts, conversation=outer.conversation)
        inner = self._replace(facts=facts, around=(outer.facts, *outer.around))
        inner = inner._replace(outermost=outer.outermost or outer, outer_name=outer.outer_name)
        # A scope's facts would have reached it, whoever it works for.
        inner = inner._replace(facts=_with_gap_of(outer.facts, "facts", facts), lost_facts=outer.lost_facts)
        if self.tenant not in (None, outer.tenant):
            return inner
        if self.tenant is None:
            facts = _with_field_of(outer.facts, "tenant", inner.facts)
            inner = inner._replace(facts=_with_gap_of(outer.facts, "host", facts), tenant=outer.tenant)
        if self.user not in (None, outer.user, outer.resumer):
            return inner

        facts = _with_field_of(outer.facts, "user", inner.facts)
        return inner._replace(
            facts=_with_gap_of(outer.facts, "host", facts),
            host_facts={**outer.host_facts, **self.host_facts},
            resumer=outer.resumer,
        )

    def going_on_from(self, request: Request, keys: Keys) -> "Caller":
        """For the user who asked, whoever has brought the answer."""
        asked = request.asked
        if asked.run_id == self.run_id:  # middleware has answered, and nothing was lost
            return self
        facts = _with_field(self.facts, "user", requester_of(asked), asked.data.gaps.get("host.user"))
        conversation = asked.data.conversation or Conversation(asked.run_id or self.run_id, asked.session_id)
        facts = replace(facts, conversation=conversation)
        lost_facts = self._facts_lost_since(request, keys)
        if lost_facts:
            facts = replace(facts, gaps=facts.gaps | {"facts": LOST})
        resumed = self._replace(facts=facts, lost_facts=lost_facts, around=(*self.around, asked.data))
        resumed = resumed._replace(
            outermost=self.outermost if conversation == self.conversation else None,
            outer_name=request.terms.binding.outer_name if request.terms.binding else None,
        )
        if self.user in (None, resumed.user):
            return resumed
        assert facts.host and self.facts.host
        host = replace(facts.host, resumed_by=self.facts.host.user)
        return resumed._replace(facts=replace(facts, host=host), resumer=self.user)

    def resumed_by(self, named: Host | None) -> "Caller":
        """With only the user whom the host has `named` as the one who resumed. A checkpoint may name any."""
        host, user = self.facts.host, named.user if named else None
        if host is None or host.resumed_by in (None, user):
            return self
        other = None if user == host.user else user
        facts = replace(self.facts, host=replace(host, resumed_by=other))
        return self._replace(facts=facts, resumer=other and fingerprint(other))

    def with_host_lost(self) -> "Caller":
        """For a run that follows from a request whose user and tenant it may not take."""
        return self._replace(facts=replace(self.facts, gaps={"host": LOST} | self.facts.gaps))

    def _facts_lost_since(self, request: Request, keys: Keys) -> LostFacts | None:
        given = {_digest(keys, name) for name in self.host_facts}
        binding = request.terms.binding
        had = set(binding.facts) if binding else {ANY_FACT}  # a record with `v` 1 does not say
        lost = had - given
        if given:  # the host has said what it knows now, and we know of no name that it left out
            lost.discard(ANY_FACT)
        if self.lost_facts:
            lost |= self.lost_facts.digests
        if not lost:
            return None
        return LostFacts(frozenset(lost), keys)


def _digest(keys: Keys, fact: str) -> str:
    return keys.derive("fact", fingerprint(fact))[:8].hex()


def _with_gap_of(source: Facts, field: str, facts: Facts) -> Facts:
    if field not in source.gaps:
        return facts
    return replace(facts, gaps={field: source.gaps[field]} | facts.gaps)


def _with_field_of(source: Facts, field: str, facts: Facts) -> Facts:
    name = None
    if source.host:
        name = getattr(source.host, field)
    return _with_field(facts, field, name, source.gaps.get(f"host.{field}"))


def _with_field(facts: Facts, field: str, name: str | None, gap: Gap | None) -> Facts:
    """`facts` with this user or tenant, or with the gap that stands in its place."""
    gaps = {each: value for each, value in facts.gaps.items() if each != f"host.{field}"}
    if gap and not name:
        gaps[f"host.{field}"] = gap
    host = facts.host
    if host or name:
        host = replace(host or Host("host"), **{field: name})
    return replace(facts, host=host, gaps=gaps)


def _dropped_in(facts: Facts) -> frozenset[str]:
    """The names that the run has and we cannot give. A rule must not take them for absent."""
    gaps = facts.gaps
    dropped = {name for name, field in _GAP_OF.items() if field in gaps and gaps[field].reason != "empty"}
    if "host" in gaps:  # the resolver failed or misspelt a field, or a resume lost what it said
        dropped |= {name for name in ("user", "tenant") if not (facts.host and getattr(facts.host, name))}
    if "host" in gaps or "facts" in gaps:
        dropped.add("facts")
    return frozenset(dropped)
