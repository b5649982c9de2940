"""The files behind an ACS manifest: the version that they make, and copies that the engine can read."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from maf_audit.evidence.errors import PolicyError, needs_extra
from maf_audit.log.text import read_text

with needs_extra("acs"):
    import agent_control_spec as acs

_PATH_KEYS = ("bundle", "data", "data_paths", "policy_path", "entities_path", "schema_path")
_CODE_SUFFIXES = (".rego", ".cedar")
_BUNDLE_SUFFIXES = (*_CODE_SUFFIXES, ".json", ".yaml", ".yml")
_TEXT_SUFFIXES = (*_BUNDLE_SUFFIXES, ".cedarschema")
# A quoted word, also inside Cedar's quoted advice. It has no room for a URL or a sentence.
_CODE = re.compile(rb"""(?<=["'`])[A-Za-z][\w.:-]{0,63}(?=\\*["'`])""")


class Sources(NamedTuple):
    """What the files behind a manifest give: the policy's version, and the codes that may be recorded."""

    version: str
    codes: frozenset[str]
    """The words that the policy's authors wrote in quotes. One that was built from a call is not here."""
    names_facts: bool
    """Whether the word "facts" stands in any of them."""
    contents: dict[Path, bytes]
    """By absolute path. Text is in UTF-8, with no byte-order mark."""

    def need_copies(self) -> bool:
        """Whether any was saved in another way. The engine reads them itself, as plain UTF-8."""
        return any(_bytes_of(path) != content for path, content in self.contents.items())

    def copy_to(self, folder: Path) -> None:
        for path, content in self.contents.items():
            copy = place_in(folder, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


def place_in(folder: Path, path: Path) -> Path:
    """Under its whole path, so that relative names lead where they did."""
    return folder.joinpath(*Path(os.path.normpath(path)).parts[1:])


class _File(NamedTuple):
    name: str
    """Relative to what the manifest names, so that a policy has one version wherever it is installed."""
    content: bytes
    is_code: bool
    path: Path


def read_sources(manifest: Path) -> Sources:
    digest, codes, names_facts = hashlib.sha256(), set[str](), False
    contents = {}
    for name, content, is_code, path in _manifest_files(manifest, set()):
        contents[path] = content
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        names_facts |= b"facts" in content
        if is_code:
            codes.update(map(bytes.decode, _CODE.findall(content)))
    return Sources("sha256:" + digest.hexdigest(), frozenset(codes), names_facts, contents)


def _manifest_files(path: Path, seen: set[Path]) -> Iterator[_File]:
    real = path.resolve()
    if real in seen:  # the engine refuses a cycle
        return
    seen.add(real)
    content = _text_of(path)
    try:
        manifest = acs.parse_manifest(content.decode())
    except UnicodeDecodeError:
        raise PolicyError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8") from None
    except ValueError as error:
        raise PolicyError(f"{path}: {error}") from None
    yield _File("", content, True, real)
    for parent in manifest["extends"]:
        if isinstance(parent, str) and "://" not in parent:
            yield from _manifest_files(real.parent / parent, seen)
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
                    yield from _named_files(real.parent / name, is_relative=not Path(name).is_absolute())


def _named_files(root: Path, *, is_relative: bool) -> Iterator[_File]:
    paths = [root]
    if root.is_dir():
        found = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
        paths = sorted((path for path in found if path.suffix.lower() in _BUNDLE_SUFFIXES), key=Path.as_posix)
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in _TEXT_SUFFIXES:
            content = _text_of(path)
        else:
            content = _bytes_of(path)
        if not is_relative and content != _bytes_of(path):  # the engine would pass our copy by
            raise PolicyError(f"{path} is named by its absolute path. Save it as plain UTF-8")
        yield _File(path.relative_to(root).as_posix(), content, suffix in _CODE_SUFFIXES, path)


def _text_of(path: Path) -> bytes:
    try:
        return read_text(path, errors="surrogateescape").encode(errors="surrogateescape")
    except (OSError, UnicodeError):
        return _bytes_of(path)  # it or the engine says what is wrong


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes().replace(b"\r\n", b"\n")
    except OSError as error:
        raise PolicyError(f"{path}: cannot read the policy: {error.strerror}") from None
