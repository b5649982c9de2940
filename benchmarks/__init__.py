"""What maf-audit costs. `--help` lists the parts, and docs/reference/performance.md has the figures."""
