"""Agents under faults. SOAK=1 runs the long version, and SEED=n chooses other moments to strike."""

import os

SOAK = os.environ.get("SOAK", "") not in ("", "0")
SEED = int(os.environ.get("SEED") or 0)


def rounds(quick, soak):
    return soak if SOAK else quick
