"""Real third-party agents, which know nothing of Pinfold, each set up by its page in examples/agents.

Only the outside world is replaced: the base image, the npm registry and the provider are on loopback.
"""

import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.protocols.gateway import scripted
from tests.support import conda, images, npm
from tests.support.agents import Talk, of_type, said, updates
from tests.support.daemon import Daemon
from tests.support.providers import Provider
from tests.system.wheels import call
from tests.test_guides import CHECKOUT, blocks

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

EDIT = "echo after >> notes.txt"
#: For each recipe: the path that its calls reach the provider by, and a call of its own tool that makes the edit.
RECIPES = {
    "claude": ("/v1/messages", "Bash", {"command": EDIT}),
    "codex": ("/v1/responses", "exec_command", {"cmd": EDIT}),
    "gemini": ("/v1/models/MODEL:streamGenerateContent", "run_shell_command", {"command": EDIT}),
    "opencode": ("/v1/chat/completions", "bash", {"command": EDIT, "description": "Edit the notes"}),
}
CHOSEN = os.environ.get("PINFOLD_TEST_RECIPES", "gemini")
KEY = "the-providers-key"


def node_image(version, npm_registry):
    """A stand-in for Docker Hub's. It has this machine's Node.js, unless that is older than `version`."""
    layers = []
    if int(call("node", "--print", "parseInt(process.versions.node)")) < version:
        folder = conda.prefix("nodejs", version)
        files = ["bin/node", *(path.relative_to(folder) for path in folder.glob("lib/*.so*"))]
        command = ["tar", "--create", "--directory", folder, "--transform=s,^,opt/node/,S", *files]
        layers.append(subprocess.check_output(command))
    settings = ["PATH=/opt/node/bin:/usr/local/bin:/usr/bin", f"npm_config_registry={npm_registry}"]
    return images.pack(base="builtin:node", layers=layers, compression="", history=True, Env=settings)


class Recipe:
    """A daemon with the page's config, and what the page's commands need around them."""

    def __init__(self, name, daemon, provider, home):
        self.name, self.daemon, self.provider, self.home = name, daemon, provider, home
        self.folder = CHECKOUT / "examples/agents" / name
        self.page, self.dockerfile = self.folder / "README.md", (self.folder / "Dockerfile").read_text()

    def start(self, registry, packages):
        (fetched := self.home / "packages").mkdir()
        packages.mirror_package(re.search(r"(\S+@[\d.]+) &&", self.dockerfile)[1], fetched)
        needed = int(re.search(r"Node\.js (\d+)", self.dockerfile)[1])
        self.base = registry.push(node_image(needed, packages.url), "node")

        [config] = blocks(self.page, "toml")
        for key, value in {
            "build": f'["127.0.0.1:{packages.server_port}"]',
            "base_url": f'"{self.provider.base_url}"',
            "api_key_file": f'"{self.daemon.write("key", KEY)}"',
        }.items():
            config, count = re.subn(f"(?m)^{key} = .*", f"{key} = {value}", config)
            assert count == 1, key
        self.daemon.write("pinfold.toml", f'images.plain_http = ["{registry.address}"]\n{config}')
        self.daemon.start()

    def follow(self, typed):
        """Run the page's commands, type into its chat, and give what it showed."""
        # Anything else would have the daemon pull from a public registry.
        assert re.findall(r"(?m)^FROM (.*)", self.dockerfile) == ["$BASE"]
        build = "pinfold image build "
        commands = blocks(self.page, "shell")[0].replace(build, f"{build}--build-arg BASE={self.base} ")
        assert self.base in commands
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-e", "-x", "-c", commands],
            cwd=CHECKOUT,
            env=self.daemon.environment() | {"PATH": path, "HOME": str(self.home)},
            input=typed,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout


@pytest.fixture(scope="module", params=RECIPES if CHOSEN == "all" else CHOSEN.split(","))
def recipe(request, tmp_path_factory):
    """After its page was followed. `shown` is what the chat printed, and `session` the chat's."""
    home = tmp_path_factory.mktemp("home")
    (home / "project").mkdir()
    (home / "project/notes.txt").write_text("before\n")
    with (
        images.registry(home / "registry") as registry,
        npm.serving(npm.Registry()) as packages,
        Provider() as provider,
        Daemon() as daemon,
    ):
        own = Recipe(request.param, daemon, provider, home)
        own.start(registry, packages)
        own.shown = own.follow(f"Hello there.\n{scripted.order(*RECIPES[own.name][1:])}\ny\n")
        [own.session] = daemon.client().sessions.list(limit=1).items
        yield own


def test_its_page_leads_from_nothing_to_a_chat_that_edits_the_users_folder(recipe):
    assert re.search(r"(?s)You said: .*Hello there\..*The tool returned", recipe.shown), recipe.shown
    assert (recipe.home / "project/notes.txt").read_text() == "before\nafter\n"
    for request in recipe.provider.requests:
        assert KEY in str(request.headers)
        assert request.json.get("model") == "MODEL" or "/models/MODEL:" in request.target

    client = recipe.daemon.client()
    realized = client.profiles.get(recipe.name).realized
    assert {"mcp_http", "interrupt", "prompt_image", "session_load"} <= set(realized)
    session = recipe.session
    assert session.usage.output_tokens > 0
    assert "tool_call" in [update["sessionUpdate"] for update in updates(client.sessions.events(session.id))]
    assert b" before\n+after\n" in b"".join(client.sessions.patch(session.id))


def test_a_word_reaches_the_provider_again_after_an_idle_end_and_a_restart(recipe):
    client, word = recipe.daemon.client(), secrets.token_hex(8)
    client.agents.update(recipe.name, {"idle_seconds": 5})
    talk = Talk(client, recipe.name)
    assert word in said(talk.turn(f"The word is {word}."))
    assert talk.until("session.ended")[-1].data["reason"] == "idle_timeout"
    assert recipe.daemon.stop() == 0
    client = recipe.daemon.start().client()

    recipe.provider.requests.clear()
    talk = Talk(client, session=client.sessions.create({"resume": talk.id}))
    events = talk.turn("What was the word?")
    assert events[-1].data["outcome"] == "completed"
    assert of_type(events, "session.ready")[0]["restored_by"] in ("session/resume", "session/load")
    # An agent may also send the question alone, to get a title for the conversation.
    asked = [one for one in recipe.provider.requests if b"What was the word?" in one.body]
    remembering = [one for one in asked if f"The word is {word}.".encode() in one.body]
    assert RECIPES[recipe.name][0] in [one.target.partition("?")[0] for one in remembering]
    assert talk.close().earlier_tokens > 0
