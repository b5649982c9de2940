"""What is decided about one try of a call, from the arguments that reach the gate."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from maf_audit.evidence.decision import ToolCall
from maf_audit.evidence.digest import Undigestible, canonical, detach
from maf_audit.evidence.identity import Gap, Gaps, checked_id
from maf_audit.evidence.record import Correlation, Facts
from maf_audit.middleware import binding
from maf_audit.middleware.arguments import Arguments, same
from maf_audit.middleware.call import Call
from maf_audit.policy.judge import Ruling


class Evaluation:
    def __init__(self, call: Call, asked: Arguments, arrived: dict[str, Any], attempt: int) -> None:
        """`asked` is what the model or the request says, and `arrived` what other middleware made of it."""
        self.call = call
        self.asked = asked
        self._attempt = attempt
        self._gaps: Gaps = {}
        self._seen: str | None = None
        self.identity: str | None = None
        """Of the action that would run."""
        self.ruling: Ruling | None = None
        self.rewritten = self.transformed = False
        self.judged = self.enforced = asked
        try:
            self._seen = self.identity = call.identity(arrived)
            self.rewritten = self._seen != call.identity(asked.final)
            if self.rewritten:
                self._judge_instead(Arguments.of(call.tool, detach(arrived)))
        except Undigestible as error:
            self._seen = self.identity = None
            self._gaps["input_identity"] = Gap(error.code)
            self.ruling = Ruling.denial("limit", str(error).capitalize())

    def recall_original(self) -> None:
        """A request shows transformed arguments. The policy must not transform those a second time."""
        note = self.call.content.additional_properties.get(binding.NOTE)
        if isinstance(note, Mapping) and "original" in note and not (self.rewritten or self.ruling):
            self._judge_instead(Arguments.of(self.call.tool, json.loads(note["original"])))

    async def decide(self) -> Ruling:
        call, services = self.call, self.call.run.services
        if self.ruling is None and (gap := call.gaps.get("call_id")) and services.denies(gap):
            self.ruling = Ruling.denial("identity", f"The call's ID is not valid ({gap.reason})")
        if self.ruling is None:
            assert call.tool is not None
            question = ToolCall(
                tool=call.tool.name,
                arguments=detach(self.judged.final),
                call_id=call.call_id,
                occurrence_id=call.occurrence_id,
                **call.run.identity(),
            )
            self.ruling = await call.run.ask(question)
            if self.ruling.decision.arguments is not None and self.ruling.decision.outcome != "deny":
                self._transform(dict(self.ruling.decision.arguments))
        return self.ruling

    @property
    def binds(self) -> bool:
        """Whether the ruling takes effect. Observe mode lifts the policy and the ID rules, and no more."""
        lifted = ("policy", "no_policy", "policy_error", "identity")
        return self.call.run.services.enforcing or (
            self.ruling is not None and self.ruling.source not in lifted
        )

    def overrule(self, ruling: Ruling) -> None:
        """Deny after all, keeping the name of the rule that led here."""
        decision = self.ruling.decision if self.ruling else ruling.decision
        self.ruling = ruling._replace(
            decision=replace(ruling.decision, rule=decision.rule, engine=decision.engine)
        )

    def for_maf(self) -> dict[str, Any]:
        """What to hand to MAF so that the tool gets `enforced.final`. MAF validates only what has changed."""
        untouched = self.enforced is self.asked or same(self.enforced.final, self.asked.final)
        arguments: dict[str, Any] = detach(self.asked.final if untouched else self.enforced.given)
        return arguments

    def facts(self, **changes: Any) -> Facts:
        gaps, verdict = self.call.gaps | self._gaps, None
        if self.ruling:
            judge = self.call.run.services.judge
            verdict = judge.verdict(self.ruling, gaps, enforced=self.binds, transformed=self.transformed)
        fields = {"decision": verdict, "attempt": self._attempt, "rewritten": self.rewritten, "gaps": gaps}
        facts = self.call.facts(self._seen, self.identity, **fields | changes)
        if self.ruling and self.ruling.decision.engine and facts.correlation:
            return msgspec.structs.replace(
                facts, correlation=with_engine(facts.correlation, self.ruling, gaps)
            )
        return facts

    def _judge_instead(self, arguments: Arguments) -> None:
        self.judged = self.enforced = arguments
        self._seen = self.identity = self.call.identity(arguments.final)

    def _transform(self, given: dict[str, Any]) -> None:
        try:
            canonical("", given)  # within the limits, before anything walks it
            if same(given, self.judged.final):
                return
            unvalidated = same(given, self.asked.final)  # MAF takes these for the ones it has validated
            enforced = self.asked if unvalidated else Arguments.of(self.call.tool, detach(given))
            identity = self.call.identity(enforced.final)
        except Undigestible as error:
            self.overrule(Ruling.denial("policy_error", f"The policy's transform is unusable: {error}"))
            return
        self.transformed = identity != self._seen
        if self.transformed and self.binds:
            self.enforced, self.identity = enforced, identity


def with_engine(correlation: Correlation, ruling: Ruling, gaps: Gaps) -> Correlation:
    """`correlation` with an outside engine's own identities beside ours."""
    if (engine := ruling.decision.engine) is None:
        return correlation
    values = {
        "engine": engine.name,
        "engine_input_identity": engine.input_identity,
        "engine_enforced_identity": engine.enforced_identity,
    }
    checked = {field: checked_id(field, value, gaps) for field, value in values.items() if value is not None}
    return msgspec.structs.replace(correlation, **checked)
