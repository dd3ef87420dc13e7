"""A real MCP server, on the protocol's own SDK, whose tool asks a question before it acts."""

import sys
from typing import Annotated, Literal

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("asking")


class Seats(BaseModel):
    count: int
    side: Literal["aisle", "window"] = "aisle"


def ask_for_seats() -> Elicit[Seats]:
    return Elicit("How many seats?", Seats)


@server.tool()
def book(seats: Annotated[Seats, Resolve(ask_for_seats)]) -> str:
    """Book seats."""
    with open(sys.argv[1], "a") as ledger:
        ledger.write(f"{seats.count} {seats.side}\n")
    return "Booked."


if __name__ == "__main__":
    server.run()
