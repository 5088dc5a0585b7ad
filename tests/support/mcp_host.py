"""The official MCP client, on `pinfold mcp`."""

import sys

from mcp import Client, StdioServerParameters, stdio_client

from tests.support.daemon import LAUNCHER


def connect(environment, *flags):
    server = StdioServerParameters(command=LAUNCHER, args=["mcp", *flags], env=environment)
    return Client(stdio_client(server, errlog=sys.__stderr__))


async def ask(host, tool, **arguments):
    """Whether it failed, and its texts."""
    result = await host.call_tool(tool, arguments)
    return result.is_error, *(block.text for block in result.content)
