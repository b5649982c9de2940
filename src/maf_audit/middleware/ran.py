"""Whether a tool that was released really ran. MAF does not say, so this reads its traces."""

import inspect
import traceback

from agent_framework import FunctionInvocationContext, FunctionTool
from agent_framework.exceptions import ToolException

from maf_audit.evidence.record import Ran


class Probe:
    """Made just before a call is handed to MAF."""

    def __init__(self, tool: FunctionTool, context: FunctionInvocationContext) -> None:
        self._tool = tool
        self._context = context
        self._count = tool.invocation_count  # shared with parallel calls, so it can only prove a no
        self._kwargs = context.kwargs  # MAF replaces this object as its last step before the tool

    def ran(self, error: BaseException | None) -> Ran:
        if error is not None and not isinstance(error, Exception):
            return "unknown"  # cancelled: a plain function goes on in its thread
        invoked = self._context.kwargs is not self._kwargs
        if type(self._tool).invoke is not FunctionTool.invoke:
            return "yes" if invoked and error is None else "unknown"
        if self._tool.invocation_count == self._count:
            return "unknown" if invoked and error is None else "no"
        if error is None:
            return "yes" if invoked else "unknown"
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        function = self._tool.func
        own = {getattr(each, "__code__", None) for each in (function, function and inspect.unwrap(function))}
        if any(frame.f_code in own for frame in frames):
            return "yes"
        refused = isinstance(error, ToolException) and frames[-1].f_code is FunctionTool.__call__.__code__
        validating = not invoked and any(frame.f_code is FunctionTool.invoke.__code__ for frame in frames)
        return "no" if validating or (refused and frames[-1].f_locals["self"] is self._tool) else "unknown"
