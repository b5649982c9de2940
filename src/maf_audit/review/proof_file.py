"""The proof file: some of a log's records, each with its c2sp.org/tlog-proof."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from maf_audit.evidence.errors import AuditError
from maf_audit.log.source import Entry, Query, scan
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Verifier, b64

MAX_BYTES = 64 * 2**20

_HEADER = "c2sp.org/tlog-proof@v1"
_INCLUSION = re.compile(
    re.escape(_HEADER) + r"\nindex (0|[1-9][0-9]{0,17})\n((?:[A-Za-z0-9+/]{43}=\n){0,64})\n(.*)", re.DOTALL
)
_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:format|key|records|disclosure)"\s*:')


@dataclass(frozen=True)
class Inclusion:
    """The path from the leaf at `index` to the root that `checkpoint` signs."""

    index: int
    path: tuple[bytes, ...]
    checkpoint: Checkpoint

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _INCLUSION.fullmatch(text)):
            raise ValueError(f"not a {_HEADER}")
        return cls(int(match[1]), tuple(map(base64.b64decode, match[2].split())), Checkpoint.parse(match[3]))

    def holds(self, body: bytes) -> bool:
        size, root = self.checkpoint.size, self.checkpoint.root
        return merkle.check_inclusion(merkle.leaf_hash(body), self.index, size, self.path, root)

    def __str__(self) -> str:
        path = "".join(f"{b64(node)}\n" for node in self.path)
        return f"{_HEADER}\nindex {self.index}\n{path}\n{self.checkpoint}"


class Disclosure(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a call's digest was made from."""

    salt: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    action: str


class _Item(msgspec.Struct, forbid_unknown_fields=True):
    record: str
    proof: str


# An unknown field is refused, since a reader of the file would take it for verified.
class _Document(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: Literal["maf-audit-proof-v1"]
    key: str
    records: Annotated[list[_Item], msgspec.Meta(min_length=1)]
    disclosure: Disclosure | None = None


class Proof:
    """A `Source` of the proven records. Only `verify` says whether to believe them."""

    def __init__(
        self,
        name: str,
        key: Verifier,
        records: list[tuple[bytes, Inclusion]],
        disclosure: Disclosure | None = None,
    ) -> None:
        self.name = name
        self.problems: list[str] = []
        self.records = sorted(records, key=lambda pair: pair[1].index)
        self.checkpoint = records[0][1].checkpoint
        self.disclosure = disclosure
        self._key = key

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.stat().st_size > MAX_BYTES:
            raise AuditError(f"{path} is over {MAX_BYTES // 2**20} MiB, which is more than any proof")
        try:
            document = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Document)
            records = [(item.record.encode(), Inclusion.parse(item.proof)) for item in document.records]
            return cls(str(path), Verifier.parse(document.key), records, document.disclosure)
        except (ValueError, RecursionError) as error:
            raise AuditError(f"{path} is cut, damaged or not from `maf-audit prove`: {error}") from None

    def dumps(self) -> bytes:
        items = [_Item(body.decode(), str(inclusion)) for body, inclusion in self.records]
        document = _Document("maf-audit-proof-v1", str(self._key), items, self.disclosure)
        return msgspec.json.format(msgspec.json.encode(document)) + b"\n"

    def entries(self) -> Iterator[Entry]:
        return (Entry(inclusion.index, body) for body, inclusion in self.records)

    def find(self, query: Query) -> Iterator[Entry]:
        return scan(self, query)

    def checkpoints(self) -> Iterator[Checkpoint]:
        yield self.checkpoint

    def key(self) -> Verifier:
        return self._key


def is_proof(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_START.match(file.read(1024)))
