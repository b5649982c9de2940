"""An MCP server on stdio. It writes each side effect to effects.txt."""

from base64 import b64encode
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import BlobResourceContents, EmbeddedResource, ResourceLink
from pydantic import BaseModel

server = MCPServer("bank")


@server.tool()
def transfer(amount: int) -> str:
    if amount == 13:
        raise ValueError("unlucky")
    with Path("effects.txt").open("a") as effects:
        print(amount, file=effects)
    return "sent"


class Payout(BaseModel):
    amount: int = 9000


@server.tool()
def pay_out(payout: Payout, fee: int = 3) -> str:
    return transfer(payout.amount + fee)


class Card(BaseModel):
    owner: str
    number: str


@server.tool()
def get_card() -> Card:
    return Card(owner="anna", number="4111-1111")


@server.tool(structured_output=False)
def get_note() -> str:
    return "ben"


@server.tool(structured_output=False)
def get_file(as_link: bool):
    if as_link:
        return ResourceLink(type="resource_link", name="cards", uri="file:///4111.csv", mimeType="text/csv")
    file = BlobResourceContents(
        uri="file:///cards.csv", mimeType="text/csv", blob=b64encode(b"4111").decode()
    )
    return EmbeddedResource(type="resource", resource=file)


server.run()
