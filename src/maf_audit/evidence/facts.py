"""The `data` of our records, and its parts. The manual describes each field for readers of the JSON."""

from decimal import Decimal
from typing import Any, Literal

import msgspec

from maf_audit.evidence.decision import Counters, Outcome
from maf_audit.evidence.identity import Gap, Gaps
from maf_audit.evidence.share import Share
from maf_audit.evidence.terms import Terms

FRAMEWORK = "microsoft-agent-framework"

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
ANY_TOOL = "*"
UNCHECKED: Gaps = {"log": Gap("unreachable")}
"""The gap of a record that went ahead of the log, and so was not checked against its halts and totals."""


class Part(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A part of a record. A field that has its default is left out of the JSON."""


class Correlation(Part, frozen=True):
    framework: str
    session_id: str | None = None
    call_id: str | None = None
    occurrence_id: str | None = None
    input_identity: str | None = None
    enforced_identity: str | None = None
    engine: str | None = None
    engine_input_identity: str | None = None
    engine_enforced_identity: str | None = None


class Verdict(Part, frozen=True):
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
    textless: bool = False
    """The version has a digest that is not of rules, such as a manifest's. The log has no text for that."""


def digests_in(version: str | None) -> list[str]:
    """The parts of a policy's version that look like the version of a rules file."""
    return [part for part in (version or "").split("+") if part.startswith("sha256:")]


class Agent(Part, frozen=True):
    id: str | None = None
    name: str | None = None


class Host(Part, frozen=True):
    """Coordinates that the host asserted. Nothing here was checked beyond its form."""

    asserted_by: str
    tenant: str | None = None
    user: str | None = None
    workflow_id: str | None = None
    checkpoint_id: str | None = None
    request_id: str | None = None
    resumed_by: str | None = None
    """The user whom the host named, if the run only answered a request and so went on for who asked."""


class Workflow(Part, frozen=True):
    """Where in a workflow MAF's own spans placed the run."""

    name: str | None = None
    executor: str | None = None


class Parent(Part, frozen=True):
    """The tool call inside which a run started, or another call was made."""

    run_id: str
    start_id: str
    occurrence_id: str | None = None


class Conversation(Part, frozen=True):
    """The outermost run of a piece of work. Sub-agents and resumed runs belong to it."""

    run_id: str
    session_id: str | None = None


class Binding(Part, frozen=True):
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


class Changed(Part, frozen=True):
    """How approvers have changed a call."""

    names: tuple[str, ...]
    """The arguments that are no longer as the agent asked."""
    by: tuple[str, ...]
    number: int = 0
    """How often this request was changed. It is 0 if the request is for a call that was changed before."""


class Approval(Part, frozen=True):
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


class Setup(Part, frozen=True):
    """What a run ran on. The digests are keyed: they show a change, and nothing of the content."""

    model: str | None = None
    instructions: str | None = None
    tools: str | None = None


class OfferedTool(Part, frozen=True):
    """A tool that a model was offered. It has none of the tool's descriptions or defaults."""

    name: str
    agent: str | None = None
    server: str | None = None
    """The name of its MCP server."""
    parameters: dict[str, str] | None = None
    """Their types, by dotted name. None if the tool does not say."""
    mcp_names: tuple[str, ...] = ()


class PolicyText(Part, frozen=True):
    version: str
    text: str


class Rotation(Part, frozen=True):
    """Verifier keys in signed-note form."""

    previous: str
    current: str


class Passkey(Part, frozen=True):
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


class Assertion(Part, frozen=True):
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


class Pruning(Part, frozen=True):
    before: str
    ranges: tuple[tuple[int, int], ...]
    """The indexes that lose their bodies, each range from its first to one past its last."""
    forced: bool


class Halt(Part, frozen=True):
    """Which calls a halt stops: those that match all that it names."""

    tools: tuple[str, ...] = ()
    agent: str | None = None
    tenant: str | None = None


class Forgetting(Part, frozen=True):
    subject: Subject
    digest: str
    """Of the user or session. It is keyed, so only the keys' holder can tell whose it is."""


class Link(Part, frozen=True):
    trace_id: str
    span_id: str


class Remembered(Part, frozen=True):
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


class Origin(Part, frozen=True):
    """An earlier record that added to an entry."""

    record: str
    link: Link
    place: int
    via: Via = "call"
    tool: str | None = None
    approvers: tuple[str, ...] = ()


class Recalled(Part, frozen=True):
    """An entry of `remember:` that a decision read."""

    id: str
    key: str
    count: int
    """How many additions it had."""
    origins: tuple[Origin, ...] = ()


class ResultVerdict(Part, frozen=True):
    """What a rule on results did to one."""

    action: Literal["withheld", "masked"]
    enforced: bool
    rule: str | None = None
    count: int = 1
    """How many matches it masked."""
    reason: str | None = None


class Facts(Part, frozen=True, kw_only=True):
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
    may_wait: bool = False
    """In a run's records: a call of it that cannot pause would wait in place for an approval."""
    best_effort: bool = False
    """In a run's records: its worker goes on while the log is down."""
    history: tuple[str, ...] = ()
    """In a run's records: the tools whose results came in its input. `ANY_TOOL` if they cannot be named."""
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


_decode_value = msgspec.json.Decoder(float_hook=Decimal).decode


def python_value(text: bytes | msgspec.Raw) -> Any:
    """A recorded or unsealed value. A number is an `int`, or a `Decimal` with the digits that were stored."""
    return _decode_value(text)


def python_values(values: Values | None) -> dict[str, Any]:
    """`Facts.recorded` or `Facts.asked`, by dotted name."""
    if not values:
        return {}
    return {name: _decode_value(text) for name, text in values.items()}
