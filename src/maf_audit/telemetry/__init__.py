"""Projecting records to OpenTelemetry. The log is the record; nothing here is needed for evidence."""

SCOPE = "maf_audit"
"""The instrumentation scope, by which the Collector routes."""

UNRECORDED = "unrecorded"
"""The name of a span whose record was not written, or not seen to be. It claims nothing."""
