"""Promises about every route. They walk the daemon's own table, so a new route fails here until it is covered."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.daemon import Offline
from tests.support.guests import request
from tests.support.people import colleague
from tests.support.populated_tenant import CONFIG, furnish

pytestmark = pytest.mark.slow

PUBLIC = {"/", "/console/{name}", "/healthz", "/openapi.json"}
#: What the first step of a path holds, as an attribute of the populated_tenant.
NOUNS = {
    "agents": "agent", "blobs": "blob", "builds": "build", "conformances": "conformance", "contracts": "contract",
    "gates": "gate", "harness-conformances": "harness_conformance", "harness-profiles": "profile",
    "harness-releases": "release", "images": "image", "implementations": "implementation", "organizations": "tenant",
    "runs": "run", "sessions": "session", "tenants": "tenant", "tokens": "token", "verifications": "verification",
    "registry-logins": "registry", "sandboxes": "sandbox", "secrets": "secret", "webhooks": "webhook",
    "workers": "tenant",  # They are the operator's, so any name will do.
}  # fmt: skip
#: What colleagues share. Any other thing is its person's.
SHARED = {
    "agent",
    "contract",
    "conformance",
    "implementation",
    "profile",
    "release",
    "image",
    "secret",
    "registry",
}
#: Valid bodies, so that a request gets as far as the thing that its path names.
BODIES = {
    "harness-builds": {"repository": "https://git.example.org/a.git", "ref": "main", "entrypoint": "a"},
    "harness-profiles/{name}": {"expected_version": 1, "configuration": {}},
    "participants": {"name": "other"},
    "code": {"code": "1"},
    "connections": {"port": 1},
    "exec": {"command": ["true"]},
    "processes": {"command": ["true"]},
    "files/mkdir": {"path": "a"},
    "files/move": {"path": "a", "to": "b"},
    "snapshot": {"name": "a"},
    "permissions/{permission}": {"option_id": None},
    "prompts": {"text": "pass"},
    "push": {"destination": "registry.example.org/a:b"},
    "requests": {"method": "_any", "params": {}},
    "result": {"result": "verified"},
    **{f"workspace/{verb}": {"paths": ["a"]} for verb in ("list", "read", "remove")},
}


@pytest.fixture(scope="module")
def daemon():
    with Offline(CONFIG) as own:
        own.listen.append("127.0.0.1:7420")
        yield own.start()


@pytest.fixture(scope="module")
def owner(daemon):
    return daemon.tenant()


@pytest.fixture(scope="module")
def own(owner):
    return furnish(owner)


@pytest.fixture(scope="module")
def routes(daemon):
    paths = daemon.http(False).get("/openapi.json").json()["paths"]
    return [
        SimpleNamespace(
            method=method, path=path, operator=found["description"].endswith("scope operator."), **found
        )
        for path, methods in paths.items()
        for method, found in methods.items()
    ]


def aims(route, own, first=None):
    """The owner's things for each parameter of the path, or with `first` in place of the first of them."""
    inner = {
        "key": "format",
        "path": "page.html",
        "permission": "1",
        "name": own.participant,
        "build_id": own.build,
        "index": "0",
        "process_id": "prc_1",
        "connection_id": "fil_1",
        "stream": "stdout",
    }
    names = re.findall(r"{(\w+)}", route.path)
    return {
        name: inner[name] if index else first or getattr(own, NOUNS[route.path.split("/")[2]])
        for index, name in enumerate(names)
    }


def call(http, route, own, first=None, wait=None):
    path = route.path.format(**aims(route, own, first))
    body = next((body for end, body in BODIES.items() if route.path.endswith(end)), {})
    query = {"path": "a"} if "/files" in path and route.method != "post" else None
    if wait and any(each["name"] == "wait" for each in getattr(route, "parameters", ())):
        query = {"wait": wait}
    return http.request(
        route.method, path, params=query, json=body if hasattr(route, "requestBody") else None
    )


def test_every_route_is_described(routes):
    assert [route.path for route in routes if not route.summary] == []
    assert len({route.operationId for route in routes}) == len(routes)


def test_no_route_but_the_public_ones_answers_without_a_token(daemon, own, routes):
    assert {route.path for route in routes if not route.security} == PUBLIC
    for http in (daemon.http(False), daemon.http("pf_unknown")):
        assert {call(http, route, own).status_code for route in routes if route.security} == {401}


def test_an_operators_routes_are_refused_to_a_tenant_and_writes_to_a_reader(daemon, owner, own, routes):
    http = daemon.http(owner.link.token)
    assert {call(http, route, own).status_code for route in routes if route.operator} == {403}
    reader = daemon.http(daemon.client().tokens.create({"tenant": own.tenant, "scopes": ["read"]}).token)
    writes = [
        r for r in routes if r.method != "get" and not r.path.endswith(("workspace/list", "workspace/read"))
    ]
    assert [route.path for route in writes if call(reader, route, own).status_code != 403] == []


def test_another_tenants_thing_looks_like_none_on_every_route(daemon, client, owner, own, routes):
    stranger, checked = daemon.http(client.link.token), 0
    for route in (route for route in routes if "{" in route.path and route.security and not route.operator):
        if route.operationId in ("set_secret", "log_in"):
            continue  # It makes the caller one of that name.
        real = getattr(own, NOUNS[route.path.split("/")[2]])
        unreal = real[:-1] + ("0" if real[-1] != "0" else "1")
        refused = call(stranger, route, own)
        assert refused.status_code == 404, (route.path, refused.text)
        assert refused.text.replace(real, unreal) == call(stranger, route, own, unreal).text, route.path
        if (
            route.method == "get"
            and route.path.count("{") == 1
            and not route.path.endswith(("events", "builds", "files/list", "files/tar"))
        ):
            checked += 1
            assert call(daemon.http(owner.link.token), route, own).status_code == 200, route.path
    assert checked > 20


def test_no_list_shows_anything_of_another_tenant(daemon, client, owner, own, routes):
    names = [value for value in vars(own).values() if isinstance(value, str)]
    lists = [r for r in routes if r.method == "get" and "{" not in r.path and not r.operator]

    def seen(token):
        text = " ".join(call(daemon.http(token), route, own).text for route in lists)
        return {name for name in names if name in text}

    assert seen(client.link.token) == set()
    assert {own.run, own.image, own.session, own.agent, own.gate, own.build} <= seen(owner.link.token)


def test_no_request_body_can_name_another_tenants_thing(daemon, client, own, routes):
    file = {"role": "a", "filename": "a", "blob": own.blob}
    package = own.package | {"files": own.package["files"] | {"reference/photos.json": {"blob": own.blob}}}
    naming = {
        "agents": [{"name": "a", "harness": own.profile}],
        "builds": [{"folder": own.folder}],
        "conformances": [package],
        "contracts": [package],
        "gates": [own.gate_request],
        "harness-conformances": [
            {"profile": own.profile},
            {"trial": {"image": own.image, "entrypoint": "a"}},
        ],
        "harness-profiles": [{"name": "p", "release": own.release}],
        "harness-releases": [{"image": own.image, "entrypoint": "a"}],
        "images": [{"image": own.image}],
        "runs": [
            request("true", stdin={"blob": own.blob}),
            request("true", image=own.image),
            {"kind": "check", "script": "", "artifacts": [file]},
            {"kind": "check", "implementation": own.image},
        ],
        "runs/batch": [{"runs": [request("true", image=own.image)]}],
        "sandboxes": [
            {"image": own.image},
            {"workspace": {"blob": own.blob}},
            {"secrets": {"A": own.secret}},
        ],
        "sessions": [{"agent": own.agent}],
        "verifications": [{"contract": own.contract, "summary_md": "a"}],
        **dict.fromkeys(("blobs", "clones", "images/import", "runs/cancel", "webhooks"), ()),
    }
    creating = [r.path for r in routes if r.method == "post" and "{" not in r.path and not r.operator]
    assert sorted(f"/v1/{path}" for path in naming) == sorted(creating)
    for path, body in ((path, body) for path, bodies in naming.items() for body in bodies):
        refused = daemon.http(client.link.token).post(f"/v1/{path}", json=body)
        assert refused.status_code in (404, 422), (path, refused.text)
        assert re.search("There is no|there is no|no image", refused.text), (path, refused.text)


@pytest.fixture(scope="module")
def limited(daemon, owner):
    """The token of a colleague of the owner's."""
    return colleague(daemon, owner, "colleague").link.token


def test_a_colleagues_thing_looks_like_none_on_every_route(daemon, owner, own, routes, limited):
    http, himself = daemon.http(limited), daemon.http(colleague(daemon, owner, own.token).link.token)
    checked = set()
    for route in (route for route in routes if "{" in route.path and route.security and not route.operator):
        if (noun := NOUNS[route.path.split("/")[2]]) in SHARED or noun == "tenant":
            continue
        # What is running is also in memory, where a route could find it without the store.
        for real in [getattr(own, noun), *([own.session, own.sealed_run] if noun == "run" else [])]:
            unreal = real[:-1] + ("0" if real[-1] != "0" else "1")
            refused = call(http, route, own, real, wait=60)
            assert refused.status_code == 404, (route.path, refused.text)
            assert refused.text.replace(real, unreal) == call(http, route, own, unreal).text, route.path
        if route.method == "get" and route.path.endswith("_id}") and route.path.count("{") == 1:
            checked.add(noun)
            assert call(himself, route, own).status_code == 200, route.path
    assert checked >= {"run", "session", "sandbox", "build", "gate", "verification", "harness_conformance"}
    build = f"/v1/organizations/{own.tenant}/harness-builds/{own.build}"
    assert [each.get(build).status_code for each in (http, himself)] == [404, 200]


def test_a_colleague_is_shown_what_is_shared_and_no_work(daemon, owner, own, routes, limited):
    things = {noun: value for noun, value in vars(own).items() if isinstance(value, str)}
    # A profile names the test that verified it, and the other three are no work.
    known = SHARED | {"harness_conformance", "tenant", "participant", "folder"}
    reads = [r for r in routes if r.method == "get" and r.security and not r.operator]
    shared = [r for r in reads if "{" in r.path and NOUNS[r.path.split("/")[2]] in SHARED]

    def seen(token, among):
        text = " ".join(call(daemon.http(token), route, own).text for route in among)
        return {noun for noun, value in things.items() if value in text}

    lists = [route for route in reads if "{" not in route.path]
    assert {"agent", "image", "contract", "profile", "secret"} <= seen(limited, lists) <= known
    assert seen(limited, shared) <= known
    assert [r.path for r in shared if call(daemon.http(limited), r, own, wait=1).status_code != 200] == []
    work = {"run", "session", "sandbox", "gate", "build", "verification"}
    assert work <= seen(colleague(daemon, owner, own.token).link.token, lists)


def test_a_colleague_changes_nothing_that_is_shared_but_images(daemon, owner, own, routes, limited):
    # These make something of the caller's own.
    allowed = {"set_secret", "log_in", "log_out", "upload_artifact"}
    answers = {
        route.operationId: call(daemon.http(limited), route, own).json().get("code")
        for route in routes
        if route.method != "get" and "{" in route.path and not route.operator
        if NOUNS[route.path.split("/")[2]] in SHARED - {"image"} and route.operationId not in allowed
    }
    # Nobody may do these to things in this state.
    anyway = {"delete_profile", "delete_release", "rerun_conformance"}
    assert {name for name, code in answers.items() if code != "own_only"} <= anyway, answers
    making = {
        "agents": {"name": "new", "harness": own.profile},
        "harness-profiles": {"name": "new", "release": own.release},
        "harness-releases": {"image": "builtin:python", "entrypoint": "new"},
    }
    for path, body in making.items():
        assert daemon.http(limited).post(f"/v1/{path}", json=body).json()["code"] == "own_only"


def test_a_colleague_submits_to_a_shared_contract_but_names_no_file_of_the_owners(daemon, own, limited):
    client = daemon.client(limited)
    naming = {
        "builds": {"folder": own.folder},
        "gates": own.gate_request,
        "runs": request("true", stdin={"blob": own.blob}),
        "sandboxes": {"workspace": {"blob": own.blob}},
        "sessions": {"agent": own.agent, "workspace": {"blob": own.folder}},
    }
    for path, body in naming.items():
        assert daemon.http(limited).post(f"/v1/{path}", json=body).json()["code"] == "unknown_blob", path
    answer = {"role": "predictions", "filename": "p.json", "text": "{}"}
    done = client.verifications.submit({"contract": own.contract, "artifacts": [answer]}, wait=120)
    assert [(each.id, each.state) for each in client.verifications.list().items] == [(done.id, "finished")]
    assert client.runs.get(done.stages[0].run_id).opened_by.person == "colleague"


def test_tenants_do_not_share_idempotency_keys(daemon):
    first, second = (daemon.tenant().idempotent("k").runs.submit(request("true"), wait=60) for _ in range(2))
    assert first.id != second.id


def schemathesis_config(own, routes, ended_session, removals=False):
    """Aim each route at a real thing, so that what is generated gets past the lookup."""
    # A registry that cannot be reached is rightly a 503, so a push goes to an address that is refused.
    lines = ["[parameters]", '"query.wait" = 0', '"body.destination" = "127.0.0.1:9/a:b"']
    # So does a pull, since almost any word is a name at Docker Hub.
    lines += [
        "[[operations]]",
        'include-operation-id = "register_image"',
        'parameters = { "body.image" = "127.0.0.1:9/a:b" }',
    ]
    # It goes through every table for every request, so routes with the same aims share one.
    aimed = defaultdict(list)
    for route in routes:
        # What would take a thing from the other routes gets only generated names, unless `removals`.
        removes = route.method == "delete" or route.path.endswith(("close", "revoke"))
        if "{" in route.path and route.security and (removals or not removes):
            values = aims(route, own)
            if route.path == "/v1/sessions/{session_id}/events":
                values["session_id"] = ended_session
            if route.path.endswith("files/events"):
                values["sandbox_id"] = "none"  # A watch never ends.
            given = ", ".join(f'"path.{name}" = "{value}"' for name, value in values.items())
            aimed[given].append(route.operationId)
    for given, names in aimed.items():
        lines += [
            "[[operations]]",
            f"include-operation-id = {json.dumps(names)}",
            f"parameters = {{ {given} }}",
        ]
    return "\n".join(lines)


def schemathesis(daemon, folder, token, checks, *options, env=None):
    """With the config that is in `folder`."""
    fixed = ["--seed=1", "--phases=fuzzing", "--no-color", "--warnings=off", "--suppress-health-check=all"]
    fixed += [
        "--generation-database=none",
        f"--checks=not_a_server_error,{checks}",
        f"-HAuthorization: Bearer {token}",
    ]
    # By default it spends a tenth of its time collecting garbage.
    start = "import gc; gc.set_threshold(100_000); from schemathesis.cli import schemathesis; schemathesis()"
    program = [sys.executable, "-c", start]
    argv = daemon.beside(*program, "run", "http://127.0.0.1:7420/openapi.json", *fixed, *options)
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True, env=os.environ | (env or {}))


def routes_passed(done):
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return int(re.search(r"Tested: (\d+)", done.stdout)[1])


@pytest.mark.system
@pytest.mark.timeout(900)
def test_schemathesis_as_a_stranger_sees_and_changes_nothing_of_another_tenant(
    daemon, client, owner, own, routes, tmp_path
):
    things = {name: value for name, value in vars(own).items() if isinstance(value, str)}
    # The stranger can have its own things of these names.
    marks = [value for name, value in things.items() if name not in ("secret", "registry", "participant")]
    fields = things | {
        "job": own.gate,
        "cursor": own.webhook,
        "harness": own.profile,
        "contract_id": own.contract,
    }
    fields |= dict.fromkeys(("entry_tar", "base_tar"), own.gate_request["base_tar"]) | {
        "implementation": own.image
    }
    env = {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("stranger_hooks.py")),
        "OWNERS_THINGS": json.dumps({"fields": fields, "marks": [*marks, "onerror=alert(1)"]}),
    }
    (tmp_path / "schemathesis.toml").write_text(schemathesis_config(own, routes, own.session, removals=True))
    reads = [r for r in routes if r.method == "get" and not r.operator and not r.path.endswith("events")]

    def owners_view():
        http = daemon.http(owner.link.token)
        found = {r.path: call(http, r, own).content for r in reads if r.security and r.path != "/v1/status"}
        # A lease is renewed meanwhile, and a delivery that an earlier test caused is tried again.
        deliveries = "/v1/webhooks/{webhook_id}/deliveries"
        return found | {
            "/v1/leases": re.sub(rb'"expires_at":"[^"]*"', b"", found["/v1/leases"]),
            deliveries: [delivery["id"] for delivery in json.loads(found[deliveries])["items"]],
        }

    def drive(token, *options):
        return schemathesis(daemon, tmp_path, token, "no_other_tenants_data", *options, env=env)

    before = owners_view()
    assert routes_passed(drive(client.link.token, "--max-examples=6")) >= len(routes) - 1
    assert [path for path, content in owners_view().items() if content != before[path]] == []
    seen_by_owner = drive(owner.link.token, "--max-examples=3", "--include-operation-id=get_run")
    assert "The reply shows another tenant's" in seen_by_owner.stdout


@pytest.mark.system
@pytest.mark.timeout(900)
def test_schemathesis_as_a_colleague_sees_nothing_of_the_owners_work(daemon, owner, own, routes, tmp_path):
    work = ("run", "sealed_run", "session", "sandbox", "gate", "build", "verification", "blob", "webhook")
    fields = {noun: getattr(own, noun) for noun in work} | {
        "job": own.gate,
        "resume": own.session,
        "conversation": own.session,
        "person": own.token,
        "folder": own.folder,
    }
    env = {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("stranger_hooks.py")),
        "OWNERS_THINGS": json.dumps(
            {"fields": fields, "marks": [*(fields[noun] for noun in work), "onerror=alert(1)"]}
        ),
    }
    (tmp_path / "schemathesis.toml").write_text(schemathesis_config(own, routes, own.session, removals=True))
    token = colleague(daemon, owner, "stranger").link.token
    options = "--max-examples=2", "--exclude-operation-id=remove_image"  # Images are shared.
    done = schemathesis(daemon, tmp_path, token, "no_other_tenants_data", *options, env=env)
    assert routes_passed(done) >= len(routes) - 2
    assert (owner.sessions.get(own.session).state, owner.sandboxes.get(own.sandbox).state) == (
        "idle",
        "running",
    )


@pytest.mark.system
@pytest.mark.timeout(900)
def test_schemathesis_finds_no_server_error_and_no_mismatch(daemon, owner, own, routes, tmp_path):
    token = daemon.client().tokens.create({"tenant": own.tenant, "scopes": ["operator"]}).token
    ended = owner.profiles.conformance(own.harness_conformance).findings.session
    # Changing this tenant could limit the very requests that follow.
    targets = SimpleNamespace(**vars(own) | {"tenant": daemon.tenant("spare").tokens.identity().tenant.name})
    (tmp_path / "schemathesis.toml").write_text(schemathesis_config(targets, routes, ended))
    checks = "status_code_conformance,content_type_conformance,response_schema_conformance"
    done = schemathesis(
        daemon, tmp_path, token, checks, "--max-examples=12", "--exclude-operation-id=revoke_token"
    )
    assert routes_passed(done) >= len(routes) - 2
