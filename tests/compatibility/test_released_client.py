"""The released client reads enums as closed, so a new value in any reply fails it. Add each new kind of work here."""

import re

import pytest

from pinfold.protocols.limits import Kind
from tests.compatibility import surface
from tests.compatibility.released_client import read_everything
from tests.support.agents import REFERENCE, SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Offline
from tests.support.guests import request, running
from tests.support.populated_tenant import CONFIG, furnish

pytestmark = pytest.mark.slow

#: The client has no method for the first four. The last gives the bytes that a run's own evidence route does.
NOT_READ = {
    "/",
    "/console/{name}",
    "/openapi.json",
    "/v1/organizations/{tenant}/harness-builds/{build_id}",
    "/v1/verifications/{verification_id}/stages/{key}/evidence/{path}",
}
GEMINI_ROUTE = """
[models.google]
dialects = ["gemini"]
base_url = "http://127.0.0.1:9/v1beta"
model = "admitted"
tenants = ["acme"]
"""
GEMINI_CALL = """
import os, urllib.request
url = os.environ["GOOGLE_GEMINI_BASE_URL"] + "/v1beta/models/any:generateContent"
asked = urllib.request.Request(url, b"{}", {"x-goog-api-key": os.environ["GEMINI_API_KEY"]})
"""


@pytest.fixture(scope="module")
def replies():
    with Offline(CONFIG + GEMINI_ROUTE) as daemon:
        client = daemon.start().tenant("acme")
        own = furnish(client)
        verified_profile(client, release_of(REFERENCE))
        gemini = verified_profile(client, release_of(SCRIPTED_AGENT, model_wires=["gemini"]))
        talk = Talk(client, published(client, gemini, model="builtin:scripted"))
        assert talk.value("urllib.request.urlopen(asked).status", GEMINI_CALL) == 200
        talk.close()
        assert client.agents.model_calls(session=talk.id).items[0].later_dialect == "gemini"
        assert client.agents.catalog().models[0].later_dialects == ["gemini"]
        client.runs.cancel(running(client).id)
        for asked in (
            request("true"),
            request("kill -TERM $$"),
            request("sleep 60", limits={"timeout_seconds": 0.1}),
            {"kind": "command", "command": ["missing"]},
        ):
            client.runs.submit(asked, wait=60)
        client.builds.submit({"folder": own.folder, "shape": "basic", "pool": "none"})
        yield read_everything(daemon, client)


def test_it_reads_every_released_route(replies):
    routes = {found[1] for fact in surface.pinned() if (found := re.match(r"route GET:(\S+) named", fact))}
    patterns = {route: re.sub(r"{\w+}", ".+" if "{image}" in route else "[^/]+", route) for route in routes}
    unread = {route for route in routes if not any(re.fullmatch(patterns[route], path) for path in replies)}
    assert unread == NOT_READ


def test_no_list_that_it_read_was_empty(replies):
    assert [
        path for path, reply in replies.items() if isinstance(reply, dict) and reply.get("items") == []
    ] == []


def test_it_reads_runs_of_every_kind_and_state(replies):
    runs = replies["/v1/runs"]["items"]
    assert {run["kind"] for run in runs} == {kind.shown for kind in Kind}
    assert "builtin:python" in {
        run["image"] for run in runs if run["kind"] == "session" and run["shape"] == "exact"
    }
    assert {run["state"] for run in runs} == {"queued", "running", "finished"}
    endings = {run["outcome"]["ending"] for run in runs if run["outcome"]}
    assert endings == {"exited", "signaled", "timeout", "failed_to_start", "cancelled"}
