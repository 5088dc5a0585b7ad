"""A daemon behind a real proxy, whose servers have a private authority that only `[network]` names."""

import json
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from pinfold.protocols.gateway import scripted
from pinfold.protocols.problems import Problem
from tests.daemon.areas.builds.conftest import POOL
from tests.daemon.areas.builds.test_workflow import built, log, repository
from tests.daemon.areas.gates.test_install import depending, elsewhere
from tests.support import agents, images, npm
from tests.support.daemon import Daemon, eventually
from tests.support.git_host import git_host
from tests.support.guests import shell
from tests.support.providers import Provider
from tests.support.repositories import Repository, round_of
from tests.support.tinyproxy import PASSWORD, SECRETS, tinyproxy
from tests.support.tool_server import McpServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("company"), SimpleNamespace()
    with ExitStack() as stack:
        start = stack.enter_context
        own.proxy, own.git = start(tinyproxy(folder)), start(git_host(folder / "git", tls=True))
        own.registry = start(images.registry(folder / "registry", certificate=own.git.ca_file))
        own.provider, own.tools, own.npm = Provider(), start(McpServer()), npm.Registry()
        own.provider.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        own.provider.tls.load_cert_chain(own.git.ca_file, own.git.ca_file.with_suffix(".key"))
        start(own.provider)
        authorities = own.git.ca_file.read_bytes() + own.npm.serve_tls(folder).read_bytes()
        start(npm.serving(own.npm))
        own.daemon, own.packages = start(Daemon()), f"localhost:{own.npm.server_port}"
        own.config = f"""
            images.private = ["{own.registry.address}"]
            webhooks.allow = ["{own.git.address}"]
            gate.registry = "{own.npm.url}"
            egress.build = ["{own.git.address}", "{own.packages}"]
            egress.session = ["{own.git.address}"]
            tools.wiki.url = "{own.tools.url}"
            models.primary = {{dialects = ["openai-chat"], base_url = "{own.provider.base_url}", model = "m"}}
            {POOL}
            [network]
            proxy = "{own.proxy.url}"
            ca_file = "{own.daemon.write("ca.pem", authorities)}"
        """
        own.daemon.write("pinfold.toml", own.config)
        own.client = own.daemon.start().client()
        yield own
        assert not holds_login(own.daemon.log())


def holds_login(text):
    return any(secret in text for secret in SECRETS)


@pytest.fixture
def asked(company):
    """What the proxy has been asked in this test."""
    before = len(company.proxy.asked())
    return lambda: company.proxy.asked()[before:]


def test_a_pull_goes_through_it(company, asked):
    image = company.registry.push(images.pack({"/note": "pulled"}, base="builtin:sh"))
    assert images.output(company.client, image, "cat", "/note") == "pulled"
    assert set(asked()) == {f"CONNECT {company.registry.address}"}


def test_a_webhook_goes_through_it(company, asked):
    company.git.pages["/hook"] = lambda request: request.reply(204)
    with company.daemon.tenant() as client:
        hook = client.webhooks.create({"url": f"{company.git.url}/hook"})
        shell(client, "true")
        [delivery] = eventually(lambda: [d for d in client.webhooks.deliveries(hook.id).items if d.tries])
    assert delivery.error is None
    assert asked() == [f"CONNECT {company.git.address}"]


def test_a_webhook_names_an_authority_that_is_missing(company):
    try:
        assert company.daemon.reload(company.config.replace("ca_file", "#"))
        with company.daemon.tenant() as client:
            hook = client.webhooks.create({"url": f"{company.git.url}/hook"})
            shell(client, "true")
            [tried] = eventually(lambda: [d for d in client.webhooks.deliveries(hook.id).items if d.tries])
            client.webhooks.delete(hook.id)
    finally:
        assert company.daemon.reload(company.config)
    assert "network.ca_file" in tried.error


def test_a_sessions_model_tools_and_egress_go_through_it_and_follow_a_reload(company, asked):
    client, page = company.client, f"{company.git.url}/page"
    company.git.pages["/page"] = lambda request: request.reply(200, b"inside")
    profile = agents.verified_profile(client, agents.release_of(agents.REFERENCE))
    agent = agents.published(client, profile, model="primary", grants=["lookup"], permissions="allow")
    talk = agents.Talk(client, agent)
    assert agents.said(talk.turn(scripted.order("lookup", {}))) == "The tool returned: lookup got {}"
    assert not holds_login(agents.said(talk.turn("!env")))
    get = f"!no_proxy= NO_PROXY= python3 -c \"import urllib.request as u; print(u.urlopen('{page}').read())\""
    assert "b'inside'" in agents.said(talk.turn(get))
    assert set(asked()) >= {
        f"CONNECT {company.provider.origin.removeprefix('https://')}",
        f"POST {company.tools.url}",
        f"CONNECT {company.git.address}",
    }
    assert not any("proxy-authorization" in request.headers for request in company.provider.requests)

    try:
        assert company.daemon.reload(company.config.replace(PASSWORD, "outdated"))
        assert "wants another user and password" in agents.said(talk.turn(get))
        with pytest.raises(Problem, match="wants another user and password"):
            client.builds.submit({"repository": f"{company.git.url}/git/any"})
        before = len(company.provider.requests)
        assert "wants another user and password" in str(talk.turn("hello"))
        assert company.daemon.reload(company.config.replace("ca_file", "#"))
        assert "network.ca_file" in str(talk.turn("hello"))
        assert len(company.provider.requests) == before
    finally:
        assert company.daemon.reload(company.config)
    talk.close()
    assert not holds_login(json.dumps([event.data for event in talk.log()]))


@pytest.mark.system
def test_git_and_npm_in_a_build_trust_the_authority_and_the_image_keeps_no_trace(company, asked):
    company.npm.publish("left", {"index.js": "module.exports = 'installed'"})
    library = repository(company.git, {"note": "cloned"})
    dockerfile = f"""
        FROM builtin:node
        WORKDIR /app
        USER 1000
        RUN cd /tmp && npm install --no-audit --no-update-notifier --registry={company.npm.url} left && env
        RUN cd /tmp && git clone {library.url} library && node -p 'require("left")' && cat library/note
        ENV PIP_CERT=/its/own
    """
    made = built(company.client, repository(company.git, {"Dockerfile": dockerfile}))
    assert "installed\ncloned" in log(company.client, made)
    assert not holds_login(log(company.client, made))
    assert set(asked()) == {f"CONNECT {company.git.address}", f"CONNECT {company.packages}"}
    left = images.output(company.client, made.image, "sh", "-c", "env; ls -A /tmp /dev/shm")
    assert "authorities" not in left
    assert "PIP_CERT=/its/own" in left


def test_a_gates_install_goes_through_it(company, asked, tmp_path):
    entry, record = Repository(tmp_path / "entry"), company.npm.publish("tool", {"index.js": ""})
    check = round_of('report({found: fs.existsSync("node_modules/tool/index.js")})')
    base = entry.commit(check | depending(tool=elsewhere("tool", record)))
    gate = entry.submit(company.client, base)
    assert gate.outcome.result == "pass", gate
    assert set(asked()) == {f"CONNECT {company.packages}"}
