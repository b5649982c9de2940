"""An operator's changes to a log."""
