"""What a policy lets into a call's records: the arguments that it names, and its verdict."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.decision import FixedReason
from maf_audit.evidence.facts import DECISION_REASON, LIMIT, SHADOW_REASON, Correlation, Facts, Verdict
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_name, fingerprint
from maf_audit.evidence.share import SEALED, Share
from maf_audit.gate.call import Arguments, Call
from maf_audit.gate.kept_values import KeptValues
from maf_audit.gate.shadow import Shadow
from maf_audit.log.change import Change, SealedRow
from maf_audit.log.sealed import Opening, Owner, row_of
from maf_audit.log.signing import Keys
from maf_audit.policy.judge import Charge, Ruling, Snapshot
from maf_audit.policy.recording import Recording, facts_for, names_for, seals_any, wants_clear_reason

MAX_REASON = 1000


class Recorder:
    """For one run. A record's facts have only the commitment, so a sealed value waits here for its write."""

    def __init__(self) -> None:
        self.unwritten: dict[str, Opening] = {}
        self.requests: dict[str | None, Facts] = {}
        """Those that the run has tried to use, by their record's ID. Who asked owns what is said of them."""

    def verdicts(
        self,
        recording: Recording,
        tool: str,
        ruling: Ruling | None,
        shadow: Shadow | None,
        gaps: Gaps,
        *,
        transformed: bool = False,
    ) -> dict[str, Any]:
        """`decision`, `shadow` and `sealed` of a record's facts."""
        in_clear = bool(recording) and wants_clear_reason(recording, tool)
        fields: dict[str, Any] = {}
        sealed = {}
        if ruling:
            fields["decision"], hidden = _verdict(ruling, transformed, in_clear, gaps)
            if hidden:
                sealed[DECISION_REASON] = self._seal(msgspec.json.encode(hidden))
        if shadow:
            its_gaps: Gaps = {}
            fields["shadow"], hidden = _verdict(shadow.ruling, shadow.transformed, in_clear, its_gaps)
            gaps.update((f"shadow.{field}", gap) for field, gap in its_gaps.items())
            if hidden:
                sealed[SHADOW_REASON] = self._seal(msgspec.json.encode(hidden))
        fields["sealed"] = sealed or None
        return fields

    def arguments(
        self, recording: Recording, call: Call, final: Arguments | None, asked: Arguments | None, gaps: Gaps
    ) -> dict[str, Any]:
        """The facts that hold the values which `recording` names. What is left out joins `gaps`."""
        kept = KeptValues(gaps, self._seal)
        names = names_for(recording, call.tool)
        if names:
            if final is None or asked is None:
                kept.none_of(names, Gap("not_reported"))
            elif not (call.registered or call.hosted):  # only the tool's own types say what is secret
                kept.none_of(names, Gap("unknown_tool"))
            else:
                kept.arguments(names, final, asked, call)
        fact_names = facts_for(recording, call.tool)
        if fact_names:
            kept.facts(fact_names, call.caller.host_facts)
        if names or fact_names:
            return kept.fields()
        return {}

    def shares(
        self, policy: Snapshot, tool: str, charges: Sequence[Charge]
    ) -> tuple[tuple[Share, ...], dict[str, str]]:
        """`limits` of a call's facts, and what joins `sealed`. An amount is as secret as its parts."""
        sums = {}
        if policy.recording:
            sums = {limit.id: limit.sum for limit in policy.limits}
        shares, sealed = [], {}
        for share, _ in charges:
            summed = sums.get(share.id)
            if summed and seals_any(policy.recording, tool, (read.path for read in summed.reads)):
                sealed[LIMIT + share.id] = self._seal(share.amount.encode())
                shares.append(replace(share, amount=SEALED))
            else:
                shares.append(share)
        return tuple(shares), sealed

    def _seal(self, value: bytes) -> str:
        opening = Opening.of(value)
        commitment = opening.commitment
        self.unwritten[commitment] = opening
        return commitment

    def with_rows(self, change: Change, keys: Keys, around: Sequence[Facts]) -> Change:
        """`change` with the rows that its records commit to.

        `around` are the facts of the runs that this one is inside or goes on for. Those own them too.
        """
        rows: dict[str, SealedRow] = {}
        for record in change.records:
            for name, commitment in (record.data.sealed or {}).items():
                if commitment not in rows and (opening := self.unwritten.get(commitment)):
                    approval = record.data.approval
                    asked = None
                    if approval:
                        asked = self.requests.get(approval.request_record)
                    sources = filter(None, (record.data, asked, *around))
                    owners = [owner for facts in sources for owner in Owner.all_of(facts)]
                    rows[commitment] = row_of(keys, record, name, opening, owners)
        otherwise = change.otherwise and self.with_rows(change.otherwise, keys, around)
        return change._replace(effects=[*change.effects, *rows.values()], otherwise=otherwise)

    def written(self, change: Change) -> None:
        """A later record that repeats a commitment must not bring back a value that was erased meanwhile."""
        for effect in change.effects:
            if isinstance(effect, SealedRow):
                self.unwritten.pop(effect.key, None)


def _verdict(ruling: Ruling, transformed: bool, in_clear: bool, gaps: Gaps) -> tuple[Verdict, str | None]:
    """`ruling` as it may be recorded, and its reason if that must be sealed: code may quote the call."""
    decision, hidden = ruling.decision, None
    if decision.reason:
        reason = " ".join(decision.reason.split())
    else:
        reason = None
    if reason and (len(reason) > MAX_REASON or not reason.isprintable()):
        gaps["reason"] = Gap("too_long" if reason.isprintable() else "not_printable")
        reason = None
    elif reason and not (in_clear or isinstance(decision.reason, FixedReason)):
        reason, hidden = None, reason
    rule = None
    if decision.rule is not None:
        rule = checked_name("rule", decision.rule, gaps)
    if ruling.later_version is not None:
        # We can't tell a policy that decided and then reloaded from one that reloaded first.
        gaps["policy_version"] = Gap("changed_while_deciding", fingerprint(ruling.later_version))
    version = None
    if ruling.version is not None:
        version = checked_name("policy_version", ruling.version, gaps)
    verdict = Verdict(
        decision.outcome,
        ruling.enforced,
        transformed,
        ruling.source,
        rule,
        reason,
        version,
        textless=ruling.textless,
    )
    return verdict, hidden


def with_engine(correlation: Correlation | None, ruling: Ruling, gaps: Gaps) -> Correlation | None:
    """`correlation` with an outside engine's own identities beside ours."""
    engine = ruling.decision.engine
    if correlation is None or engine is None:
        return correlation
    values = {
        "engine": engine.name,
        "engine_input_identity": engine.input_identity,
        "engine_enforced_identity": engine.enforced_identity,
    }
    checked = {field: checked_id(field, value, gaps) for field, value in values.items() if value is not None}
    return replace(correlation, **checked)
