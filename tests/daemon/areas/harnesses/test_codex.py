"""A real third-party agent, which knows nothing of Pinfold."""

import pytest

from pinfold.protocols.gateway import scripted
from tests.support import codex
from tests.support.agents import Talk, published, updates, verified_profile
from tests.support.images import entry, tar
from tests.support.providers import Provider

CONFIG = """
[shapes.only]
vcpu = 1
memory_mb = 1024
disk_mb = 2000

[models.mock]
dialects = ["openai-responses"]
base_url = "{}"
model = "admitted"
"""


@pytest.mark.slow
def test_codex_passes_conformance_and_edits_its_workspace(start_daemon):
    with Provider() as provider:
        client = start_daemon(CONFIG.format(provider.base_url)).client()
        image = client.images.upload(codex.image().archive()).image
        terms = {"entrypoint": codex.ENTRYPOINT, "args": codex.ARGS, "model_wires": ["openai-responses"]}
        profile = verified_profile(client, {"image": image, **terms})
        assert {"mcp_http", "interrupt", "prompt_image", "session_load"} <= set(
            client.profiles.get(profile).realized
        )

        workspace = {"blob": client.blobs.upload(tar(entry("notes.txt", b"before\n"))).blob}
        talk = Talk(
            client, published(client, profile, model="mock", permissions="allow"), workspace=workspace
        )
        events = talk.turn(scripted.order("exec_command", {"cmd": "echo after >> notes.txt"}))
        assert events[-1].data["outcome"] == "completed"
        assert "tool_call" in [update["sessionUpdate"] for update in updates(events)]
        assert b" before\n+after\n" in b"".join(client.sessions.patch(talk.id))
        assert {request.json["model"] for request in provider.requests} == {"admitted"}
        assert talk.close().usage.output_tokens > 0
