"""An MCP server and a web service on loopback, which keep count of their side effects."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse

from maf_audit.inbox.server import listen
from tests.support.process import HOST, wait_for


@contextmanager
def services():
    effects, stock = [], MCPServer("stock")

    @stock.tool(structured_output=False)
    def clear_stock(count: int = 9000) -> str:
        if count == 13:
            raise ValueError("unlucky")
        effects.append(("clear_stock", count))
        return "cleared"

    @stock.custom_route("/orders", methods=["GET", "DELETE"])
    async def orders(request):
        effects.append((request.method, request.url.query, request.headers.get("x-key")))
        return JSONResponse({"orders": 3})

    server = uvicorn.Server(uvicorn.Config(stock.streamable_http_app(), log_level="error"))
    with listen(HOST, 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started, "the server")
            yield SimpleNamespace(url=f"http://{HOST}:{listener.getsockname()[1]}", effects=effects)
        finally:
            server.should_exit = True
            thread.join()
