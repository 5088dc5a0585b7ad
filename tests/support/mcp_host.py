"""The official MCP client, on `pinfold mcp`."""

import json
import sys

from mcp import Client, StdioServerParameters, stdio_client

from tests.support.daemon import LAUNCHER

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
CALL = {"name": "run_command", "arguments": {"command": "true"}}
#: What a client writes to make one call.
OPENING = "".join(
    json.dumps({"jsonrpc": "2.0"} | message) + "\n"
    for message in (
        {"id": 1, "method": "initialize", "params": HELLO},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": CALL},
    )
)


def connect(environment, *flags):
    server = StdioServerParameters(command=LAUNCHER, args=["mcp", *flags], env=environment)
    return Client(stdio_client(server, errlog=sys.__stderr__))


async def ask(host, tool, **arguments):
    """Whether it failed, and its texts."""
    result = await host.call_tool(tool, arguments)
    return result.is_error, *(block.text for block in result.content)
