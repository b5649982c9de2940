"""The values that enter the gate, and those that come back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, Protocol

import msgspec

from maf_audit.evidence.copies import detach
from maf_audit.evidence.defaults import Default, left_to_tool, without
from maf_audit.evidence.digest import canonical, digest
from maf_audit.evidence.facts import Facts, Parent, Ran
from maf_audit.evidence.identity import (
    Gap,
    Gaps,
    checked_call_id,
    checked_id,
    checked_name,
    fingerprint,
    is_name,
)
from maf_audit.evidence.stamps import random_hex
from maf_audit.evidence.walk import LeftToTool
from maf_audit.gate.caller import Caller
from maf_audit.log.signing import Keys
from maf_audit.policy.results import Redactor, Withheld
from maf_audit.state.approvals.ids import OWN_HANDLE
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Shown


class Arguments(NamedTuple):
    given: dict[str, Any]
    """Before the tool's own validation."""
    final: dict[str, Any]
    """As the function runs with them, defaults included. Invalid ones stay as given."""
    error: Exception | None = None
    """Why they are invalid."""
    each_alone: Callable[[], dict[str, Any]] | None = None
    """If they are invalid, validates them one by one. Until then a secret looks like any other text."""
    defaults: tuple[Default, ...] = ()
    """The parts of `final` that nobody sent."""

    @property
    def are_invalid(self) -> bool:
        return self.error is not None  # a validator's own exception may be falsy

    def less(self, defaults: list[Default]) -> "Arguments":
        paths = {each.path for each in defaults}
        rest = tuple(each for each in self.defaults if each.path not in paths)
        return self._replace(final=without(self.final, defaults), defaults=rest)

    def as_sent(self) -> dict[str, Any]:
        """`final` with no defaults, which is all that formats 1 and 2 saw of a call."""
        return without(self.final, self.defaults)

    def before_factories(self) -> "Arguments":
        """For a request that cannot keep what a factory made: each such value is not known yet."""
        made = [each for each in self.defaults if each.is_made]
        if not made:
            return self
        final = detach(self.final)
        for *parents, name in (each.path for each in made):
            reduce(getitem, parents, final)[name] = LeftToTool()
        return self._replace(final=final)

    def as_if_sent(self, changed: dict[str, Any]) -> dict[str, Any]:
        """A transform of `final`, less the defaults that it left alone."""
        return without(changed, [each for each in left_to_tool(self.defaults) if each.is_in(changed)])

    def to_record(self) -> dict[str, Any]:
        if self.each_alone:
            return self.each_alone()
        return self.final


class Parameters(Protocol):
    """What a tool makes of arguments."""

    def validate(self, given: dict[str, Any]) -> Arguments: ...

    def with_defaults(self, given: dict[str, Any], validated: dict[str, Any]) -> Arguments: ...

    def describe(self, arguments: Arguments) -> dict[str, Any]:
        """What will run, only to be read: what JSON cannot hold has a placeholder."""

    def show(self, arguments: Arguments) -> dict[str, Any]:
        """What will run, as JSON values. Raises ValueError if JSON would hide or change what was sent."""


class Screen(Protocol):
    """Where a tool's result goes before anyone else has it, if the policy has a use for it."""

    enforced: bool
    has_rules: bool
    """Whether a rule on results names the tool."""
    withheld: Withheld | None
    redactor: Redactor | None

    async def judge(self, result: object) -> None:
        """Sets `withheld`, or the `redactor` that must be applied to each text of the result, or neither."""

    async def judge_error(self, error: Exception) -> None:
        """The same for a tool that failed. Rules take the error's text for its result."""


class Tool(Parameters, Protocol):
    """The framework's side of one try of a call."""

    async def run(
        self, arguments: Arguments, as_call: Parent, caller: Caller, screen: Screen | None = None
    ) -> object:
        """Have the function run with `arguments.final`. What it starts is inside `as_call`, for `caller`."""

    def tell(self, note: str) -> None:
        """Have the model read `note` with whatever comes of the call."""

    def ran(self, error: BaseException | None) -> Ran:
        """Whether `run` entered the function, given how it ended."""


@dataclass(frozen=True, slots=True)
class Call:
    """Which call this is: for whom, its validated IDs, and the salt of its digests."""

    caller: Caller
    tool: str
    """The name that its digests cover."""
    name: str | None
    """The same, if it is fit to record."""
    call_id: str | None
    occurrence_id: str | None
    gaps: Gaps
    salt_id: str
    salt: bytes = field(repr=False)
    registered: bool = True
    hosted: bool = False
    parent: Parent | None = None
    mcp_names: tuple[str, ...] = ()
    schema: Callable[[], Mapping[str, Any]] | None = None
    """Gives the JSON Schema of the tool's parameters."""
    handoff: str | None = None
    """The target, if the call is a handoff."""

    @staticmethod
    def of(
        caller: Caller,
        keys: Keys,
        tool: str | None,
        call_id: object,
        occurrence_id: object,
        *,
        registered: bool = True,
        hosted: bool = False,
        runs_elsewhere: bool = False,
        parent: Parent | None = None,
        schema: Callable[[], Mapping[str, Any]] | None = None,
        mcp_names: tuple[str, ...] = (),
    ) -> "Call":
        """Validate the framework's IDs. It gives no occurrence ID to a call that `runs_elsewhere`."""
        gaps: Gaps = {}
        name = checked_name("tool", tool, gaps)
        valid_id = checked_call_id(call_id, None if runs_elsewhere else occurrence_id, gaps)
        if runs_elsewhere:
            occurrence = None
        else:
            occurrence = checked_id("occurrence_id", occurrence_id, gaps)
        if occurrence and occurrence.startswith(OWN_HANDLE):
            occurrence, gaps["occurrence_id"] = None, Gap("reissued")
        digested, salt_id = (tool if registered else name) or "", random_hex()
        return Call(
            caller,
            digested,
            name,
            valid_id,
            occurrence,
            gaps,
            salt_id,
            keys.salt(salt_id),
            registered,
            hosted,
            parent,
            mcp_names,
            schema,
        )

    def with_gap(self, name: str, gap: Gap) -> "Call":
        return replace(self, gaps=self.gaps | {name: gap})

    def with_reused_occurrence(self) -> "Call":
        if self.occurrence_id is None:
            return self
        gap = Gap("reused", fingerprint(self.occurrence_id))
        return replace(self.with_gap("occurrence_id", gap), occurrence_id=None)

    def identity(self, arguments: object) -> str:
        """The digest of this tool with `arguments`. Raises `Undigestible`."""
        return digest(self.salt, canonical(self.tool, arguments))

    def facts(self, seen: str | None = None, enforced: str | None = None, **changes: Any) -> Facts:
        """`seen` and `enforced` are the identities of the call as it came and as it may run."""
        shared = self.caller.facts
        assert shared.correlation is not None
        correlation = msgspec.structs.replace(
            shared.correlation,
            call_id=self.call_id,
            occurrence_id=self.occurrence_id,
            input_identity=seen,
            enforced_identity=enforced,
        )
        fields = {
            "tool": self.name,
            "registered": self.registered,
            "hosted": self.hosted,
            "handoff": self.handoff,
            "mcp_names": self.mcp_names and tuple(filter(is_name, self.mcp_names)),
            "correlation": correlation,
            "salt_id": self.salt_id if seen else None,
            "parent": self.parent or shared.parent,
            "gaps": shared.gaps | self.gaps,
        }
        return msgspec.structs.replace(shared, **fields | changes)


class ProposedCall(NamedTuple):
    """One try of a call, as it stands just before the function."""

    call: Call
    arguments: Arguments
    shown: Shown | None = None
    """The call as the model made it, or as the session kept it. None if code made the call."""
    handle: str | None = None
    """The ID, valid or not, under which the framework would pause the call and hand it back."""
    answered: bool = False
    """The framework holds a yes to it. That proves nothing: the log knows who said yes, and to what."""
    cannot_pause: str | None = None
    """Why its run could not be resumed after a request, if it could not."""
    try_number: int = 1
    """Above 1 if middleware tries the call again. A record keeps it as `attempt`."""
    rewritten: bool = False
    """Other middleware has changed the arguments."""
    unexpanded: Arguments | None = None
    """What a request may show, if other middleware has put hidden content in place of references."""
    may_repeat_request: bool = True
    """False if the host cannot be handed a request that it has answered once."""
    answer_is_edited: bool = False
    """The yes names other arguments than the request did. The framework would run the request's."""
    tool_asks: bool = False
    """The tool needs an approval, whatever the policy says, and the framework has left the asking to us."""
    of_action: bool = False
    """It is a workflow's action that has asked by itself. Its answer resumes the action, and not the run."""


class Returned(NamedTuple):
    result: object


class Denied(NamedTuple):
    reason: str | None
    by_halt: bool = False


class Refused(NamedTuple):
    refusal: Refusal
    reason: str | None = None
    """The approver's, for a no."""


class Paused(NamedTuple):
    request_id: str
    shown: Shown


class Waiting(NamedTuple):
    """The call waits in place for its request. This never leaves the gate."""

    request_id: str
    answered: ProposedCall
    """The call as it is to be judged again, once the request is granted."""


CallOutcome = Returned | Withheld | Denied | Refused | Paused
