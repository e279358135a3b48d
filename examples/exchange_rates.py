"""The MCP server that web_chat.py starts. Its rates are made up."""

from typing import Literal

from mcp.server import MCPServer

server = MCPServer("exchange rates")


@server.tool()
def in_euros(currency: Literal["EUR", "JPY", "USD"]) -> float:
    """What one unit of the currency is worth, in euros."""
    return {"EUR": 1.0, "JPY": 0.006, "USD": 0.9}[currency]


if __name__ == "__main__":
    server.run()
