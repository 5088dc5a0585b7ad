"""Register the reference harness, verify it, and stream a session. It needs no registry and no model key."""

import json
from pathlib import Path

from pinfold import Client

#: The harness is one file, so it can be an argument of the built-in Python image.
HARNESS = Path(__file__).parents[1] / "harness" / "agent.py"
#: The scripted model obeys prompts of this form.
PROMPTS = (
    "Call the tool write_file with " + json.dumps({"path": "hello.py", "content": "print(6 * 7)\n"}),
    "Call the tool run with " + json.dumps({"command": "python3 hello.py; id -u"}),
)


def publish_agent(client: Client) -> str:
    command = {"entrypoint": "python3", "args": ["-c", HARNESS.read_text()]}
    release = client.releases.create({"image": "builtin:python", **command})
    client.profiles.create({"name": "reference", "release": release.id})
    result = client.profiles.verify({"profile": "reference"}, wait=300)
    print(f"Conformance {result.state}. Realized: {', '.join(client.profiles.get('reference').realized)}.")
    client.agents.create({"name": "demo", "harness": "reference", "model": "builtin:scripted"})
    return client.agents.publish("demo").name


def show(client: Client) -> None:
    sessions, prompts = client.sessions, iter(PROMPTS)
    session = sessions.create({"agent": publish_agent(client)}).id
    for event in sessions.events(session):
        if event.type in ("session.ready", "turn.ended"):
            if prompt := next(prompts, None):
                print(f"\n> {prompt}")
                sessions.prompt(session, prompt)
            else:
                sessions.close(session)
        elif event.type == "permission.requested":
            print(f"[permission] {event.data['request']['toolCall']['title']}: allowed")
            sessions.answer(session, event.data["permission"], "allow")
        elif event.type == "acp.received" and event.data.get("method") == "session/update":
            update = event.data["params"]["update"]
            if update["sessionUpdate"] == "agent_message_chunk":
                print(update["content"]["text"], end="", flush=True)
    print("\nThe session has ended. Its workspace, as a patch:")
    print(b"".join(sessions.patch(session)).decode(), end="")
