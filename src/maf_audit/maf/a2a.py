"""MAF's A2A executor drops a run's requests and its session, so nothing that it runs can be resumed."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

is_serving: ContextVar[bool] = ContextVar("maf_audit.a2a", default=False)


def install() -> None:
    """Takes effect when the application imports the package, if it ever does."""
    register_post_import_hook(_on_import, "agent_framework_a2a")


def _on_import(module: Any) -> None:
    if hasattr(module, "A2AExecutor"):  # early versions have only the client
        wrap_function_wrapper(module.A2AExecutor, "execute", _execute)


async def _execute(original: Callable[..., Awaitable[None]], _: object, args: Any, kwargs: Any) -> None:
    token = is_serving.set(True)
    try:
        await original(*args, **kwargs)
    finally:
        is_serving.reset(token)
