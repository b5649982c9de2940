"""Deciding: rules in YAML, ACS manifests, their combination, and the judge that asks any policy."""
