"""The attributes by which a shipped span carries the log. The Collector's allow-list names each one."""

import re

SHIPPED = "maf_audit.shipped"
ORIGIN = "maf_audit.origin"
CHECKPOINT = "maf_audit.checkpoint"
KEY = "maf_audit.key"

RECORD = re.compile(r"maf_audit\.record\.([0-9]+)\.(id|index|body|hash)")
"""A span's records are numbered from 0. A pruned one has its leaf hash, in base64, in place of a body."""

CARGO = re.compile(r"maf_audit\.(shipped|origin|checkpoint|key|record\.[0-9]+\.(index|body|hash))")
"""What shipping adds to the attributes of the live span."""


def record_attribute(number: int, part: str) -> str:
    return f"maf_audit.record.{number}.{part}"
