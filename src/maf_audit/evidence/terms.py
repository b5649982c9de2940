"""The terms of an approval: who must give it, and how soon."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import msgspec

from maf_audit.evidence.durations import duration
from maf_audit.evidence.identity import MAX_ID, is_name

MAX_COUNT = 20
MAX_EDITABLE = 20
LONGEST_EXPIRY = timedelta(days=3650)


class Approvers(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """`count` different people must say yes. Each needs `role`, if there is one."""

    role: str | None = None
    count: int = 1
    not_requester: bool = False
    passkey: bool = False

    def implies(self, other: "Approvers") -> bool:
        """Whether all votes that meet these terms meet the `other` ones."""
        return (
            other.role in (None, self.role)
            and other.count <= self.count
            and other.not_requester <= self.not_requester
            and other.passkey <= self.passkey
        )


Terms = tuple[Approvers, ...]
"""All must be met. Each policy that `combine` joins may add its own."""
GivenTerms = Mapping[str, Any] | Approvers | Sequence[Mapping[str, Any] | Approvers]

KEYS = Approvers.__struct_fields__


def asks_no_more(these: Iterable[Approvers], those: Sequence[Approvers]) -> bool:
    """Whether all votes that meet `those` terms meet `these`."""
    return all(any(given.implies(wanted) for given in those) for wanted in these)


def joined(*terms: Iterable[Approvers]) -> Terms:
    """All of `terms`, less each that another implies."""
    every = dict.fromkeys(each for some in terms for each in some)
    return tuple(each for each in every if not any(other != each and other.implies(each) for other in every))


def checked_terms(given: GivenTerms) -> Terms:
    """Raises TypeError or ValueError, with the cause."""
    return joined(map(_checked, given if isinstance(given, list | tuple) else [given]))


def checked_expiry(given: timedelta | str) -> timedelta:
    """Raises TypeError or ValueError, with the cause."""
    if isinstance(given, str):
        length = duration(given)
        if length is None:
            raise ValueError("expires must be a whole number and a unit, such as 90s, 30m, 4h, 7d or 2w")
        given = length
    if not isinstance(given, timedelta):
        raise TypeError('expires must be a timedelta, or text such as "4h"')
    if not timedelta(0) < given <= LONGEST_EXPIRY:
        raise ValueError("expires must be above zero, and ten years at most")
    return given


def checked_editable(given: str | Iterable[str]) -> tuple[str, ...]:
    """Raises TypeError or ValueError, with the cause."""
    names = [given] if isinstance(given, str) else list(given)
    if not all(is_name(name) and not set(name) & set("*?.") for name in names):
        raise ValueError("editable takes the names of whole arguments, such as [amount], with no dot or *")
    if len(names) > MAX_EDITABLE:
        raise ValueError(f"editable may name {MAX_EDITABLE} arguments at most")
    return tuple(dict.fromkeys(map(str.__str__, names)))


def _checked(given: object) -> Approvers:
    if isinstance(given, Mapping):
        unknown = [key for key in given if key not in KEYS]
        if unknown:
            raise ValueError(f"approvers has no key {unknown[0]!r}. Use: {', '.join(KEYS)}")
        given = Approvers(**given)
    if not isinstance(given, Approvers):
        raise TypeError('approvers must be a mapping, such as {"role": "manager", "count": 2}')
    if given.role is not None and not (is_name(given.role) and given.role == given.role.strip()):
        raise ValueError(f"role must be one name, of up to {MAX_ID} printable characters")
    if type(given.count) is not int or not 1 <= given.count <= MAX_COUNT:
        raise ValueError(f"count must be a whole number from 1 to {MAX_COUNT}")
    if type(given.not_requester) is not bool or type(given.passkey) is not bool:
        raise TypeError("not_requester and passkey must be true or false")
    return msgspec.structs.replace(given, role=given.role and str.__str__(given.role))  # an enum's plain text
