"""A policy from a file of either kind, for the ways in that are given only a path."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from maf_audit.evidence.errors import PolicyError
from maf_audit.policy.rules import Rules
from maf_audit.policy.watching import Watched
from maf_audit.policy.yaml_reader import read_text

if TYPE_CHECKING:
    from maf_audit.policy.acs import AcsPolicy

_ACS_KEY = re.compile(r"""(^|[{,]) *["']?agent_control_specification_version["']? *:""", re.MULTILINE)


def watch_policy(path: Path) -> Watched[Rules]:
    if _ACS_KEY.search(read_text(path)):
        raise PolicyError(f"{path} is an ACS manifest, and only a rules file can be watched")
    return Rules.watch(path)


def load_policy(path: str | os.PathLike[str]) -> "Rules | AcsPolicy":
    """Rules, or an ACS manifest if the file has the key that every manifest must have."""
    text = read_text(Path(path))
    if not _ACS_KEY.search(text):
        return Rules(text, os.fspath(path))
    from maf_audit.policy.acs import AcsPolicy

    return AcsPolicy(path)
