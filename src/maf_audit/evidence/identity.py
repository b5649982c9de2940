"""IDs are stored verbatim or not at all. What is left out is named as a gap."""

import hashlib
import re
import unicodedata

import msgspec

MAX_ID = 256
MAX_LONG_CALL_ID = 64 * 1024

# Unicode's spaces, the joiners of Persian, Indic and Mongolian writing, and the marks that end a
# right-to-left word. Not the overrides, which could make one name read as another.
_BLANKS_IN_NAMES = re.compile(r"[\u00a0\u061c\u1680\u180e\u2000-\u200a\u200c-\u200f\u202f\u205f\u3000]")
# The joiners, marks, fillers and variation selectors that a valid name may hold.
_INVISIBLE = re.compile(
    r"[\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200c-\u200f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U0001d159\U000e0100-\U000e01ef]"
)
_TOOL_PATTERN = re.compile(r"[\w.:/@*?\[\]!-]+")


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
    gap = id_gap(value)
    if gap:
        gaps[field] = gap
        return None
    assert isinstance(value, str)
    return str.__str__(value)  # a subclass, such as an enum, counts as its plain text


def is_name(value: object) -> bool:
    """Names of agents, tools and rules follow the rule for IDs, but in any script."""
    return isinstance(value, str) and 0 < len(value) <= MAX_ID and value.isprintable()


def checked_name(field: str, value: object, gaps: Gaps) -> str | None:
    """Like `checked_id`, for a name."""
    if isinstance(value, str) and is_name(value):
        return str.__str__(value)
    return checked_id(field, value, gaps)


def is_tool_pattern(text: str) -> bool:
    """Whether `text` is a tool's name or a glob. Anything else would never match, unnoticed."""
    return bool(_TOOL_PATTERN.fullmatch(text)) and text[0] != "!"


def is_persons_name(value: object) -> bool:
    """Like `is_name`, with the spaces and joiners that the names of people and tenants are written with."""
    return isinstance(value, str) and len(value) <= MAX_ID and is_name(_BLANKS_IN_NAMES.sub(" ", value))


def checked_person(field: str, value: object, gaps: Gaps) -> str | None:
    """Like `checked_id`, for the name of a person or a tenant."""
    if isinstance(value, str) and is_persons_name(value):
        return str.__str__(value)
    return checked_id(field, value, gaps)


def require_name(field: str, value: str) -> str:
    """Refuse to attribute an act to nobody."""
    if not is_persons_name(value) or not person(value):
        raise ValueError(f"{field} must name someone, in 1 to {MAX_ID} printable characters")
    return str.__str__(value)


def person(name: str) -> str:
    """What tells people apart. Names that differ only in case, Unicode form or spacing are one person's."""
    visible = _INVISIBLE.sub("", name)
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", visible).casefold()).casefold()
    folded = folded.replace("\u0131", "i").replace("i\u0307", "i")  # Turkish pairs the cases of i otherwise
    return " ".join(unicodedata.normalize("NFC", folded).split())


def checked_call_id(value: object, occurrence_id: object, gaps: Gaps) -> str | None:
    """Like `checked_id`, but MAF's stand-in for a missing call ID is not the provider's word."""
    if value and value == occurrence_id:
        gaps["call_id"] = Gap("substituted")
        return None
    return checked_id("call_id", value, gaps)
