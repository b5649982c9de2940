"""Deciding: rules in YAML, and the judge that puts a question to any policy."""
