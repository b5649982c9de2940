"""Storing records, and proving what was stored."""
