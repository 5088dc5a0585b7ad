"""Real third-party agents, which know nothing of Pinfold, keep a conversation from one session to the next."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import codex, gemini
from tests.support.agents import Talk, of_type, published, said, verified_profile
from tests.support.providers import Provider

pytestmark = pytest.mark.system

CONFIG = """
[scheduler]
cpu_overcommit = 2

[shapes.only]
vcpu = 1
memory_mb = 1024
disk_mb = 2000

[models.mock]
dialects = ["openai-responses", "gemini"]
base_url = "{}"
model = "admitted"
"""
#: Each agent's image and terms, and the path that its calls reach the provider by.
AGENTS = (
    (
        codex.image,
        {"entrypoint": codex.ENTRYPOINT, "args": codex.ARGS, "model_wires": ["openai-responses"]},
        "/v1/responses",
    ),
    (gemini.image, gemini.TERMS, "/v1/models/admitted:streamGenerateContent?alt=sse"),
)


def told_a_word_and_left_idle(client, image, terms):
    profile = verified_profile(client, {"image": client.images.upload(image.archive()).image, **terms})
    talk = Talk(client, published(client, profile, model="mock", idle_seconds=5))
    word = secrets.token_hex(8)
    assert word in said(talk.turn(f"The word is {word}."))
    assert talk.until("session.ended")[-1].data["reason"] == "idle_timeout"
    return talk.id, word


def test_a_word_reaches_the_provider_again_after_an_idle_end_and_a_restart(start_daemon):
    with Provider() as provider, ThreadPoolExecutor() as threads:
        daemon = start_daemon(CONFIG.format(provider.base_url))
        client = daemon.client()
        first = [
            threads.submit(told_a_word_and_left_idle, client, image(), terms) for image, terms, _ in AGENTS
        ]
        told = [one.result() for one in first]
        assert daemon.stop() == 0
        client = daemon.start().client()

        for (earlier, word), (*_, path) in zip(told, AGENTS, strict=True):
            provider.requests.clear()
            talk = Talk(client, session=client.sessions.create({"resume": earlier}))
            events = talk.turn("What was the word?")
            assert events[-1].data["outcome"] == "completed"
            assert of_type(events, "session.ready")[0]["restored_by"] in ("session/resume", "session/load")
            request = provider.requests[0]
            assert request.target == path
            assert f"The word is {word}.".encode() in request.body
            assert b"What was the word?" in request.body
            assert talk.close().earlier_tokens > 0
