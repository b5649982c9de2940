"""What maf-audit costs. `python -m benchmarks --help` lists the parts; docs/performance.md has figures."""
