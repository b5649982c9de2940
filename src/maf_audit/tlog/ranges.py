"""A set of a log's indexes, held as ranges so that millions take little memory."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator


class Ranges:
    """Each range runs from its first index to one past its last."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._edges: list[int] = []
        for first, end in sorted(ranges):
            self.extend(first, end)

    def add(self, index: int) -> None:
        """Add an index that is above all the others."""
        self.extend(index, index + 1)

    def without(self, other: "Ranges") -> Iterator[tuple[int, int]]:
        edges = other._edges
        for first, end in self:
            while first < end:
                place = bisect_right(edges, first)
                stop = end
                if place < len(edges):
                    stop = min(end, edges[place])
                if place % 2 == 0:
                    yield first, stop
                first = stop

    def __contains__(self, index: int) -> bool:
        return bisect_right(self._edges, index) % 2 == 1

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __len__(self) -> int:
        return sum(end - first for first, end in self)

    def extend(self, first: int, end: int) -> None:
        """Add a range that starts below none of the others."""
        if self._edges and first <= self._edges[-1]:
            self._edges[-1] = max(self._edges[-1], end)
        else:
            self._edges += first, end
