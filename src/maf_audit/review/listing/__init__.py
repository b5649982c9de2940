"""Listing the evidence: every call or record that matches, in the order of the log."""
