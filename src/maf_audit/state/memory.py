"""What a conversation remembers, as values. Nothing here reads a log, so a trial of a policy can use it.

An entry of `remember:` only grows. Each record that adds to it takes the next place, from 0. A decision says
how many places it saw, which is all that `verify` needs to tell whether it missed one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from maf_audit.evidence.facts import Origin, Recalled, Remembered
from maf_audit.evidence.record import Record
from maf_audit.evidence.walk import opened
from maf_audit.policy.values import Unjudgeable

if TYPE_CHECKING:  # `verify` loads no policy
    from maf_audit.policy.remember import RememberEntry

MAX_VALUES = 1000
MAX_BYTES = 2**20
"""Of one list in one conversation, as JSON. Conditions read it on the event loop."""
MAX_ORIGINS = 8
"""How many of the records that added to a list one decision names. Each costs its span a link."""
LATEST_ORIGINS = 3

_MAX_ARGUMENTS = 1000
_MAX_TEXT = 1000
_FEW_BYTES = 5

encode = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True)
class Kept:
    """What one entry holds in one conversation."""

    origins: tuple[Origin | None, ...] = ()
    """The records that added to it, by their place. None if only the addition is known."""
    places: Mapping[bytes, int] = field(default_factory=dict, repr=False)
    """Each value as JSON, with the place of the record that added it."""
    is_erased: bool = False

    def after(self, origin: Origin | None, values: Sequence[Any] | None) -> "Kept":
        """With one more addition. Its `values` are None if they have been erased."""
        origins = (*self.origins, origin)
        if values is None or self.is_erased:
            return Kept(origins, is_erased=True)
        return Kept(origins, {**self.places, **dict.fromkeys(map(encode, values), len(self.origins))})

    def news(self, entry: "RememberEntry", values: Sequence[Any]) -> list[Any] | None:
        """Those of `values` that it lacks, or None if nothing is to be added. Raises `Unjudgeable`."""
        if entry.is_flag:
            return None if self.origins else []
        if self.is_erased:  # no rule can read it again
            return None
        new = {text: value for value in values if (text := encode(value)) not in self.places}
        if len(self.places) + len(new) > MAX_VALUES or len(self.json) + sum(map(len, new)) > MAX_BYTES:
            raise Unjudgeable(
                f"{entry.id} could not be remembered, "
                f"since a list holds {MAX_VALUES:,} values and {MAX_BYTES // 2**20} MiB at most"
            )
        return list(new.values()) or None

    @cached_property
    def json(self) -> bytes:
        return b"[" + b",".join(self.places) + b"]"

    def relied_on(self, arguments: object) -> tuple[Origin, ...]:
        """The records that added a value which holds one of `arguments`. If none did, the latest."""
        places: Sequence[int] = range(len(self.origins))
        if len(places) > 1:
            places = sorted(self._places_of(_parts(arguments)))[-MAX_ORIGINS:] or places[-LATEST_ORIGINS:]
        return tuple(filter(None, (self.origins[place] for place in places)))

    def _places_of(self, parts: set[bytes]) -> set[int]:
        equal = {self.places[part] for part in parts if part in self.places}
        if equal:
            return equal
        # A rule may look for an argument within a value, such as a message. A number has no quotes.
        texts = [part[1:-1] for part in parts if part.startswith(b'"') and len(part) > _FEW_BYTES]
        texts = [text for text in sorted(texts)[:MAX_ORIGINS] if text in self.json]
        return {place for text in texts for value, place in self.places.items() if text in value}


NOTHING = Kept()


def _parts(arguments: object) -> set[bytes]:
    """The texts and numbers among `arguments`, as JSON. Rules often compare text in lower case."""
    values, parts = [arguments], set[object]()
    for value in values:  # the list grows as it is read
        if type(value) is str:
            if len(value) <= _MAX_TEXT and value.isprintable():
                parts |= {value, value.lower()}
        elif type(value) in (int, float):
            parts.add(value)
        else:
            inner = opened(value)
            if isinstance(inner, Mapping | list | tuple) and len(values) + len(inner) <= _MAX_ARGUMENTS:
                values += inner.values() if isinstance(inner, Mapping) else inner
    return set(map(encode, parts))


class Seen(Mapping[str, Any]):
    """A policy's `seen`, for one question. It notes which entries the policy has read."""

    def __init__(self, entries: Iterable["RememberEntry"], kept: Mapping[str, Kept] | None) -> None:
        """`kept` is by the entries' IDs. It is None if we cannot tell whose conversation this is."""
        self._entries = {entry.id: entry for entry in entries}
        self._kept = kept
        self.read: dict[str, Kept] = {}
        self.problem: str | None = None
        """Why a read failed. The call is then denied, even if the policy has caught the error."""

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        if self._kept is None:
            self.problem = f"it reads seen.{name}, and the conversation's user or tenant is not known"
            raise Unjudgeable(self.problem)
        kept = self.read[name] = self._kept.get(name, NOTHING)
        if entry.is_flag:
            return bool(kept.origins)
        if kept.is_erased:
            self.problem = f"it reads seen.{name}, whose values were erased"
            raise Unjudgeable(self.problem)
        return msgspec.json.decode(kept.json)  # a copy, which the policy may change

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __deepcopy__(self, memo: object) -> dict[str, Any]:
        return dict(self)

    def recalled(self, keys: Mapping[str, str], arguments: object) -> tuple[Recalled, ...]:
        """For the decision's record. `keys` are the entries' in this conversation."""
        return tuple(
            Recalled(name, keys[name], len(kept.origins), kept.relied_on(arguments))
            for name, kept in self.read.items()
        )


NO_ENTRIES = Seen((), None)


def after_additions(
    kept: Mapping[str, Kept], entries: Iterable["RememberEntry"], additions: Mapping[str, Sequence[Any]]
) -> dict[str, Kept]:
    """A conversation's entries by their IDs, after a `Found`'s additions. Raises `Unjudgeable`."""
    result = dict(kept)
    for entry in entries:
        before = kept.get(entry.id, NOTHING)
        if entry.id in additions:
            new = before.news(entry, additions[entry.id])
            if new is not None:
                result[entry.id] = before.after(None, new)
    return result


def origin_of(record: Record, remembered: Remembered) -> Origin:
    """How later decisions name `record`, which has `remembered` among its additions."""
    approval = record.data.approval
    approvers = approval.names if approval else ()
    tool = remembered.tool or record.data.tool
    return Origin(record.id, record.link, remembered.place, remembered.via, tool, approvers)


def sealed_name(entry_id: str, *, shadow: bool = False) -> str:
    """The name of an entry in `Facts.sealed` and `Facts.unmatched`."""
    if shadow:
        return f"shadow.seen.{entry_id}"
    return f"seen.{entry_id}"
