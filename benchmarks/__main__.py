"""Run the benchmarks, or some of them, and print their tables as Markdown."""

import argparse
import os
import platform
import tempfile
from importlib import import_module, metadata
from pathlib import Path

PARTS = (
    "overhead",
    "limits",
    "remember",
    "profile",
    "counts",
    "slow_policy",
    "loop",
    "large_argument",
    "memory",
    "verify",
    "calls",
    "rollout",
    "growth",
    "listing",
    "recording",
    "inbox",
    "writers",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}. Default: all")
    parser.add_argument("--folder", help="a folder on the disk to measure. Default: the temporary folder")
    parser.add_argument("--tiny", action="store_true", help="only check that they run; the figures are noise")
    parser.add_argument("--alone", action="store_true", help="leave out AGT and PostgreSQL")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}")

    for name in ("MAF_AUDIT_KEYS", "MAF_AUDIT_KEY_FILE"):  # a throwaway log gets throwaway keys
        os.environ.pop(name, None)
    versions = (f"{name} {metadata.version(name)}" for name in ("agent-framework-core", "apsw"))
    print(
        f"{platform.platform()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
        *versions,
        sep=", ",
    )
    with tempfile.TemporaryDirectory(prefix="maf-audit-bench-", dir=options.folder) as folder:
        for name in dict.fromkeys(options.parts or PARTS):
            part = import_module(f"benchmarks.{name}")
            print(f"\n## {name}\n\n{part.__doc__.splitlines()[0]}", flush=True)
            part.run(Path(folder).absolute(), tiny=options.tiny, alone=options.alone)


if __name__ == "__main__":
    main()
