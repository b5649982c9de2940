"""The audit record. docs/records.md describes each field for readers of the JSON."""

import os
import time
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import msgspec

from maf_audit.evidence.decision import Counters, Outcome
from maf_audit.evidence.identity import Gap, Gaps
from maf_audit.evidence.share import Share
from maf_audit.evidence.terms import Terms

FORMAT = 3
"""Of a store, and the `v` of each record that is written to it."""
VERSIONS = (1, FORMAT)
"""Each `v` that a release has written. Stores of format 2 have records with `v` 1."""
FRAMEWORK = "microsoft-agent-framework"
MAX_RECORD_BYTES = 2**20


class Event(StrEnum):
    """Our own events. docs/records.md says when each is written."""

    RUN_STARTED = "run.started"
    RUN_FINISHED = "run.finished"
    RUN_DENIED = "run.denied"
    RUN_OBSERVED = "run.observed"
    RUN_HANDED_OFF = "run.handed_off"
    TOOL_STARTED = "tool.started"
    TOOL_COMPLETED = "tool.completed"
    TOOL_FAILED = "tool.failed"
    TOOL_DENIED = "tool.denied"
    TOOL_SKIPPED = "tool.skipped"
    TOOL_OBSERVED = "tool.observed"
    TOOL_HELD = "tool.held"
    APPROVAL_REQUESTED = "approval.requested"
    APPROVAL_CHANGED = "approval.changed"
    APPROVAL_VOTED = "approval.voted"
    APPROVAL_GRANTED = "approval.granted"
    APPROVAL_REJECTED = "approval.rejected"
    APPROVAL_REFUSED = "approval.refused"
    APPROVAL_DEFERRED = "approval.deferred"
    APPROVAL_REVOKED = "approval.revoked"
    APPROVAL_FORWARDED = "approval.forwarded"
    APPROVAL_EXPIRED = "approval.expired"
    APPROVAL_VOIDED = "approval.voided"
    POLICY_LOADED = "policy.loaded"
    POLICY_REFUSED = "policy.refused"
    POLICY_REMEMBERED = "policy.remembered"
    LOG_OVERFLOWED = "log.overflowed"
    LOG_DROPPED = "log.dropped"
    LOG_FORGOTTEN = "log.forgotten"
    LOG_MIGRATED = "log.migrated"
    LOG_RESTORED = "log.restored"
    LOG_HALTED = "log.halted"
    LOG_LIFTED = "log.lifted"
    LOG_PRUNED = "log.pruned"
    KEY_ROTATED = "key.rotated"
    KEY_ENROLLED = "key.enrolled"
    KEY_WITHDRAWN = "key.withdrawn"


OUR_PREFIXES = ("run.", "tool.", "approval.", "policy.", "log.", "key.")
"""An application's own events may not start with these, so it cannot forge a decision."""
STARTS = frozenset({Event.RUN_STARTED, Event.TOOL_STARTED})
TERMINALS = frozenset({Event.RUN_FINISHED, Event.TOOL_COMPLETED, Event.TOOL_FAILED})

Source = Literal[
    "policy",
    "no_policy",
    "policy_error",
    "identity",
    "limit",
    "approval",
    "framework",
    "halt",
    "policy_limit",
]
"""What made a decision. `limit` is on the size of arguments, and `policy_limit` is one of a policy's."""
Ran = Literal["yes", "no", "unknown"]
Status = Literal["completed", "paused", "failed", "cancelled", "closed", "abandoned"]
Via = Literal["call", "input", "history"]
Subject = Literal["user", "session"]
RequestKind = Literal["always_require", "policy", "asked_again", "middleware", "hosted", "held"]
Values = dict[str, msgspec.Raw]
"""JSON values by dotted name. They stay as text, so that no copy of a record can round a number."""

RECORDED, ASKED = "recorded.", "asked."
"""In `Facts.sealed` and `Facts.gaps`, what precedes the name of an argument that the policy records."""
FACT = "facts."
"""What precedes the name of a recorded fact."""
REST = "*"
"""The name of a sealed object with the arguments, or facts, whose own names the log must not show."""
DECISION_REASON, SHADOW_REASON = "decision.reason", "shadow.reason"
"""In `Facts.sealed`, the names of the reasons that a policy's code computed."""

RestoreCause = Literal["backup", "loss"]
"""The `reason` of a `log.restored`: the store was a backup, or a worker had seen more records."""
RESTORED = "log_restored"
"""The `reason` of an `approval.revoked` that a restore caused."""
LIMIT = "limit."
"""In `Facts.sealed`, what precedes the ID of a limit whose amount is sealed."""

QUEUE_FULL = "QueueFull"
"""The `error_type` of a `log.dropped` whose records had no room while the log was down."""
UNCHECKED: Gaps = {"log": Gap("unreachable")}
"""The gap of a record that went ahead of the log, and so was not checked against its halts and totals."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class _Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Correlation(_Value, frozen=True):
    framework: str
    session_id: str | None = None
    call_id: str | None = None
    occurrence_id: str | None = None
    input_identity: str | None = None
    enforced_identity: str | None = None
    engine: str | None = None
    engine_input_identity: str | None = None
    engine_enforced_identity: str | None = None


class Verdict(_Value, frozen=True):
    """A decision as it is recorded."""

    outcome: Outcome
    enforced: bool
    transformed: bool
    source: Source
    rule: str | None = None
    reason: str | None = None
    policy_version: str | None = None
    earlier_version: str | None = None
    """The version under which the call's request was made, if this one has judged it again."""


class Agent(_Value, frozen=True):
    id: str | None = None
    name: str | None = None


class Host(_Value, frozen=True):
    """Coordinates that the host asserted. Nothing here was checked beyond its form."""

    asserted_by: str
    tenant: str | None = None
    user: str | None = None
    workflow_id: str | None = None
    checkpoint_id: str | None = None
    request_id: str | None = None
    resumed_by: str | None = None
    """The user whom the host named, if the run only answered a request and so went on for who asked."""


class Workflow(_Value, frozen=True):
    """Where in a workflow MAF's own spans placed the run."""

    name: str | None = None
    executor: str | None = None


class Parent(_Value, frozen=True):
    """The tool call inside which a run started, or another call was made."""

    run_id: str
    start_id: str
    occurrence_id: str | None = None


class Conversation(_Value, frozen=True):
    """The outermost run of a piece of work. Sub-agents and resumed runs belong to it."""

    run_id: str
    session_id: str | None = None


class Binding(_Value, frozen=True):
    """What an approval is bound to, and what the run that uses it takes over. It makes a request's row."""

    call: str
    """Digest of the tool, the arguments and the call ID, as they were shown."""
    note: str | None = None
    """Digest of what we left on the shown call."""
    tenant: str | None = None
    """Fingerprint of the tenant."""
    policy_version: str | None = None
    round: int = 1
    """How often the call has paused a run."""
    counters: Counters | None = None
    facts: tuple[str, ...] = ()
    """A keyed digest of the name of each fact that the run had."""
    unsent: tuple[int, ...] = ()
    """Which fields of the shown arguments are the tool's defaults, counting depth first by sorted keys."""
    outer_name: str | None = None
    """Of a sub-agent's request: names the conversation whose memory the resumed call shares."""


class Changed(_Value, frozen=True):
    """How approvers have changed a call."""

    names: tuple[str, ...]
    """The arguments that are no longer as the agent asked."""
    by: tuple[str, ...]
    number: int = 0
    """How often this request was changed. It is 0 if the request is for a call that was changed before."""


class Approval(_Value, frozen=True):
    request_id: str | None = None
    kind: RequestKind | None = None
    request_record: str | None = None
    grant_record: str | None = None
    approver: str | None = None
    account: str | None = None
    """In an answer: the ID under which the approver is known whatever their name."""
    issuer: str | None = None
    """The OpenID provider within which `account` is unique."""
    expires: str | None = None
    asked_in_run: str | None = None
    asked_in_session: str | None = None
    replaces: str | None = None
    """The record of the request, or hold, that this request takes over from."""
    approvers: Terms = ()
    """A request's terms."""
    editable: tuple[str, ...] = ()
    """In a request: the arguments that an approver may change."""
    changed: Changed | None = None
    requester: str | None = None
    """Only with `v` 1: who first asked, if a run for another user asked again."""
    roles: tuple[str, ...] = ()
    """Those of the approver's roles that the terms name, as the host asserted them."""
    voters: tuple[str, ...] = ()
    """Everyone whose vote made the grant. `approver` is the last of them."""
    key: str | None = None
    """Names the request's row, where there is no `request_id` to name it."""
    binding: Binding | None = None
    reuses_id: bool = False
    """An earlier request has this one's ID, so that neither can be answered."""
    waits: bool = False
    """Its call waits in place, and no session holds it."""
    keep_seconds: int = 0
    """For how long its sealed call is kept once it has closed."""

    @property
    def names(self) -> tuple[str, ...]:
        """Of a grant or its execution: everyone who is on record as having said yes."""
        return self.voters or ((self.approver,) if self.approver else ())


class Setup(_Value, frozen=True):
    """What a run ran on. The digests are keyed: they show a change, and nothing of the content."""

    model: str | None = None
    instructions: str | None = None
    tools: str | None = None


class OfferedTool(_Value, frozen=True):
    """A tool that a model was offered. It has none of the tool's descriptions or defaults."""

    name: str
    agent: str | None = None
    server: str | None = None
    """The name of its MCP server."""
    parameters: dict[str, str] | None = None
    """Their types, by dotted name. None if the tool does not say."""
    mcp_names: tuple[str, ...] = ()


class PolicyText(_Value, frozen=True):
    version: str
    text: str


class Rotation(_Value, frozen=True):
    """Verifier keys in signed-note form."""

    previous: str
    current: str


class Passkey(_Value, frozen=True):
    """An approver's WebAuthn credential. `id` and the COSE `public_key` are in base64url."""

    approver: str
    site: str
    """The web origin of the page on which it signs."""
    id: str
    public_key: str
    tenant: str | None = None
    account: str | None = None
    issuer: str | None = None
    """With an account, it is that account's key under any name. See `Approval.account`."""
    name: str | None = None
    """What its owner calls it."""


class Assertion(_Value, frozen=True):
    """A passkey's signature of a vote, in base64url. See `evidence.assertion`."""

    origin: str
    """Of the log that it was made for."""
    key_record: str
    """The key's `key.enrolled` record."""
    authenticator_data: str
    client_data: str
    signature: str
    key_fingerprint: str | None = None
    key_name: str | None = None
    """These two repeat the enrolment, for readers. Records with `v` 1 lack them."""


class Pruning(_Value, frozen=True):
    before: str
    ranges: tuple[tuple[int, int], ...]
    """The indexes that lose their bodies, each range from its first to one past its last."""
    forced: bool


class Halt(_Value, frozen=True):
    """Which calls a halt stops: those that match all that it names."""

    tools: tuple[str, ...] = ()
    agent: str | None = None
    tenant: str | None = None


class Forgetting(_Value, frozen=True):
    subject: Subject
    digest: str
    """Of the user or session. It is keyed, so only the keys' holder can tell whose it is."""


class Link(_Value, frozen=True):
    trace_id: str
    span_id: str


class Remembered(_Value, frozen=True):
    """A record's addition to an entry of `remember:`. Its values, if it has any, are sealed."""

    id: str
    key: str
    """Names the entry in one conversation: a keyed digest of that, and a digest of the ID."""
    place: int
    """How many additions came before it."""
    via: Via = "call"
    tool: str | None = None
    """The tool whose result the history held."""
    shadow: bool = False


class Origin(_Value, frozen=True):
    """An earlier record that added to an entry."""

    record: str
    link: Link
    place: int
    via: Via = "call"
    tool: str | None = None
    approvers: tuple[str, ...] = ()


class Recalled(_Value, frozen=True):
    """An entry of `remember:` that a decision read."""

    id: str
    key: str
    count: int
    """How many additions it had."""
    origins: tuple[Origin, ...] = ()


class ResultVerdict(_Value, frozen=True):
    """What a rule on results did to one."""

    action: Literal["withheld", "masked"]
    enforced: bool
    rule: str | None = None
    count: int = 1
    """How many matches it masked."""
    reason: str | None = None


class Facts(_Value, frozen=True, kw_only=True):
    """The `data` of one of our records."""

    tool: str | None = None
    registered: bool = True
    """False if the agent has no tool of that name, which then stays out of span names and labels."""
    hosted: bool = False
    handoff: str | None = None
    """The agent to which the call hands the conversation."""
    mcp_names: tuple[str, ...] = ()
    """See `ToolCall.mcp_names`."""
    correlation: Correlation | None = None
    salt_id: str | None = None
    recorded: Values | None = None
    """The arguments that the policy records in clear, as they ran or would have. See `python_values`."""
    asked: Values | None = None
    """Those of them that a transform changed, as they were before it."""
    sealed: dict[str, str] | None = None
    """The commitment to each value that is encrypted beside the tree. See `log.sealed`."""
    types: dict[str, str] | None = None
    """For each recorded value whose JSON does not say it all. See `evidence.value_types`."""
    complete: tuple[str, ...] = ()
    """`arguments` or `facts`, if the call had none but those on record."""
    judged_at: str | None = None
    """The `now` that the policy was shown, if its rules read that."""
    decision: Verdict | None = None
    shadow: Verdict | None = None
    """What a second policy answered to the same question. It had no effect."""
    approval: Approval | None = None
    attempt: int = 1
    rewritten: bool = False
    """Other middleware changed the model's arguments before the policy saw them."""
    start_id: str | None = None
    ran: Ran | None = None
    executed_identity: str | None = None
    status: Status | None = None
    reason: str | None = None
    error_type: str | None = None
    agent: Agent | None = None
    host: Host | None = None
    workflow: Workflow | None = None
    parent: Parent | None = None
    conversation: Conversation | None = None
    """Left out if the run is its own."""
    resumed_run_id: str | None = None
    best_effort: bool = False
    """In a run's records: its worker goes on while the log is down."""
    setup: Setup | None = None
    offered: tuple[OfferedTool, ...] = ()
    counters: Counters | None = None
    """What a run had spent when it ended. In a call's records, what its rules were shown."""
    counts_with: str | None = None
    """In a run's records: the earlier run whose counters it shares, as the iterations of a loop do."""
    actor: str | None = None
    count: int | None = None
    policy: PolicyText | None = None
    rotation: Rotation | None = None
    passkey: Passkey | None = None
    assertion: Assertion | None = None
    pruning: Pruning | None = None
    forgetting: Forgetting | None = None
    limits: tuple[Share, ...] = ()
    recalled: tuple[Recalled, ...] = ()
    remembered: tuple[Remembered, ...] = ()
    unmatched: tuple[str, ...] = ()
    """The flags of this tool whose `when` was false, so that the call's result in a history sets none."""
    result_rules: tuple[ResultVerdict, ...] = ()
    halt: Halt | None = None
    halt_id: str | None = None
    """The `log.halted` record of the halt that stopped this call, or that is lifted."""
    endorsement: str | None = None
    """A signed note by which the log's key authorises a rotation or a pruning."""
    gaps: Gaps


class Span(_Value, frozen=True):
    """What it takes to rebuild a record's span. The span ends at the time of its last record."""

    start: str
    name: str = ""
    parent_id: str | None = None
    links: tuple[Link, ...] = ()
    traced: bool = True
    """False if no tracer made the span, so its IDs are the log's own."""


class _Envelope(msgspec.Struct, frozen=True, gc=False):
    v: int
    id: str
    time: str
    event: str
    run_id: str | None
    session_id: str | None
    trace_id: str
    span_id: str
    span: Span
    service: str | None
    environment: str | None


class Record(_Envelope, frozen=True):
    data: Facts
    """Only the gaps for an application's record, whose own `data` is only in the stored bytes."""

    @property
    def is_ours(self) -> bool:
        return self.event.startswith(OUR_PREFIXES)

    @property
    def link(self) -> Link:
        return Link(self.trace_id, self.span_id)


class _ApplicationData(_Value, frozen=True):
    gaps: Gaps = {}


class _ApplicationRecord(_Envelope, frozen=True):
    data: _ApplicationData


class Lookup(NamedTuple):
    """The columns by which a store finds a record. A left-out ID is there as `sha256:<hex>`."""

    id: str
    time: str
    event: str
    run_id: str | None
    trace_id: str
    session_id: str | None
    call_id: str | None
    occurrence_id: str | None
    request_id: str | None
    tool: str | None
    outcome: str | None


_encode = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(Record).decode
_decode_application = msgspec.json.Decoder(_ApplicationRecord).decode
_decode_value = msgspec.json.Decoder(float_hook=Decimal).decode


def encode(record: Record, application_data: Mapping[str, Any] | None = None) -> bytes:
    """The bytes to store. They are the Merkle leaf, and are never derived again."""
    if application_data is not None:
        record = msgspec.structs.replace(record, data=application_data)
    body = _encode(record)
    if len(body) > MAX_RECORD_BYTES:
        raise ValueError(f"the record takes {len(body):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
    return body


def decode(body: bytes) -> Record:
    """Read stored bytes. Raises ValueError if they are no record."""
    try:
        record = _decode_record(body)
        if record.event.startswith(OUR_PREFIXES):
            return record
    except msgspec.ValidationError:
        if _decode_application(body).event.startswith(OUR_PREFIXES):
            raise
    foreign = _decode_application(body)
    fields: dict[str, Any] = msgspec.structs.asdict(foreign) | {"data": Facts(gaps=foreign.data.gaps)}
    return Record(**fields)


def python_value(text: bytes | msgspec.Raw) -> Any:
    """A recorded or unsealed value. A number is an `int`, or a `Decimal` with the digits that were stored."""
    return _decode_value(text)


def python_values(values: Values | None) -> dict[str, Any]:
    """`Facts.recorded` or `Facts.asked`, by dotted name."""
    return {name: _decode_value(text) for name, text in values.items()} if values else {}


def lookup(record: Record) -> Lookup:
    facts = record.data
    correlation, gaps = facts.correlation, facts.gaps
    session_id = record.session_id
    call_id = correlation.call_id if correlation else None
    occurrence_id = correlation.occurrence_id if correlation else None
    request_id = facts.approval.request_id if facts.approval else None
    if gaps:
        session_id = _left_out(gaps, "session_id") if session_id is None else session_id
        call_id = _left_out(gaps, "call_id") if call_id is None else call_id
        occurrence_id = _left_out(gaps, "occurrence_id") if occurrence_id is None else occurrence_id
        request_id = _left_out(gaps, "request_id") if request_id is None else request_id
    columns = (
        record.id,
        record.time,
        record.event,
        record.run_id,
        record.trace_id,
        session_id,
        call_id,
        occurrence_id,
        request_id,
        facts.tool,
        facts.decision.outcome if facts.decision else None,
    )
    return tuple.__new__(Lookup, columns)  # half the cost of `Lookup(...)`, on every write and in `verify`


def _left_out(gaps: Gaps, field: str) -> str | None:
    gap = gaps.get(field)
    return "sha256:" + gap.sha256 if gap and gap.sha256 else None


class Site(_Value, frozen=True):
    """Where records are made: the run, the span and the service that they share."""

    run_id: str | None
    link: Link
    start: str
    parent_id: str | None
    traced: bool
    service: str | None
    environment: str | None

    def record(self, event: Event, facts: Facts, links: tuple[Link, ...] = ()) -> Record:
        if facts.recalled:
            earlier = (origin.link for recalled in facts.recalled for origin in recalled.origins)
            links = tuple(dict.fromkeys((*links, *earlier)))
        span = Span(self.start, span_name(event.value, facts), self.parent_id, links, self.traced)
        return self._record(event, facts, span)

    def end_of(self, start: Record, event: Event, **changes: Any) -> Record:
        """The record that ends `start`. It repeats the start's data and span, but for what is remembered."""
        changes["recalled"] = changes["remembered"] = ()
        return self._record(
            event, msgspec.structs.replace(start.data, start_id=start.id, **changes), start.span
        )

    def _record(self, event: Event, facts: Facts, span: Span) -> Record:
        session_id = facts.correlation.session_id if facts.correlation else None
        ids = (self.run_id, session_id, self.link.trace_id, self.link.span_id)
        return Record(FORMAT, new_id(), now(), event.value, *ids, span, self.service, self.environment, facts)


def span_name(event: str, facts: Facts) -> str:
    """A timeline shows names alone, so the name starts with what was decided."""
    decision = facts.decision
    if event == Event.RUN_HANDED_OFF:
        verb, subject = "handoff", facts.handoff
    elif event.startswith("run."):
        # Not the agent's ID, which MAF makes up anew for each instance.
        # Nor a workflow's name, which is often that of one instance.
        unnamed = "workflow" if facts.workflow else None
        verb, subject = "run", facts.agent.name if facts.agent else unnamed
        if decision and decision.outcome == "deny":
            verb = "deny run" if decision.enforced else "would_deny run"
    else:
        verb, subject = event, facts.tool if facts.registered else None
        if decision and event != Event.APPROVAL_REFUSED:
            verb = "transform" if decision.transformed and decision.outcome == "allow" else decision.outcome
            if not decision.enforced and verb != "allow":
                verb = "would_" + verb
            elif event == Event.TOOL_STARTED and facts.approval and facts.approval.grant_record:
                verb = "approved"
    return f"{verb} {subject}" if subject else verb


def untraced(
    event: str, facts: Facts, *, session_id: str | None = None, trace_id: str | None = None
) -> Record:
    """A record that belongs to no run and has no live span."""
    at, event = now(), str(event)
    span = Span(start=at, name=event, traced=False)
    trace_id = trace_id or os.urandom(16).hex()
    return Record(
        FORMAT, new_id(), at, event, None, session_id, trace_id, os.urandom(8).hex(), span, None, None, facts
    )


_random: deque[str] = deque()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.clear)


def random_hex() -> str:
    """128 random bits. They are fetched in bulk, since each fetch hands the GIL to the log's writer."""
    while True:
        try:
            return _random.popleft()
        except IndexError:
            _random.extend(os.urandom(4096).hex(" ", 16).split())


def new_id() -> str:
    """A version 7 UUID. Its time prefix keeps index inserts on one page however large the log is."""
    clock, noise = f"{time.time_ns() // 1_000_000:012x}", random_hex()
    variant = "89ab"[int(noise[3], 16) & 3]
    return f"{clock[:8]}-{clock[8:]}-7{noise[:3]}-{variant}{noise[4:7]}-{noise[7:19]}"


def timestamp(moment: datetime) -> str:
    """UTC at a fixed width, so that timestamps sort as text."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def now() -> str:
    seconds, fraction = divmod(time.time_ns(), 10**9)
    return f"{_second(seconds)}.{fraction // 1000:06}Z"


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))[:19]


def nanoseconds(stamp: str) -> int:
    return (datetime.fromisoformat(stamp) - _EPOCH) // _MICROSECOND * 1000
