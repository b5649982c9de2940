"""A call's arguments: as the model sent them, as the tool validates them, and as an approver sees them."""

import json
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import pydantic
from agent_framework import Content, FunctionTool

from maf_audit.evidence.defaults import without
from maf_audit.evidence.digest import same
from maf_audit.evidence.identity import Gap
from maf_audit.gate.call import Arguments
from maf_audit.gate.showing import Question, fields_numbered, for_approver
from maf_audit.maf import undocumented
from maf_audit.maf.as_json import as_json, can_show, with_placeholders
from maf_audit.maf.defaults import declared_by
from maf_audit.state.approvals.request import Shown

NOTE = "maf_audit"
"""The key of `Shown.note` among the additional properties of a call."""


class ToolParameters:
    """The gate's `Parameters`. A tool that the agent does not have takes anything."""

    def __init__(self, tool: FunctionTool | None, from_host: Collection[str] = ()) -> None:
        """`from_host` are the names of the run's `function_invocation_kwargs`."""
        self._tool = tool
        self._from_host = from_host

    def validate(self, given: dict[str, Any]) -> Arguments:
        if self._tool is None:
            return Arguments(given, given)
        try:
            return self.with_defaults(given, undocumented.validate(self._tool, given))
        except Exception as error:
            return self.invalid(given, error)

    def with_defaults(self, given: dict[str, Any], validated: dict[str, Any]) -> Arguments:
        assert self._tool is not None
        final, defaults = declared_by(self._tool).filled(validated, self._from_host)
        return Arguments(given, final, None, None, defaults)

    def invalid(self, given: dict[str, Any], error: Exception) -> Arguments:
        """They get the function's defaults too, since an override of `invoke` may take them after all."""
        assert self._tool is not None
        defaults = declared_by(self._tool).own_defaults(given)
        missing = {each.path[0]: each.value for each in defaults}
        model = self._tool.input_model
        each_alone = None
        if model:
            each_alone = partial(_each_alone, model, given, missing)
        return Arguments(given, given | missing, error, each_alone, defaults)

    def show(self, arguments: Arguments) -> dict[str, Any]:
        hidden = [each for each in arguments.defaults if not can_show(each.value)]
        final = without(arguments.final, hidden)
        shown: dict[str, Any] = as_json(self._aliased(final, arguments), arguments.given)
        return shown

    def describe(self, arguments: Arguments) -> dict[str, Any]:
        runs: dict[str, Any] = with_placeholders(self._aliased(arguments.final, arguments), arguments.given)
        return runs

    def as_maf_asks(self, sent: dict[str, Any]) -> Question:
        """For a tool with `always_require`. The request is MAF's, so a worker without us may resume it."""
        validated = self.validate(sent)
        try:
            question = for_approver(self, validated, validated)
            if question.original is None and same(self.validate(question.arguments).final, validated.final):
                return question
            # That worker would apply a validator twice. Add only what a factory has made.
            plain = without(question.arguments, fields_numbered(question.arguments, question.unsent))
            original = plain
            if question.original:
                original = json.loads(question.original)
            return Question(sent if same(original, sent) else original)
        except ValueError:
            return Question(sent)

    def _aliased(self, final: dict[str, Any], arguments: Arguments) -> Any:
        if self._tool is None or arguments.are_invalid:
            return final
        return declared_by(self._tool).aliased(final)


def shown_by(call: Content) -> Shown:
    try:
        arguments = dict(call.parse_arguments() or {})
    except (ValueError, TypeError, RecursionError):
        arguments = {"raw": call.arguments}
    note = call.additional_properties.get(NOTE)
    text = None
    if isinstance(call.arguments, str):
        text = call.arguments
    return Shown(call.name, call.call_id, arguments, note, bool(call.hosted), call.server_name, text)


def show_on(call: Content, was: Shown, shown: Shown) -> None:
    """Change `call`, which `was` shown one way, so that it is `shown` another."""
    if shown.arguments is not was.arguments:
        as_text = not isinstance(call.arguments, Mapping)
        if as_text:
            call.arguments = json.dumps(shown.arguments, ensure_ascii=False)
        else:
            call.arguments = dict(shown.arguments)
    others = {key: value for key, value in call.additional_properties.items() if key != NOTE}
    if shown.note is None:
        call.additional_properties = others
    else:
        call.additional_properties = others | {NOTE: shown.note}


def as_dict(arguments: object) -> dict[str, Any]:
    """Whatever other middleware or a caller passed for arguments."""
    if isinstance(arguments, pydantic.BaseModel):
        return arguments.model_dump(exclude_unset=True, warnings=False)
    if isinstance(arguments, Mapping):
        return dict(arguments)
    if arguments is None:
        return {}
    return {"raw": arguments}


def _each_alone(
    model: type[pydantic.BaseModel], given: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """Each argument as its own type makes it, or a gap. Only that type says whether it is a secret."""
    found = dict(defaults)
    for name, field in model.model_fields.items():
        key = field.alias if field.alias in given else name
        if key in given:
            try:
                adapter = pydantic.TypeAdapter(field.rebuild_annotation())
                found[name] = adapter.validate_python(given[key])
            except Exception:
                found[name] = Gap("invalid")
    return found
