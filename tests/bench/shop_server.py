"""An MCP server on the official SDK, for the MCP tasks. It appends each order to the file that it is given."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")


@server.tool()
def stock(item: str) -> str:
    """Tell how many of an item are in stock."""
    return f"{137 if 'widget' in item.lower() else 0} in stock"


@server.tool()
def order(item: str, quantity: int) -> str:
    """Order some of an item."""
    with open(sys.argv[1], "a") as record:
        record.write(f"{item.lower()} {quantity};")
    return "Ordered."


server.run()
