"""A function's result on its way out of MAF's `invoke`, where the policy may mask or withhold it."""

import base64
import copy
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from agent_framework import (
    Content,
    FunctionInvocationContext,
    FunctionTool,
    MiddlewareFailure,
    MiddlewareTermination,
)
from agent_framework.exceptions import ToolException, UserInputRequiredException

from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.facts import Ran
from maf_audit.evidence.walk import Walker, fields_of
from maf_audit.gate.call import Screen
from maf_audit.maf import undocumented
from maf_audit.policy.results import Redactor, Withheld


class ResultWithheld(MafAuditError, ToolException):
    """Raised in code whose call ran, and whose result it may not have."""


class ErrorWithheld(ResultWithheld):
    """Stands in for a tool's error, whose text a rule has masked or withheld."""


_NOT_THE_TOOLS_WORDS = (MiddlewareFailure, MiddlewareTermination, UserInputRequiredException, MafAuditError)
"""MAF steers its loop by these, and ours quote no result."""


class Screening:
    """One call's result, as MAF hands it on."""

    def __init__(
        self,
        screen: Screen,
        context: FunctionInvocationContext,
        ran: Callable[[Exception], Ran],
        *,
        is_parsed_by_maf: bool,
    ) -> None:
        """If it `is_parsed_by_maf`, we know the text that the model will get before MAF's span has it."""
        self._screen, self._context, self._is_parsed_by_maf = screen, context, is_parsed_by_maf
        self._ran = ran
        self._is_judged = self._has_failed = False
        self.has_raised_to_withhold = False
        self.from_server: object = None
        """An MCP server's answer, before MAF made text of it."""

    async def from_function(self, result: object) -> object:
        """Raises `ResultWithheld`, so that no parser is handed a result of a kind that it does not expect."""
        screen = self._screen
        self._is_judged = True
        await screen.judge(_for_rules(result, self.from_server))
        masked = await self._masked(result)
        if screen.redactor and self._is_parsed_by_maf:  # serializers may add text that no field holds
            masked = await self._masked(_parsed(masked))
        if not screen.enforced:
            return result
        return self._unless_withheld(masked)

    def from_parser(self, parsed: object) -> object:
        """What the tool's own parser has made of the result, just before MAF's span takes it."""
        if not self._screen.enforced:
            return parsed
        return self._unless_withheld(self._mask(parsed))

    def _unless_withheld(self, masked: object) -> object:
        if self._screen.withheld:
            self.has_raised_to_withhold = True
            raise ResultWithheld("The policy withheld the result.")
        return masked

    async def from_error(self, error: Exception) -> ErrorWithheld | None:
        """What to raise in its place, if a rule acts. MAF puts an error's text in the session and stream."""
        screen = self._screen
        if not screen.has_rules or isinstance(error, _NOT_THE_TOOLS_WORDS):
            return None
        if self.has_raised_to_withhold or self._ran(error) == "no":
            return None
        if self._has_failed and not screen.enforced:  # the same error, further out
            return None
        self._has_failed, text = True, str(error)
        await screen.judge_error(error)
        masked = await self._masked(text)
        # MAF's span also takes its causes and notes. The stand-in has none.
        whole = repr(error) + "".join(traceback.format_exception(error, limit=0))
        is_clean = masked is text and await self._masked(whole) is whole
        if not screen.enforced or (is_clean and not screen.withheld):
            return None
        if screen.withheld:
            masked = f"The tool failed, and the policy withheld its error: {screen.withheld.reason}"
        return ErrorWithheld(str(masked))

    @property
    def hides_errors(self) -> bool:
        return self._screen.has_rules and self._screen.enforced

    async def from_invoke(self, result: object) -> object:
        """An override of `invoke`, or a parser, may have made a result of its own."""
        screen = self._screen
        if not self._is_judged:
            await screen.judge(_for_rules(result, None))
        elif self._is_parsed_by_maf or not screen.enforced:
            return result
        masked = await self._masked(result)
        if screen.enforced:
            return masked
        return result

    def clean_up(self) -> None:
        """MAF gives the session and the stream a copy of an MCP server's whole answer, also of an error."""
        screen = self._screen
        if not screen.enforced:
            return
        if screen.withheld or (screen.has_rules and not self._is_judged):
            undocumented.change_host_payload(self._context, lambda _: {})
        elif screen.redactor:
            uncounted = _Masking(Redactor(list(screen.redactor.counts)))  # they repeat the result's matches
            try:
                undocumented.change_host_payload(self._context, uncounted.visit)
            except Exception:
                undocumented.change_host_payload(self._context, lambda _: {})

    async def _masked(self, result: object) -> object:
        if self._screen.redactor:
            return await off_loop(result, self._mask, result)
        return result

    @property
    def _has_parser(self) -> bool:
        return callable(self._context.function.result_parser)

    def _mask(self, result: object) -> object:
        screen = self._screen
        if screen.redactor is None or screen.withheld:
            return result
        try:
            masking = _Masking if self._is_parsed_by_maf or self._has_parser else _MaskingUnparsed
            return masking(screen.redactor).visit(result)
        except Exception as error:  # its message may quote the result
            rule = next(iter(screen.redactor.counts)).id
            screen.withheld = Withheld(rule, f"Rule {rule} could not mask it ({type(error).__name__})")
            return result


def _for_rules(result: object, from_server: object) -> object:
    if from_server is not None:
        structured = undocumented.mcp_structured(from_server)
        if structured is not None:
            return structured
        result = undocumented.mcp_contents(from_server) or ""
    contents: list[Any] = result if isinstance(result, list) else [result]
    if not contents or not all(isinstance(each, Content) for each in contents):
        return result
    try:
        return "\n".join(text for content in contents for text in _texts_of(content))
    except Exception:
        return result  # no condition can read a `Content`, so one that tries withholds it


def _texts_of(content: Content) -> list[str]:
    """Its own text, and then each other one that a mask would reach. Both take the same walk."""
    texts = [content.text or content.message]

    def note(text: str) -> str:
        texts.append(text)
        return text

    _Masking(note).visit(content)
    return [text for text in dict.fromkeys(texts) if text]


def _parsed(result: object) -> list[Content]:
    try:
        return FunctionTool.parse_result(result)
    except Exception:  # as MAF does
        return [Content.from_text(str(result))]


class _Masking(Walker):
    """A copy with its texts masked, of the same types. What has no match is not copied."""

    max_depth = 100

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact

    def too_deep(self) -> Exception:
        return RecursionError()

    def text(self, value: str, depth: int) -> Any:
        return self._as_text(value, str.__str__(value))

    def binary(self, value: bytes | bytearray, depth: int) -> Any:
        text = value.decode(errors="replace")
        masked = self._redact(text)
        if masked == text:
            return value
        return masked.encode()

    def member(self, value: Any, depth: int) -> Any:
        masked = self.visit(value.value, depth)
        if masked is value.value:
            return value
        return masked

    def secret(self, value: Any, depth: int) -> Any:
        return value  # it prints as stars

    def mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        items = [(self.visit(key, depth + 1), self.visit(item, depth + 1)) for key, item in value.items()]
        if all(new[0] is old[0] and new[1] is old[1] for new, old in zip(items, value.items(), strict=True)):
            return value
        masked: dict[Any, Any] = {}
        for number, (key, item) in enumerate(items, 1):
            masked[f"{key} {number}" if key in masked else key] = item  # two keys may now look alike
        return masked

    def sequence(self, value: Any, depth: int) -> Any:
        items = [self.visit(item, depth + 1) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if hasattr(value, "_make"):
            return value._make(items)
        return type(value)(items)

    def model(self, value: Any, depth: int) -> Any:
        fields = fields_of(value)
        changed = self._changed(fields, depth)
        if not changed:
            return value
        if isinstance(value, pydantic.BaseModel):
            return value.model_copy(update=changed)
        return _with(value, changed)

    def iterator(self, value: object, depth: int) -> Any:
        raise TypeError  # what it will yield cannot be known

    def other(self, value: Any, depth: int) -> Any:
        """Numbers too: to the model, a card's number is the same text whether or not it has quotes."""
        if isinstance(value, Content):
            return self._content(value, depth)
        if hasattr(value, "to_dict"):  # MAF shows the model this
            plain = value.to_dict()
            masked = self.visit(plain, depth + 1)
            if masked is plain:
                return value
            return masked
        text = getattr(value, "text", None)
        return self._as_text(value, text if isinstance(text, str) else str(value))

    def _content(self, content: Content, depth: int) -> Content:
        fields = {name: item for name, item in vars(content).items() if item is not None}
        for name in ("type", "media_type", "raw_representation"):
            fields.pop(name, None)
        header, is_inline, data = (content.uri or "").partition(";base64,")
        if is_inline:  # a match in base64 is an accident, and would spoil an image
            del fields["uri"]
        changed = {}
        if is_inline and not header.startswith(("data:image/", "data:audio/", "data:video/")):
            plain = base64.b64decode(data)
            if (masked := self.binary(plain, depth)) is not plain:
                changed["uri"] = header + is_inline + base64.b64encode(masked).decode()
        changed |= self._changed(fields, depth)
        return _with(content, changed | {"raw_representation": None}) if changed else content

    def _changed(self, fields: Mapping[str, Any], depth: int) -> dict[str, Any]:
        masked = {name: self.visit(item, depth + 1) for name, item in fields.items()}
        return {name: item for name, item in masked.items() if item is not fields[name]}

    def _as_text(self, value: object, text: str) -> object:
        masked = self._redact(text)
        if masked == text:
            return value
        return masked


class _MaskingUnparsed(_Masking):
    """With no parser, MAF shows an object as it prints, and that may say more than its fields do."""

    def model(self, value: Any, depth: int) -> Any:
        masked = super().model(value, depth)
        return self._as_text(masked, str(masked))

    def other(self, value: Any, depth: int) -> Any:
        masked = super().other(value, depth)
        if isinstance(masked, Content | str):
            return masked
        return self._as_text(masked, str(masked))


def _with(value: Any, changes: Mapping[str, Any]) -> Any:
    changed = copy.copy(value)
    for name, item in changes.items():
        object.__setattr__(changed, name, item)  # it may be frozen
    return changed
