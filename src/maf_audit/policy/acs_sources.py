"""The files behind an ACS manifest. They give the policy its version, and the codes that may be recorded."""

import codecs
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from maf_audit.evidence.errors import PolicyError

Parse: TypeAlias = Callable[[str], Mapping[str, Any]]

_PATH_KEYS = ("bundle", "data", "data_paths", "policy_path", "entities_path", "schema_path")
_CODE_SUFFIXES = (".rego", ".cedar")
_BUNDLE_SUFFIXES = (*_CODE_SUFFIXES, ".json", ".yaml", ".yml")
# A quoted word, also inside Cedar's quoted advice. It has no room for a URL or a sentence.
_CODE = re.compile(rb"""(?<=["'`])[A-Za-z][\w.:-]{0,63}(?=\\*["'`])""")


class Sources(NamedTuple):
    version: str
    codes: frozenset[str]
    """The words that the policy's authors wrote in quotes. One that was built from a call is not here."""


class _File(NamedTuple):
    name: str
    """Relative to what the manifest names, so that a policy has one version wherever it is installed."""
    content: bytes
    is_code: bool


def read_sources(manifest: Path, parse: Parse) -> Sources:
    digest, codes = hashlib.sha256(), set[str]()
    for name, content, is_code in _manifest_files(manifest, parse, set()):
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        if is_code:
            codes.update(map(bytes.decode, _CODE.findall(content)))
    return Sources("sha256:" + digest.hexdigest(), frozenset(codes))


def _manifest_files(path: Path, parse: Parse, seen: set[Path]) -> Iterator[_File]:
    if (real := path.resolve()) in seen:  # the engine refuses a cycle
        return
    seen.add(real)
    content = _read(path).removeprefix(codecs.BOM_UTF8)
    try:
        manifest = parse(content.decode())
    except UnicodeDecodeError:
        raise PolicyError(f"{path} is not UTF-8. Save it as UTF-8") from None
    except ValueError as error:
        raise PolicyError(f"{path}: {error}") from None
    yield _File("", content, True)
    for parent in manifest["extends"]:
        if isinstance(parent, str) and "://" not in parent:
            yield from _manifest_files(real.parent / parent, parse, seen)
        elif isinstance(parent, str) or not (parent.get("sha256") or parent.get("integrity")):
            raise PolicyError(
                f"{path} extends a URL that has no sha256, so the policy could change and keep its version. "
                "Pin the URL, or keep a copy beside the manifest"
            )
    bindings = (point.get("policy") or {} for point in manifest["intervention_points"].values())
    for settings in (*manifest["policies"].values(), *bindings):
        for value in (settings.get(key) for key in _PATH_KEYS):
            for name in value if isinstance(value, list) else [value]:
                if name and isinstance(name, str):
                    yield from _named_files(real.parent / name)


def _named_files(root: Path) -> Iterator[_File]:
    paths = [root]
    if root.is_dir():
        found = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
        paths = sorted((path for path in found if path.suffix.lower() in _BUNDLE_SUFFIXES), key=Path.as_posix)
    for path in paths:
        content, is_code = _read(path), path.suffix.lower() in _CODE_SUFFIXES
        if is_code and content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise PolicyError(f"{path} starts with a byte-order mark. Save it as UTF-8 without one")
        yield _File(path.relative_to(root).as_posix(), content, is_code)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().replace(b"\r\n", b"\n")
    except OSError as error:
        raise PolicyError(f"{path}: cannot read the policy: {error.strerror}") from None
