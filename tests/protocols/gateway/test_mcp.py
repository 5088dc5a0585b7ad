import pytest

from pinfold.protocols.acp import framing
from pinfold.protocols.gateway import mcp
from pinfold.protocols.problems import Problem

OFFERED = {"docs": ["search", "read"], "tickets": ["search", "close"]}


def test_grants_become_exact():
    granted = mcp.resolve_grants(["close", "docs/*", "read"], OFFERED)
    assert granted == ("docs/read", "docs/search", "tickets/close")


@pytest.mark.parametrize(
    ("asked", "code"),
    [
        (["search"], "ambiguous_tool"),
        (["docs/*", "tickets/search"], "ambiguous_tool"),
        (["docs/close"], "unknown_tool"),
        (["*"], "unknown_tool"),
        ([f"{mcp.PROBE_SERVER}/{mcp.PROBE_TOOL}"], "unknown_tool"),
    ],
)
def test_a_grant_must_name_one_tool_that_exists(asked, code):
    with pytest.raises(Problem) as refused:
        mcp.resolve_grants(asked, OFFERED)
    assert refused.value.code == code


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", framing.PARSE_ERROR),
        (b"[" * 100_000, framing.PARSE_ERROR),
        (b'{"jsonrpc":"2.0","id":1,"method":"a","params":{"b":NaN}}', framing.PARSE_ERROR),
        (b'[{"jsonrpc":"2.0","id":1,"method":"ping"}]', framing.INVALID_REQUEST),
        (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', framing.INVALID_REQUEST),
        (b'{"jsonrpc":"2.0","id":0,"method":"ping","params":[1]}', framing.INVALID_REQUEST),
        (b'{"jsonrpc":"2.0","params":[%s0]}' % (b"0," * framing.MAX_VALUES), framing.INVALID_REQUEST),
    ],
    ids=range(7),
)
def test_a_malformed_request_is_refused(body, code):
    with pytest.raises(mcp.RpcError) as refused:
        mcp.read_request(body)
    assert refused.value.code == code
