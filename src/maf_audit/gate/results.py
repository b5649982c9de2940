"""What a tool returned: judging it, remembering from it, and saying so in the call's end record."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from maf_audit.evidence.copies import detach
from maf_audit.evidence.decision import ToolResult
from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import ResultVerdict
from maf_audit.evidence.record import Record
from maf_audit.gate.judgement import Judgement
from maf_audit.gate.memory import Additions, Memory
from maf_audit.gate.run import Run, error_type
from maf_audit.log.change import Change, Effect
from maf_audit.policy.remember import Found, after_failure
from maf_audit.policy.results import Redactor, Withheld, judge_result
from maf_audit.state.commit import Attempt


def has_use_for_result(judgement: Judgement) -> bool:
    if not (judgement.memories or judgement.policy.judge.result_rules):
        return False
    return _has_rules(judgement) or judgement.remembers_at("result")


def _has_rules(judgement: Judgement) -> bool:
    call, lists = judgement.proposed.call, judgement.policy.judge.result_rules
    return any(rule.covers(call.tool, call.mcp_names) for rules in lists for rule in rules)


class ResultCheck:
    """For one call that has started. It is the gate's `Screen`."""

    def __init__(self, run: Run, judgement: Judgement, start: Record) -> None:
        self._run, self._judgement = run, judgement
        approvers = start.data.approval.names if start.data.approval else ()
        question = judgement.as_started(run, approvers)
        # The tool may change what it is given.
        self._question = dataclasses.replace(question, arguments=detach(question.arguments))
        self._found: dict[Memory, Found] = {}
        self._error_type: str | None = None
        """Of the tool's own error, for which another may stand in."""
        self.enforced = run.services.settings.enforcing
        self.has_rules = _has_rules(judgement)
        self.withheld: Withheld | None = None
        self.redactor: Redactor | None = None

    async def judge(self, result: object) -> None:
        await off_loop(result, self._judge, result)

    async def judge_error(self, error: Exception) -> None:
        self._error_type, text = error_type(error), str(error)
        await off_loop(text, self._apply_rules, dataclasses.replace(self._question, result=text))

    def _apply_rules(self, question: ToolResult) -> None:
        verdict = judge_result(self._judgement.policy.judge.result_rules, question)
        if isinstance(verdict, Withheld):
            self.withheld = verdict
        elif verdict:
            counted = (
                self.redactor.counts if self.redactor else {}
            )  # a tool's parser or override may fail too
            self.redactor = Redactor(verdict)
            self.redactor.counts |= counted

    def _judge(self, result: object) -> None:
        question = dataclasses.replace(self._question, result=result)
        self._apply_rules(question)
        for memory in self._judgement.memories:
            found = self._found[memory] = memory.find("result", question)
            if found.problem and not (memory.is_shadow or self.withheld):
                self.withheld = Withheld(None, found.problem)

    async def record(self, end: Record, effects: Sequence[Effect], *, may_wait: bool) -> Record:
        """Write `end`, with what the call adds. Those additions are durable when this returns."""
        run, plain = self._run, self._with_verdicts(end)
        if not self._judgement.memories or end.data.ran == "no" or not may_wait:
            run.queue(Change([plain], effects))
            return plain
        withheld = self.withheld

        async def plan(attempt: Attempt, additions: Additions) -> Record:
            self.withheld = withheld
            for memory in self._judgement.memories:
                found = self._found.get(memory)
                if end.event == Event.TOOL_FAILED or found is None:
                    found = after_failure(memory.entries, self._question)
                elif found.problem or (withheld and not memory.is_shadow):
                    found = found.only_flags()  # a result that nobody was given vouches for nothing
                problem = await additions.prepare(memory, found)
                if problem and not memory.is_shadow:
                    self.withheld = Withheld(None, problem)
            attempt.effects += effects
            return self._with_verdicts(end)

        return await run.record_with_additions(
            Change([plain], effects), self._judgement.proposed.call.caller, plan
        )

    def _with_verdicts(self, end: Record) -> Record:
        verdicts = []
        if self.withheld:
            verdicts = [ResultVerdict("withheld", self.enforced, self.withheld.rule, 1, self.withheld.reason)]
        elif self.redactor:
            counts = self.redactor.counts.items()
            verdicts = [
                ResultVerdict("masked", self.enforced, rule.id, count) for rule, count in counts if count
            ]
        failed_with = end.data.error_type
        if failed_with == "ErrorWithheld":
            failed_with = self._error_type
        return replace(end, data=replace(end.data, result_rules=tuple(verdicts), error_type=failed_with))
