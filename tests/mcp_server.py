"""An MCP server on stdio."""

from mcp.server import MCPServer

server = MCPServer("tests")


@server.tool()
def greet(name: str, greeting: str = "Hello") -> str:
    return f"{greeting}, {name}"


@server.tool(name="get-sum")
def get_sum(a: int, b: int) -> dict[str, int]:
    return {"sum": a + b}


if __name__ == "__main__":
    server.run()
