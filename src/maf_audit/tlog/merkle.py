"""The Merkle tree of RFC 6962 section 2.1, as pure functions."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

EMPTY_ROOT = sha256().digest()
_LEAF, _NODE = sha256(b"\x00"), sha256(b"\x01")  # OpenSSL copies a state faster than it starts one

Subtrees = Callable[[int, int], bytes]
"""Given a level and an index, the hash of the complete subtree over 2**level leaves."""


def leaf_hash(body: bytes) -> bytes:
    state = _LEAF.copy()
    state.update(body)
    return state.digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    state = _NODE.copy()
    state.update(left + right)
    return state.digest()


class Frontier:
    """The right edge of a tree: one hash for each set bit of its size, which is all that appending needs."""

    def __init__(self, size: int = 0, hashes: Iterable[bytes] = ()) -> None:
        self.size = size
        self.hashes = list(hashes)

    def append(self, leaf: bytes) -> list[bytes]:
        """Add a leaf. Returns the subtrees that it completes, from level 1 up."""
        completed = []
        size = self.size
        while size & 1:
            leaf = node_hash(self.hashes.pop(), leaf)
            completed.append(leaf)
            size >>= 1
        self.hashes.append(leaf)
        self.size += 1
        return completed

    def append_subtree(self, size: int, node: bytes) -> None:
        """Add a complete subtree of `size` leaves. The tree's own size must be a multiple of that."""
        place = self.size // size
        while place & 1:
            node = node_hash(self.hashes.pop(), node)
            place >>= 1
        self.hashes.append(node)
        self.size += size

    def root(self) -> bytes:
        return _fold(self.hashes)

    def copy(self) -> "Frontier":
        return Frontier(self.size, self.hashes)

    def extends(self, old: "Frontier", subtrees: Subtrees) -> bool:
        """Whether this tree starts with `old`. `subtrees`, untrusted, is asked only past `old`."""
        if old.size >= self.size:
            return (old.size, old.hashes) == (self.size, self.hashes)
        # Above the highest bit in which the sizes differ, the two edges are the same. Below it, the old
        # edge is joined with what came after, until it is the new edge's hash of that level.
        edge, top = list(old.hashes), (old.size ^ self.size).bit_length() - 1
        if old.size % (1 << top):
            node = edge.pop()
            for level in range((old.size & -old.size).bit_length() - 1, top):
                index = (old.size - 1) >> level
                if index & 1:
                    node = node_hash(edge.pop(), node)
                else:
                    node = node_hash(node, subtrees(level, index + 1))
            edge.append(node)
        return edge == self.hashes[: len(edge)]


def root_of(leaves: Iterable[bytes]) -> bytes:
    frontier = Frontier()
    for leaf in leaves:
        frontier.append(leaf)
    return frontier.root()


def range_hash(subtrees: Subtrees, start: int, end: int) -> bytes:
    """MTH(D[start:end]), for a range that is a node of some tree."""
    hashes = []
    while start < end:
        level = (end - start).bit_length() - 1
        hashes.append(subtrees(level, start >> level))
        start += 1 << level
    return _fold(hashes)


def prove_inclusion(subtrees: Subtrees, index: int, size: int) -> list[bytes]:
    """The audit path of section 2.1.1, from the leaf's sibling up."""
    return [range_hash(subtrees, start, end) for start, end in _siblings(index, size)]


def check_inclusion(leaf: bytes, index: int, size: int, path: Sequence[bytes], root: bytes) -> bool:
    if not 0 <= index < size:
        return False
    siblings = _siblings(index, size)
    if len(path) != len(siblings):
        return False
    for (start, _), sibling in zip(siblings, path, strict=True):
        if start > index:
            leaf = node_hash(leaf, sibling)
        else:
            leaf = node_hash(sibling, leaf)
    return leaf == root


def prove_consistency(subtrees: Subtrees, old_size: int, size: int) -> list[bytes]:
    """The proof of section 2.1.2 that the tree of `size` leaves starts with that of `old_size`.

    It is the audit path of the largest complete subtree that ends the old tree, after that subtree's own
    hash. If that subtree is the whole old tree, the verifier has the hash already.
    """
    if old_size in (0, size):
        return []
    first = old_size - (old_size & -old_size)
    above = [(start, end) for start, end in _siblings(old_size - 1, size) if not first <= start < old_size]
    return [range_hash(subtrees, *node) for node in ([(first, old_size)] if first else []) + above]


def extends(subtrees: Subtrees, old_size: int, old_root: bytes, size: int, root: bytes) -> bool:
    """Whether the tree `root` starts with the tree `old_root`. `subtrees` need not be trusted.

    The path of the old tree's last leaf serves both trees: its left siblings are the rest of the old one.
    """
    if old_size == 0:
        return old_root == EMPTY_ROOT
    if old_size > size:
        return False
    index = old_size - 1
    leaf, path = subtrees(0, index), prove_inclusion(subtrees, index, size)
    left = [node for (start, _), node in zip(_siblings(index, size), path, strict=True) if start < index]
    return check_inclusion(leaf, index, old_size, left, old_root) and check_inclusion(
        leaf, index, size, path, root
    )


def _siblings(index: int, size: int) -> list[tuple[int, int]]:
    ranges = []
    start, end = 0, size
    while end - start > 1:
        split = start + (1 << ((end - start - 1).bit_length() - 1))
        if index < split:
            ranges.append((split, end))
            end = split
        else:
            ranges.append((start, split))
            start = split
    return ranges[::-1]


def _fold(hashes: Sequence[bytes]) -> bytes:
    if not hashes:
        return EMPTY_ROOT
    root = hashes[-1]
    for left in reversed(hashes[:-1]):
        root = node_hash(left, root)
    return root
