"""Getting a log out to other systems, and reading it back from them. docs/export.md has the formats."""
