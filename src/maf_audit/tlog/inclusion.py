"""The proof of one leaf, in the text form of c2sp.org/tlog-proof."""

import base64
import re
from dataclasses import dataclass
from typing import Self

from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, b64

_HEADER = "c2sp.org/tlog-proof@v1"
_INCLUSION = re.compile(
    re.escape(_HEADER)
    # The `extra` line is not signed, so it is accepted and then dropped.
    + r"(?:\nextra (?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?)?"
    + r"\nindex (0|[1-9][0-9]{0,17})\n((?:[A-Za-z0-9+/]{43}=\n){0,64})\n(.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Inclusion:
    """The path from the leaf at `index` to the root that `checkpoint` signs."""

    index: int
    path: tuple[bytes, ...]
    checkpoint: Checkpoint

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _INCLUSION.fullmatch(text)
        if not match:
            raise ValueError(f"not a {_HEADER}")
        return cls(int(match[1]), tuple(map(base64.b64decode, match[2].split())), Checkpoint.parse(match[3]))

    def holds(self, body: bytes) -> bool:
        size, root = self.checkpoint.size, self.checkpoint.root
        return merkle.check_inclusion(merkle.leaf_hash(body), self.index, size, self.path, root)

    def __str__(self) -> str:
        path = "".join(f"{b64(node)}\n" for node in self.path)
        return f"{_HEADER}\nindex {self.index}\n{path}\n{self.checkpoint}"
