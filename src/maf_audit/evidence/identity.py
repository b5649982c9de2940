"""IDs are stored verbatim or not at all. What is left out is named as a gap."""

import hashlib

import msgspec

MAX_ID = 256
MAX_LONG_CALL_ID = 64 * 1024


class Gap(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a value is missing from a record, with the value's digest if there was one."""

    reason: str
    sha256: str | None = None


Gaps = dict[str, Gap]


def fingerprint(value: str) -> str:
    """The SHA-256 by which a left-out value can still be found."""
    return hashlib.sha256(value.encode("utf-8", "surrogatepass")).hexdigest()


def id_gap(value: object) -> Gap | None:
    """Why `value` is not 1 to 256 printable ASCII characters, or None if it is."""
    if value is None:
        return Gap("absent")
    if not isinstance(value, str):
        try:
            return Gap("not_text", fingerprint(str(value)))
        except Exception:  # such as an integer with too many digits to print
            return Gap("not_text")
    if not value:
        return Gap("empty")
    if not (value.isascii() and value.isprintable()):
        return Gap("not_printable_ascii", fingerprint(value))
    if len(value) > MAX_ID:
        return Gap("too_long" if len(value) <= MAX_LONG_CALL_ID else "oversized", fingerprint(value))
    return None


def checked_id(field: str, value: object, gaps: Gaps) -> str | None:
    """`value` if it is a valid ID. Otherwise None, and `gaps[field]` says why."""
    if gap := id_gap(value):
        gaps[field] = gap
        return None
    assert isinstance(value, str)
    return str.__str__(value)  # a subclass, such as an enum, counts as its plain text


def is_name(value: object) -> bool:
    """Names of people, agents and tools follow the rule for IDs, but in any script."""
    return isinstance(value, str) and 0 < len(value) <= MAX_ID and value.isprintable()


def checked_name(field: str, value: object, gaps: Gaps) -> str | None:
    """Like `checked_id`, for a name."""
    if isinstance(value, str) and is_name(value):
        return str.__str__(value)
    return checked_id(field, value, gaps)


def require_name(field: str, value: str) -> str:
    """Refuse to attribute an act to nobody."""
    if not is_name(value) or not value.strip():
        raise ValueError(f"{field} must name someone, in 1 to {MAX_ID} printable characters")
    return str.__str__(value)


def checked_call_id(value: object, occurrence_id: object, gaps: Gaps) -> str | None:
    """Like `checked_id`, but MAF's stand-in for a missing call ID is not the provider's word."""
    if value and value == occurrence_id:
        gaps["call_id"] = Gap("substituted")
        return None
    return checked_id("call_id", value, gaps)
