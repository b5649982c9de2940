"""One worker's memory of the tools that its agents were offered, so that each is looked at once."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from maf_audit.evidence.facts import OfferedTool
from maf_audit.policy.judge import Judge
from maf_audit.policy.parts import is_glob, nearest
from maf_audit.policy.rules import tool_rules

logger = logging.getLogger("maf_audit")

T = TypeVar("T")

_MAX_BYTES = 256 * 1024
"""For one record. What does not fit waits for the next run."""
_MAX_REMEMBERED = 10_000
_MAX_UNSENT = 16
_NEAR_MISS = 0.85

_Offer = tuple[str | None, str, Judge]
"""An agent's name, the digest of its tools, and the policy that they were held against."""


class Offers:
    def __init__(self) -> None:
        self._settled: set[_Offer] = set()
        self._unsent: dict[_Offer, list[OfferedTool]] = {}
        """Until the end of a run has taken them."""
        self._sent: set[bytes] = set()
        self._names: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def new_among(
        self, agent: str | None, digest: str, judge: Judge, describe: Callable[[], Sequence[OfferedTool]]
    ) -> list[OfferedTool]:
        """Those of a turn's tools that this worker has not sent to the log. `digest` is of them all."""
        offer = agent, digest, judge
        if offer in self._settled:
            return []
        unsent = self._unsent.get(offer)
        if unsent:
            return unsent
        tools = describe()
        self._warn_of_near_misses(judge, tools)
        return self._keep_unsent(offer, tools)

    def take(self, tools: Sequence[OfferedTool]) -> list[OfferedTool]:
        """As many of `tools` as one record may have. They count as sent."""
        taken, room = [], _MAX_BYTES
        for tool in tools:
            text = msgspec.json.encode(tool)
            if text not in self._sent and len(text) <= room:
                room -= len(text)
                taken.append(tool)
                _remember(self._sent, text)
        for offer, unsent in self._unsent.copy().items():
            self._keep_unsent(offer, unsent)
        return taken

    def _keep_unsent(self, offer: _Offer, tools: Sequence[OfferedTool]) -> list[OfferedTool]:
        unsent = [tool for tool in tools if msgspec.json.encode(tool) not in self._sent]
        self._unsent.pop(offer, None)
        if not unsent:
            _remember(self._settled, offer)
        elif len(self._unsent) < _MAX_UNSENT:
            self._unsent[offer] = unsent
        return unsent

    def _warn_of_near_misses(self, judge: Judge, tools: Sequence[OfferedTool]) -> None:
        """A misspelt allow rule shows at once. A misspelt deny rule lets the tool run."""
        for tool in tools:
            for name in (tool.name, *tool.mcp_names):
                _remember(self._names, name)
        denying = (
            rule for rules in judge.rules for rule in tool_rules(rules) if rule.decision.outcome == "deny"
        )
        for rule in denying:
            uncovered = [tool.name for tool in tools if not rule.covers(tool.name, tool.mcp_names)]
            for typed in rule.names:
                if is_glob(typed) or typed in self._names or (rule.id, typed) in self._warned:
                    continue
                meant = nearest(typed, uncovered, _NEAR_MISS)
                if meant:
                    self._warned.add((rule.id, typed))
                    logger.warning(
                        "The rule %s denies the tool %s, which the agent does not have. Did you mean %r?",
                        *(rule.id, typed, meant),
                    )


def _remember(memory: set[T], item: T) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory.add(item)
