"""Which key speaks for a log at each size."""

from bisect import bisect_right

from maf_audit.evidence.record import Record
from maf_audit.tlog.note import Checkpoint, Verifier


class Keyring:
    """The chain of a log's keys. Both keys sign each handover, so trust in one extends to them all."""

    def __init__(self, trusted: Verifier | None) -> None:
        self.keys = [trusted] if trusted else []
        self._handovers: list[int] = []

    def rotate(self, index: int, record: Record, endorsement: Checkpoint) -> bool:
        """Follow the `key.rotated` record at `index`. False if it is no handover from the key before."""
        if not (rotation := record.data.rotation):
            return False
        try:
            previous, current = Verifier.parse(rotation.previous), Verifier.parse(rotation.current)
        except ValueError:
            return False
        if not (endorsement.signed_by(previous) and endorsement.signed_by(current)):
            return False
        if not self._handovers:
            self.keys = [previous]
        if previous != self.keys[-1] or current in self.keys:
            return False
        self.keys.append(current)
        self._handovers.append(index)
        return True

    def vouches(self, checkpoint: Checkpoint) -> bool:
        """Whether the key of its time signed `checkpoint`. An old key's time ends at its handover."""
        return checkpoint.signed_by(self.keys[bisect_right(self._handovers, checkpoint.size - 1)])
