"""Telling what happened to a few calls: as a story, a report, a notice or a proof."""
