"""An MCP server on stdio. It writes each side effect to effects.txt."""

from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("bank")


@server.tool()
def transfer(amount: int) -> str:
    if amount == 13:
        raise ValueError("unlucky")
    with Path("effects.txt").open("a") as effects:
        print(amount, file=effects)
    return "sent"


server.run()
