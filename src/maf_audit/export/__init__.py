"""Getting a log out to other systems, and reading it back. docs/reference/export.md has the formats."""
