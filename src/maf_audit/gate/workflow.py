"""One conversation and one user for all the agents and steps of a workflow, also after a resume.

A workflow's agents have sessions of their own, and it may have no run. So what they share travels in the
workflow's own state, which its checkpoints hold.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.facts import Conversation, Facts, Host, Workflow
from maf_audit.evidence.identity import Gaps, fingerprint
from maf_audit.gate.caller import ANY_FACT, LOST, Caller, LostFacts
from maf_audit.gate.run import Run
from maf_audit.log.signing import Keys

_CARRIED_GAPS = ("host", "host.user", "host.tenant", "session_id")


class _Whose(msgspec.Struct, frozen=True, omit_defaults=True):
    user: str | None = None
    tenant: str | None = None
    tenant_fingerprint: str | None = None
    gaps: Gaps = {}
    facts: tuple[str, ...] = ()
    """Their names. Their values are the host's to give again."""

    def __post_init__(self) -> None:
        if self.tenant and fingerprint(self.tenant) != self.tenant_fingerprint:
            raise ValueError("rules would read one tenant, and approvals be bound to another")

    @staticmethod
    def of(caller: Caller) -> "_Whose":
        named, gaps = caller.facts.host or Host("host"), caller.facts.gaps
        names = [*caller.host_facts, ANY_FACT] if "facts" in gaps else caller.host_facts
        kept = {field: gaps[field] for field in _CARRIED_GAPS if field in gaps}
        return _Whose(named.user, named.tenant, caller.tenant, kept, tuple(names))

    def as_caller(self) -> Caller:
        facts = Facts(host=Host("host", self.tenant, self.user), gaps=self.gaps)
        return Caller("", facts, self.tenant_fingerprint)


class _Carried(msgspec.Struct, frozen=True, omit_defaults=True):
    whose: _Whose | None = None
    """None if the state was saved without it."""
    run_id: str | None = None
    session_id: str | None = None
    is_settled: bool = False
    """Something governed has run, so the conversation stands."""
    owner: _Whose | None = None
    """Of the conversation, which may be that of a run around the workflow."""


class StateSlot(NamedTuple):
    """Our place in a workflow's state."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class Resume(NamedTuple):
    answers_requests: bool
    """It brings answers to requests for approval."""
    says_something: bool
    """It brings a user's next message."""

    def takes_over(self, caller: Caller) -> bool:
        return self.says_something and caller.user is not None


class WorkflowRun:
    """One `workflow.run`."""

    def __init__(self, name: Workflow, resume: Resume | None, was_sent: frozenset[str]) -> None:
        self.has_ended = False
        self.was_sent = was_sent
        """The texts of its own input."""
        self._name = name
        self._resume = resume
        self._named_at_start = _named_in_scope()
        self._state: StateSlot | None = None
        self._carried: _Carried | None = None
        self._start = _Carried()
        self._instance_id: str | None = None
        self._has_guessed = False
        self._logged_name: str | None = None
        """Its `conversation_name`, as a request in the log has it."""
        self._when_loaded: Callable[[], object] | None = None

    def starts(self, caller: Caller, *, run_id: str | None, session_id: str | None, is_settled: bool) -> None:
        """Say whom a new workflow is for, and what is known of its conversation."""
        self._start = _Carried(
            _Whose.of(caller), run_id, session_id, is_settled, _owner_of(caller) if is_settled else None
        )

    def keep_in(self, state: StateSlot, instance_id: str | None = None, *, is_governed: bool = False) -> None:
        """An instance that keeps its state from one message to the next is a session, of this ID.

        With no user, run or agent of ours, the state is left alone until something governed joins.
        """
        self._state, self._instance_id = state, instance_id
        if self._resume:
            return  # its checkpoint may not be loaded yet
        start = self._start
        if not (is_governed or start.run_id or start.whose != _Whose() or state.read() is not None):
            return
        if not (start.is_settled or start.session_id):
            start = replace(start, session_id=self._read().session_id)
        self._save(start)

    def record_start_of(self, run: Run) -> None:
        """`run` is round this workflow alone. After a resume, its start waits until the state is loaded."""
        self._when_loaded = lambda: run.record_start(self._as_resumed(run.caller, run.keys))
        if self._resume is None:
            self._has_loaded()

    def end(self) -> None:
        self._has_loaded()
        self.has_ended = True

    def join(self, caller: Caller, keys: Keys, *, has_resolver: bool) -> Caller:
        """`caller` as a part of this workflow."""
        self._has_loaded()
        carried = self._carried or self._read()
        outermost, outer_name, own = caller.outermost, caller.outer_name, caller.conversation
        if _named_in_scope() == self._named_at_start:  # else a step works for someone else, and says so
            caller, whose = self._for_its_user(caller, carried, keys, has_resolver)
            carried = replace(carried, whose=whose)
        if not carried.is_settled:
            run_id = carried.run_id or self._start.run_id or own.run_id
            session_id = carried.session_id or self._start.session_id or own.session_id or self._instance_id
            carried = _Carried(carried.whose, run_id, session_id, is_settled=True)
        if carried.owner is None or "host" in carried.owner.gaps:
            carried = replace(carried, owner=_Whose.of(outermost or caller))
        self._save(carried)

        conversation = Conversation(carried.run_id or own.run_id, carried.session_id)
        place = replace(self._name, executor=caller.facts.workflow and caller.facts.workflow.executor)
        facts = replace(caller.facts, conversation=conversation, workflow=place)
        assert carried.owner is not None
        is_stranger = facts.gaps.get("host") == LOST  # it may not read what the conversation remembers
        owner = None if is_stranger else carried.owner.as_caller()
        outer_name = outer_name or (None if is_stranger else self._logged_name)
        return caller._replace(facts=facts, outermost=owner, outer_name=outer_name)

    def take_user_from_request(self, caller: Caller) -> None:
        """`caller` goes on from a request. The log wins over a state that is silent, or says otherwise."""
        self._logged_name = caller.outer_name or self._logged_name
        if self._has_guessed or self._contradicts_log(caller):
            self._has_guessed, conversation = False, caller.conversation
            whose = _Whose.of(caller)
            self._save(_Carried(whose, conversation.run_id, conversation.session_id, True, _owner_of(caller)))

    def _contradicts_log(self, asker: Caller) -> bool:
        carried = self._carried
        if not (asker.outer_name and carried and carried.whose) or _named_in_scope() != self._named_at_start:
            return False
        conversation = Conversation(carried.run_id or "", carried.session_id)
        said = carried.whose.as_caller()
        said = said._replace(facts=replace(said.facts, conversation=conversation))
        if (said.user, conversation) == (asker.user, asker.conversation):
            return False
        return said.conversation_name != asker.outer_name  # else its owner had a step ask for someone else

    def _has_loaded(self) -> None:
        waiting, self._when_loaded = self._when_loaded, None
        if waiting:
            waiting()

    def _as_resumed(self, caller: Caller, keys: Keys) -> Facts:
        if self._resume is None or self._state is None:
            return caller.facts
        carried = self._read()
        if carried.whose and not self._resume.takes_over(caller):
            caller = _going_on_for(carried.whose, caller, self._resume, keys)
        conversation = None
        if carried.run_id:
            conversation = Conversation(carried.run_id, carried.session_id)
        return replace(caller.facts, conversation=conversation)

    def _for_its_user(
        self, caller: Caller, carried: _Carried, keys: Keys, has_resolver: bool
    ) -> tuple[Caller, _Whose]:
        whose, resume = carried.whose, self._resume
        has_user = whose is not None and whose.as_caller().user is not None
        if resume is None:
            if whose and has_user:
                return caller.inside(whose.as_caller()), whose
            return caller, _Whose.of(caller)
        # A resolver is first asked when an agent runs, and the workflow may have paused before that.
        if whose is None or (has_resolver and not (has_user or carried.is_settled)):
            self._has_guessed = True
            caller = _with_gaps_for_missing_user(caller)
            return caller, _Whose.of(caller)
        if resume.takes_over(caller):
            return caller, _Whose.of(caller)
        return _going_on_for(whose, caller, resume, keys), whose

    def _read(self) -> _Carried:
        assert self._state is not None
        try:
            return msgspec.convert(self._state.read(), _Carried)
        except msgspec.ValidationError:  # it is absent, or damaged
            return _Carried()

    def _save(self, carried: _Carried) -> None:
        assert self._state is not None
        if carried != self._carried:
            self._carried = carried
            self._state.write(msgspec.to_builtins(carried))


_running: ContextVar[WorkflowRun | None] = ContextVar("maf_audit.workflow", default=None)


def running() -> WorkflowRun | None:
    """A task that a workflow has left behind may work for anyone by now."""
    run = _running.get()
    if run and not run.has_ended:
        return run
    return None


@contextmanager
def inside(run: WorkflowRun) -> Iterator[None]:
    token = _running.set(run)
    try:
        yield
    finally:
        _running.reset(token)


def joined(caller: Caller, keys: Keys, *, has_resolver: bool = False) -> Caller:
    """`caller` as a part of the running workflow, if there is one."""
    run = running()
    if run:
        return run.join(caller, keys, has_resolver=has_resolver)
    return caller


def _owner_of(caller: Caller) -> _Whose:
    return _Whose.of(caller.outermost or caller)


def _going_on_for(whose: _Whose, caller: Caller, resume: Resume, keys: Keys) -> Caller:
    """For the workflow's user, whoever has resumed it."""
    # An approval works only for a tenant that the host names, so a resume that brings one is lent none.
    may_lend_tenant = caller.tenant is None and not resume.answers_requests
    if caller.tenant != whose.tenant_fingerprint and not may_lend_tenant:
        return caller.with_host_lost()

    owner = whose.as_caller()
    resumed = caller.inside(owner._replace(resumer=caller.user))._replace(resumer=caller.resumer)
    if caller.user not in (None, owner.user):
        assert caller.facts.host and resumed.facts.host
        named = replace(resumed.facts.host, resumed_by=caller.facts.host.user)
        resumed = resumed._replace(facts=replace(resumed.facts, host=named), resumer=caller.user)
    lost = [name for name in whose.facts if name not in caller.host_facts]
    if not lost:
        return resumed._replace(lost_facts=caller.lost_facts)
    facts = replace(resumed.facts, gaps=resumed.facts.gaps | {"facts": LOST})
    return resumed._replace(facts=facts, lost_facts=LostFacts.named(lost, keys))


def _with_gaps_for_missing_user(caller: Caller) -> Caller:
    if caller.user is not None:
        return caller
    if caller.tenant:
        lost = ["host.user"]
    else:
        lost = ["host.user", "host.tenant"]
    return caller._replace(facts=replace(caller.facts, gaps=dict.fromkeys(lost, LOST) | caller.facts.gaps))


def _named_in_scope() -> tuple[str | None, str | None]:
    caller = Caller.in_scope("", Facts(gaps={}))
    return caller.user, caller.tenant
