"""Running the inbox alone."""

import asyncio
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    """Bound before the server starts, so that a link can name the port and works at once."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def serve(
    app: ASGIApp, listener: socket.socket, beside: Callable[[], Coroutine[None, None, None]] | None
) -> None:
    """Serve until Ctrl-C or SIGTERM, with `beside` running on the same loop."""
    # An access log would keep the links' tokens. A proxy's headers would let a client choose its address.
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, proxy_headers=False, server_header=False
    )

    async def both() -> None:
        async with asyncio.TaskGroup() as tasks:
            other = tasks.create_task(beside()) if beside else None
            await uvicorn.Server(config).serve([listener])
            if other:
                other.cancel()

    # Uvicorn raises the signal again once it has stopped, and by default that would leave the log unsigned.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        asyncio.run(both())
