"""Agents for tests and benchmarks. Each is one Python file, given to `builtin:python` as an argument."""

import json
import secrets
from pathlib import Path

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "examples/harness/agent.py"
SCRIPTED_AGENT = ROOT / "tests/support/scripted_agent.py"


def release_of(program, **terms):
    return {"image": "builtin:python", "entrypoint": "python3", "args": ["-c", program.read_text()], **terms}


def verified_profile(client, release, configuration=None, **conformance):
    request = {"release": client.releases.create(release).id, "configuration": configuration or {}}
    name = client.profiles.create({"name": f"p{secrets.token_hex(4)}", **request}).name
    result = client.profiles.verify({"profile": name, **conformance}, wait=240)
    assert result.state == "passed", result.model_dump_json(include={"error", "findings"}, indent=1)
    return name


def published(client, profile, **settings):
    name = client.agents.create({"name": f"a{secrets.token_hex(4)}", "harness": profile, **settings}).name
    return client.agents.publish(name).name


class Talk:
    """A session that is ready, and a place in its log."""

    def __init__(self, client, agent=None, session=None, **request):
        self.client = client
        session = session or client.sessions.create({"agent": agent, **request})
        session = client.sessions.get(session.id, wait=60)
        assert session.state == "idle", session
        self.id, self.last = session.id, 0

    def until(self, kind):
        """The events from here up to the next of that type."""
        found = []
        for event in self.client.sessions.events(self.id, after=self.last):
            found.append(event)
            self.last = event.id
            if event.type == kind:
                return found
        raise AssertionError(f"the log ended with no {kind}: {found[-5:]}")

    def start(self, prompt):
        return self.client.sessions.prompt(self.id, prompt)

    def turn(self, prompt):
        self.start(prompt)
        return self.until("turn.ended")

    def value(self, expression, before=""):
        """What an expression comes to inside the scripted_agent."""
        events = self.turn(f"{before}\nsay(json.dumps({expression}))")
        assert said(events), [event.data for event in events]
        return json.loads(said(events))

    def close(self):
        return self.client.sessions.close(self.id)

    def log(self):
        """All of it, once the session has ended."""
        return list(self.client.sessions.events(self.id))


def updates(events):
    messages = (event.data for event in events if event.type == "acp.received")
    return [message["params"]["update"] for message in messages if message.get("method") == "session/update"]


def said(events):
    return "".join(
        u["content"]["text"] for u in updates(events) if u["sessionUpdate"] == "agent_message_chunk"
    )


def of_type(events, kind):
    return [event.data for event in events if event.type == kind]
