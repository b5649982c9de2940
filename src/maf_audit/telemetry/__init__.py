"""Projecting records to OpenTelemetry. The log is the record; nothing here is needed for evidence."""

import logging

logger = logging.getLogger("maf_audit")

SCOPE = "maf_audit"
"""The instrumentation scope, by which the Collector routes."""

UNRECORDED = "unrecorded"
"""The name of a span whose record was not written, or not seen to be. It claims nothing."""


def warn_of_failure(error: Exception) -> None:
    """A fault in the host's telemetry must not break a run."""
    logger.warning("Telemetry failed with %s. The audit log is not affected.", type(error).__name__)
