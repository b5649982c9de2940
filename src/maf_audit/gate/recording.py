"""Putting the arguments that a policy names into a call's records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from maf_audit.evidence.identity import Gap, Gaps
from maf_audit.evidence.record import ASKED, RECORDED, Facts
from maf_audit.evidence.values import MAX_CLEAR_BYTES, MAX_SEALED_BYTES, value_at
from maf_audit.log.change import Change, SealedRow
from maf_audit.log.sealed import Opening, Owner, row_of
from maf_audit.log.signing import Keys
from maf_audit.policy.recording import MAX_NAMES


class Recorder:
    """For one run. A record's facts have only the commitment, so a sealed value waits here for its write."""

    def __init__(self) -> None:
        self.unwritten: dict[str, Opening] = {}
        self.requests: dict[str | None, Facts] = {}
        """Those that the run has tried to use, by their record's ID. Who asked owns what is said of them."""

    def fields(self, names: Mapping[str, bool], final: object, asked: object, gaps: Gaps) -> dict[str, Any]:
        """`recorded`, `asked` and `sealed` of a call's facts. `asked` is `final` if nothing changed it."""
        clear: dict[str, dict[str, msgspec.Raw]] = {RECORDED: {}, ASKED: {}}
        sealed = {}
        for prefix, name, value in _values(names, final, asked):
            if isinstance(value, Gap):
                gaps[prefix + name] = value
            elif names[name]:
                opening = Opening.of(value)
                sealed[prefix + name] = commitment = opening.commitment
                self.unwritten[commitment] = opening
            else:
                clear[prefix][name] = msgspec.Raw(value)
        return {"recorded": clear[RECORDED] or None, "asked": clear[ASKED] or None, "sealed": sealed or None}

    def with_rows(self, change: Change, keys: Keys, around: Sequence[Facts]) -> Change:
        """`change` with the rows that its records commit to.

        `around` are the facts of the runs that this one is inside or goes on for. Those own them too.
        """
        rows: dict[str, SealedRow] = {}
        for record in change.records:
            for name, commitment in (record.data.sealed or {}).items():
                if commitment not in rows and (opening := self.unwritten.get(commitment)):
                    approval = record.data.approval
                    asked = self.requests.get(approval.request_record) if approval else None
                    sources = filter(None, (record.data, asked, *around))
                    owners = [owner for facts in sources for owner in Owner.all_of(facts)]
                    rows[commitment] = row_of(keys, record, name, opening, owners)
        otherwise = change.otherwise and self.with_rows(change.otherwise, keys, around)
        return replace(change, sealed=[*change.sealed, *rows.values()], otherwise=otherwise)

    def written(self, change: Change) -> None:
        """A later record that repeats a commitment must not bring back a value that was erased meanwhile."""
        for row in change.sealed:
            self.unwritten.pop(row.key, None)


def _values(
    names: Mapping[str, bool], final: object, asked: object
) -> Iterator[tuple[str, str, bytes | Gap]]:
    for place, (name, is_sealed) in enumerate(names.items()):
        if place >= MAX_NAMES:
            yield RECORDED, name, Gap("too_many")
            continue
        limit = MAX_SEALED_BYTES if is_sealed else MAX_CLEAR_BYTES
        yield RECORDED, name, (value := value_at(final, name, limit))
        if asked is not final and (before := value_at(asked, name, limit)) != value:
            yield ASKED, name, before
