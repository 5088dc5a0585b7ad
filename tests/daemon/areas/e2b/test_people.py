import e2b
import pytest
from e2b_code_interpreter import Sandbox

from tests.support.people import colleague


def test_a_limited_key_finds_only_its_persons_sandboxes(daemon, client):
    alice, bob = (colleague(daemon, client, name).link.token for name in ("alice", "bob"))
    with Sandbox.create(memory_mb=128, api_key=alice, metadata={"team": "red"}) as hers:
        name = hers.sandbox_id
        assert [len(Sandbox.list(api_key=key).next_items()) for key in (alice, bob)] == [1, 0]
        assert not Sandbox.kill(name, api_key=bob)
        for call in (Sandbox.connect, Sandbox.get_info, Sandbox.pause):
            with pytest.raises(e2b.SandboxNotFoundException):
                call(name, api_key=bob)
        assert hers.commands.run("echo here").stdout == "here\n"
        assert client.sandboxes.get(name).opened_by.person == "alice"
