"""Reads a policy's YAML as maps, lists and text, each with its line.

Nothing is resolved to another type, so `no`, `on` and `007` stay as they were typed. What would
change a rule unseen is refused: tags, aliases, repeated keys and text cut short by ` #`.
"""

import difflib
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import yaml

from maf_audit.evidence.errors import PolicyError
from maf_audit.log import text as text_files

logger = logging.getLogger("maf_audit")

MAX_BYTES = 256 * 1024
_MAX_NESTING = 10
_QUOTE_IT = "Put the whole value in quotes, or on its own line under |"
_OPENS = (
    yaml.BlockMappingStartToken,
    yaml.BlockSequenceStartToken,
    yaml.FlowMappingStartToken,
    yaml.FlowSequenceStartToken,
)
_CLOSES = (yaml.BlockEndToken, yaml.FlowMappingEndToken, yaml.FlowSequenceEndToken)


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """Say that `name` is not among `known`, and what may have been meant."""
    close = difflib.get_close_matches(name.lower(), known, n=1)
    if close:
        advice = f"Did you mean {close[0]}?"
    else:
        advice = f"Use one of: {', '.join(known)}."
    return f"unknown {kind} {name[:60]!r}. {advice}"


def read_text(path: Path, kind: str = "policy") -> str:
    """The file's text with no byte-order mark and with LF line ends, whichever editor saved it."""
    try:
        text = text_files.read_text(path, MAX_BYTES + 1, "surrogateescape")
    except OSError as error:
        raise PolicyError(f"{path}: cannot read the {kind}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PolicyError(f"{path}: the file is cut or damaged. Save it as UTF-8.") from None
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise PolicyError(f"{path}:{line}: the file is not UTF-8. Save it as UTF-8.") from None
    if size > MAX_BYTES:
        raise PolicyError(f"{path}: a {kind} may be {MAX_BYTES // 1024} KiB at most")
    return text


class Document:
    def __init__(self, text: str, name: str, kind: str = "policy") -> None:
        self._text = text
        self._kind = kind
        self._name = name
        try:
            self._check_tokens()
            root = yaml.compose(text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            self._refuse_syntax(error)
        except yaml.reader.ReaderError as error:
            self._refuse(
                text.count("\n", 0, error.position), f"the character U+{error.character:04X} is not allowed"
            )
        if root is None:
            advice = ""
            if kind == "policy":
                advice = ". It needs at least a line such as default: deny"
            self._refuse(0, f"the {kind} is empty{advice}")
        self.root: yaml.Node = root

    def refuse(self, node: yaml.Node, message: str) -> NoReturn:
        self._refuse(node.start_mark.line, message)

    def warn(self, node: yaml.Node, message: str) -> None:
        logger.warning("%s:%d: %s", self._name, node.start_mark.line + 1, message)

    def mapping(
        self, node: yaml.Node, what: str, keys: Collection[str] | None = None
    ) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            self.refuse(node, f"{what} must be a map, with a space after each key's colon")
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            name = self.text(key, "a key")
            if keys is not None and name not in keys:
                self.refuse(key, unknown("key", name, keys))
            if name in found:
                self.refuse(key, f"the key {name} is given twice")
            found[name] = value
        return found

    def items(self, node: yaml.Node, what: str) -> list[yaml.Node]:
        if not isinstance(node, yaml.SequenceNode):
            self.refuse(node, f"{what} must be a list: start each item with '- ', or write [] for none")
        return list(node.value)

    def text(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            self.refuse(node, f"{what} must be text, and YAML reads a list or a map here. {_QUOTE_IT}")
        value: str = node.value.strip()
        if not value:
            self.refuse(node, f"{what} is empty")
        return value

    def choice(self, node: yaml.Node, what: str, choices: Collection[str]) -> str:
        value = self.text(node, what)
        if value not in choices:
            self.refuse(node, unknown(what, value, choices))
        return value

    def refuse_if_cut(self, node: yaml.Node, what: str) -> None:
        """In `reason: See ticket #12`, YAML takes the number for a comment."""
        if isinstance(node, yaml.ScalarNode) and not node.style:
            rest = self._text[node.end_mark.index :].partition("\n")[0]
            unclosed = what != "reason" and (node.value.count('"') % 2 or node.value.count("'") % 2)
            if re.match(r"\s+#" if unclosed else r" #\S", rest):
                self.refuse(node, f"YAML reads ' #' as a comment, which cuts {what} short. {_QUOTE_IT}")

    def _check_tokens(self) -> None:
        depth = 0
        for token in yaml.scan(self._text, yaml.BaseLoader):
            line = token.start_mark.line
            if isinstance(token, yaml.TagToken):
                self._refuse(line, f"YAML reads a leading ! as a tag. {_QUOTE_IT}")
            if isinstance(token, yaml.AliasToken | yaml.AnchorToken):
                self._refuse(
                    line, f"YAML reads a leading * or & as an alias, and a {self._kind} has none. {_QUOTE_IT}"
                )
            depth += isinstance(token, _OPENS) - isinstance(token, _CLOSES)
            if depth > _MAX_NESTING:
                self._refuse(line, "this is nested too deeply")

    def _refuse_syntax(self, error: yaml.MarkedYAMLError) -> NoReturn:
        context, problem = error.context or "", error.problem or ""
        mark = error.context_mark if "scanning" in context and error.context_mark else error.problem_mark
        line = mark.line if mark else 0
        if "'\\t'" in problem:
            self._refuse(line, "YAML does not allow a tab here. Use spaces.")
        pasted = re.search(r"(?:^ *-?|:)\xa0", self._text, re.MULTILINE)
        if pasted:
            self._refuse(
                self._text.count("\n", 0, pasted.start()), "YAML needs a plain space here, not a no-break one"
            )
        if "'`'" in problem:
            self._refuse(line, "YAML does not allow ` here. If this is a Markdown fence, remove the line")
        if "single document" in context:
            self._refuse(line, f"a {self._kind} is one YAML document. Remove this ---")
        if "tag" in context:
            self._refuse(line, f"YAML reads a leading ! as a tag. {_QUOTE_IT}")
        if "alias" in context:
            self._refuse(line, f"YAML reads a leading * as an alias. {_QUOTE_IT}")
        self._refuse(
            line,
            f"not valid YAML: {problem}. Check the indentation. "
            "A value that holds ': ' or starts with a quote or a bracket goes on its own line under |",
        )

    def _refuse(self, line: int, message: str) -> NoReturn:
        raise PolicyError(f"{self._name}:{line + 1}: {message}") from None
