"""The tools that a log knows: those that agents were offered, and those that were called."""

from collections.abc import Iterable
from typing import NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import OfferedTool
from maf_audit.evidence.record import Record
from maf_audit.log.source import Source, StoreSource
from maf_audit.state.tools import stored_tools

_MOST_NAMES = 10_000


class KnownTools(NamedTuple):
    """Each version of each tool."""

    versions: list[OfferedTool]
    has_all: bool
    """False if a run was offered tools that are not described here."""

    @property
    def names(self) -> set[str]:
        return {tool.name for tool in self.versions}


def known_tools(source: Source, records: Iterable[Record]) -> KnownTools:
    is_store = isinstance(source, StoreSource)
    if isinstance(source, StoreSource):
        described = list(stored_tools(source.store))
    else:
        described = []
    called: dict[str, OfferedTool] = {}
    agents, described_agents = set(), {tool.agent for tool in described}
    lacks_descriptions = False
    for record in records:
        facts = record.data
        # A database keeps them through pruning. Elsewhere they went with their records.
        lacks_descriptions |= record.event == Event.LOG_PRUNED and not is_store
        described += () if is_store else facts.offered
        described_agents.update(tool.agent for tool in facts.offered)
        if record.event == "run.finished" and facts.setup and facts.setup.tools:
            agents.add(facts.agent.name if facts.agent else None)
        is_real = facts.registered or facts.hosted  # else the model has made it up
        if facts.tool and is_real and facts.tool not in called and len(called) < _MOST_NAMES:
            called[facts.tool] = OfferedTool(facts.tool, mcp_names=facts.mcp_names)
    names = {tool.name for tool in described}
    versions = [*described, *(tool for name, tool in called.items() if name not in names)]
    return KnownTools(versions, bool(described) and agents <= described_agents and not lacks_descriptions)
