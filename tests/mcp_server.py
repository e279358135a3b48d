"""An MCP server on stdio."""

from mcp.server import MCPServer

server = MCPServer("tests")


@server.tool()
def greet(name: str, greeting: str = "Hello") -> str:
    return f"{greeting}, {name}"


if __name__ == "__main__":
    server.run()
