"""Putting a request on record: MAF's, a provider's, or our own."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agent_framework import Content
from msgspec.structs import replace

from maf_audit.evidence.approval import REPLACEMENT, Pending, pending_key
from maf_audit.evidence.digest import Undigestible
from maf_audit.evidence.identity import Gap, Gaps, checked_id, fingerprint
from maf_audit.evidence.record import Approval, Facts, Record, RequestKind, timestamp
from maf_audit.log.transaction import Transaction
from maf_audit.middleware import binding
from maf_audit.middleware.call import OWN_HANDLE, Call
from maf_audit.telemetry.live import Step


class Request(NamedTuple):
    """A request before it is written."""

    call: Call
    shown: Content
    """The call as the approver sees it."""
    id: object
    kind: RequestKind
    facts: Facts
    step: Step
    replaces: Pending | None = None

    @classmethod
    def by_framework(
        cls, call: Call, request_id: object, kind: RequestKind, replaces: Pending | None = None
    ) -> "Request":
        return cls(call, call.content, request_id, kind, call.as_asked(), call.run.step(), replaces)

    def write(self, txn: Transaction) -> Record:
        """Append the record and, if an approval can be bound to the request, store the pending call."""
        run, gaps = self.call.run, dict(self.facts.gaps)
        facts, earlier = self.facts, self.replaces
        bindable = self._bindable(gaps)
        if earlier is None and (taken := txn.pending(pending_key(self.id))):
            # Nobody can tell any more which of the two calls an answer is for.
            txn.put(taken.moved("ambiguous"))
            gaps["request_id" if self.call.hosted else "occurrence_id"] = Gap(
                "reused", fingerprint(str(self.id))
            )
            facts, bindable = _without_occurrence(facts), False
        terms = Approval(
            request_id=None if self.kind == "held" else checked_id("request_id", self.id, gaps),
            kind=self.kind,
            expires=timestamp(datetime.now(UTC) + run.services.approval_ttl),
            replaces=earlier.request.id if earlier else None,
        )
        record = self.step.record(
            "tool.held" if self.kind == "held" else "approval.requested",
            replace(facts, approval=terms, gaps=gaps),
            earlier.links if earlier else (),
        )
        with suppress(Undigestible):  # such a call is denied when it comes back
            if bindable:
                txn.put(self._pending(record))
        return txn.append(record)

    def _bindable(self, gaps: Gaps) -> bool:
        gap = gaps.get("occurrence_id")
        own = str(self.id).startswith(OWN_HANDLE)
        return self.facts.salt_id is not None and bool(self.id) and (gap is None or own)

    def _pending(self, record: Record) -> Pending:
        run = self.call.run
        bound, note = binding.digests(run.services.journal.keys, self.call.salt_id, self.shown)
        return Pending(
            key=pending_key(self.id),
            request_key=fingerprint(str(self.id)),
            request=record,
            binding=bound,
            note=note,
            tenant=run.tenant,
            policy_version=run.services.judge.version,
            counters=run.counters,
            round=self.replaces.round + 1 if self.replaces else 1,
        )


def own_request(
    call: Call, arguments: str | Mapping[str, Any] | None, original: str | None, *, again: bool
) -> Content:
    """The content that pauses a run. `original` is the JSON of what a transform started from."""
    handle = call.content.id if call.occurrence_id or call.gaps["occurrence_id"] == Gap("reissued") else None
    handle = handle or OWN_HANDLE + uuid.uuid4().hex
    # MAF binds an old answer to a new request for the same occurrence, unless that has its mark.
    request_id = f"{handle}{REPLACEMENT}{uuid.uuid4().hex}" if again else handle
    properties = {
        key: value for key, value in call.content.additional_properties.items() if key != binding.NOTE
    }
    if again or original:
        properties[binding.NOTE] = {"request_id": request_id} | ({"original": original} if original else {})
    shown = Content(
        "function_call",
        id=handle,
        call_id=call.content.call_id,
        name=call.content.name,
        arguments=arguments,
        additional_properties=properties,
    )
    mark = {"_replacement_approval_request": True} if again else None
    return Content.from_function_approval_request(request_id, shown, additional_properties=mark)


def _without_occurrence(facts: Facts) -> Facts:
    assert facts.correlation is not None
    return replace(facts, correlation=replace(facts.correlation, occurrence_id=None))
