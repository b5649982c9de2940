"""One `agent.run`: whom it is for, what it has spent, and its way to the policy."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from maf_audit.evidence.decision import Counters, RunInput, ToolCall
from maf_audit.evidence.digest import Undigestible
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, OfferedTool, Setup, Status
from maf_audit.evidence.identity import Gap, checked_name
from maf_audit.evidence.record import Record
from maf_audit.gate.budget import Budget, WatchedCounters
from maf_audit.gate.call import Arguments, Call
from maf_audit.gate.caller import Caller
from maf_audit.gate.host import Asserted
from maf_audit.gate.memory import EntryKeys, Memory
from maf_audit.gate.run_log import RunLog
from maf_audit.gate.services import Services
from maf_audit.log.change import Change
from maf_audit.policy.judge import Judge, Ruling, Snapshot
from maf_audit.state.approvals.request import Request
from maf_audit.state.tools import with_tools


class Run(RunLog):
    def __init__(
        self, services: Services, caller: Caller, budget: Budget, within: "Run | None" = None
    ) -> None:
        super().__init__(services, caller, within)
        self.asserted: Asserted | None = None
        """What the host said of this very run. `caller` may be whoever it goes on for."""
        self.only_answers = False
        """Its input has nothing new but answers and results."""
        self.budget = budget
        budget.first_run = budget.first_run or self.id
        self.notes_for_errors: dict[str | None, list[str]] = {}
        """By a call's ID, what the model is yet to read beside that call's error."""
        self.offered: list[OfferedTool] = []
        """Those of its tools that the log may lack."""
        self.setup: Setup | None = None
        """As it is configured, and from the model's first turn on, as the last turn was given it."""
        self.status: Status | None = None
        """How it ended, once it has. A task that it started may still make calls."""
        self._start: Record | None = None
        self._entry_keys: tuple[Caller | None, dict[Judge, EntryKeys]] = None, {}
        """Of the last caller that needed them. Most calls of a run have the same."""
        self._judges: set[Judge] = set()

    # Its first and last records.

    def began_with(self, first: Record) -> None:
        """`first` is on its way to the log. A denial of the input is the run's only record."""
        if first.event == Event.RUN_DENIED:
            self.span.end(first)
        else:
            self._start = first

    def finish(self, status: Status, error: str | None = None) -> None:
        self.status = status
        if not self.span.ended:  # as it has if the input was denied
            # It has no start if it was cut short while its input was judged.
            start = self._start or self.record_start(self.caller.facts)
            if self.fault:
                status, error = "failed", error_type(self.fault)
            changes = {"status": status, "error_type": error, "counters": self.budget.counters}
            end = self.span.site.end_of(start, Event.RUN_FINISHED, setup=self.setup, **changes)
            tools = self.offered and self.services.offers.take(self.offered)
            self.queue(with_tools(end, tools) if tools else Change([end]))
            self.span.end(start, end)
        self.services.judge.run_finished(self.id, *self._judges)

    def record_start(self, facts: Facts) -> Record:
        self._start = self.new_start(facts)
        self.queue(Change([self._start]))
        return self._start

    def new_start(self, facts: Facts) -> Record:
        if self.services.settings.approval_wait:
            facts = replace(facts, may_wait=True)
        if self.budget.first_run != self.id:
            facts = replace(facts, counts_with=self.budget.first_run)
        facts = replace(facts, setup=self.setup, best_effort=bool(self.services.outage))
        return self.span.site.record(Event.RUN_STARTED, facts)

    def resume(self, request: Request) -> None:
        """Go on for the run that asked. Only a user who says something new takes the conversation over."""
        self.budget.take_over(request.counters)
        caller = self.caller
        if self.only_answers or caller.user is None:
            self.caller = caller.going_on_from(request, self.keys)
        else:
            self.caller = caller._replace(around=(*caller.around, request.asked.data))

    # Its calls.

    def unjudged(self, call: Call, arguments: Arguments | None, **changes: Any) -> Facts:
        """The facts of a call that no policy has seen."""
        gaps, identity = call.caller.facts.gaps | call.gaps, None
        try:
            identity = arguments and call.identity(arguments.final)
        except Undigestible as error:
            gaps["input_identity"] = Gap(error.code)
        recording = self.services.judge.recording
        if recording:
            changes |= self.recorder.arguments(recording, call, arguments, arguments, gaps)
        return call.facts(identity, identity, gaps=gaps, **changes)

    # The policy.

    def policy(self) -> Snapshot:
        """The policy in force, for one call or input. It is told of the run's end even if it is replaced."""
        judge = self.services.judge
        self._judges.add(judge)
        return judge.snapshot()

    def shadow(self) -> Judge | None:
        judge = self.services.shadow
        if judge:
            self._judges.add(judge)
        return judge

    async def ask_policy(self, policy: Snapshot, question: ToolCall | RunInput) -> Ruling:
        metrics, began = self.services.telemetry.metrics, time.perf_counter()
        ruling = await policy.ask(question)
        metrics.record_since(metrics.policy_time, began)
        return ruling

    async def ask_and_count(
        self,
        policy: Snapshot,
        question: Callable[[Counters, type[Counters]], ToolCall],
        counts: Callable[[Ruling], bool],
    ) -> tuple[Ruling, Counters]:
        """Ask about a call, and count it if the ruling `counts`. An answer from old counters is void.

        Returns the ruling, and the counters that the policy was shown.
        """
        judge, budget = policy.judge, self.budget
        while True:
            async with budget.policy_lock() if judge.reads_counters else nullcontext():
                counters = budget.counters
                call = question(counters, WatchedCounters if policy.may_suspend else Counters)
                ruling = await self.ask_policy(policy, call)
                unread = isinstance(call.counters, WatchedCounters) and not call.counters.was_read
                judge.reads_counters |= policy.may_suspend and not unread
                if budget.count_call(None if unread else counters, call.tool if counts(ruling) else None):
                    return ruling, counters

    # What its conversation remembers.

    def memories(self, judge: Judge, caller: Caller, *, is_known: bool = True) -> tuple[Memory, ...]:
        """Of the policy in force and of the shadow, if they remember anything."""
        shadow = self.services.shadow
        if not (judge.remember or (shadow and shadow.remember)):
            return ()
        last_caller, known = self._entry_keys  # in one step, since a sandbox calls from another thread
        if last_caller is not caller or not is_known:
            known = {}
            self._entry_keys = (caller if is_known else None), known
        memories = []
        for each, is_shadow in ((judge, False), (shadow, True)):
            if not (each and each.remember):
                continue
            if each not in known:
                name = caller.conversation_name if is_known else None
                known[each] = EntryKeys.of(self.keys, each, name, shadow=is_shadow)
            memories.append(Memory(self.services.copies, known[each], each, shadow=is_shadow))
        return tuple(memories)


def error_type(error: BaseException | None) -> str | None:
    if error is None:
        return None
    return checked_name("error_type", type(error).__name__, {}) or "Exception"
