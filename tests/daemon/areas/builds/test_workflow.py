"""Builds from a real git host and registry, by an unprivileged daemon."""

import base64
import json
import secrets
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from pinfold.daemon.services.images.layer_builder import LayerBuilder
from tests.daemon.areas.builds.conftest import POOL
from tests.support.daemon import eventually
from tests.support.images import entry, output, pack, refusal, tar
from tests.support.people import colleague

SCRATCH = "FROM scratch\nCOPY note /note\n"
SECRET_LINES = ("first-line-of-the-key", "second-line-of-the-key")
MOUNT = "RUN --mount=type=secret,id=key"


def repository(host, files, **options):
    return host.repository(f"r{secrets.token_hex(4)}", files, **options)


def build(client, source, *, wait=200, **fields):
    """Of a repository, or of a Dockerfile alone."""
    if isinstance(source, str):
        fields["folder"] = client.blobs.upload(tar(entry("Dockerfile", source.encode()))).blob
    else:
        fields["repository"] = source.url
    return client.builds.submit(fields, wait=wait)


def log(client, made):
    return client.builds.log(made.id).decode()


def built(client, source, **fields):
    made = build(client, source, **fields)
    assert made.state == "succeeded", (made.failure, log(client, made))
    return made


def until_printed(client, made, line):
    printed = ""
    for event in client.builds.events(made.id):
        assert event.type == "output", printed
        if line in (printed := printed + event.data["text"]).splitlines():
            return


@pytest.mark.slow
def test_a_multi_stage_build_mints_a_release_once_with_its_provenance(builder, host, registry):
    own = builder.images.upload(pack({"/own": "mine"}, base=None).archive(), name="own").image
    dockerfile = f"""
        FROM {registry.address}/base:v1 AS first
        ARG WORD
        COPY . /source
        RUN cat /base /source/note > /made && echo " $WORD" >> /made && ls -A /source >> /made
        FROM builtin:python
        COPY --from=first /made /made
        COPY --from=localhost/own /own /own
        RUN python3 -c 'import secrets; print(secrets.token_hex())' > /random
    """
    files = {
        "app/Dockerfile": dockerfile,
        "app/note": " and git",
        "app/.dockerignore": "junk",
        "app/junk": "",
    }
    source = repository(host, files)
    request = {"repository": source.url, "ref": "main", "context": "app", "build_args": {"WORD": "a b"}}
    request |= {"entrypoint": "/made", "pool": "builders"}
    first = builder.builds.submit_harness("default", request, wait=200)
    assert first.state == "succeeded", (first.failure, log(builder, first))
    said = "from the registry and git a b\n.dockerignore\nDockerfile\nnote\nmine"
    assert output(builder, first.image, "cat", "/made", "/own") == said
    release = builder.releases.get(first.release)
    provenance = release.provenance
    assert (release.image, provenance.repository, provenance.commit) == (first.image, source.url, source.head)
    digests = {base.reference: base.digest for base in provenance.bases}
    assert digests.keys() == {f"{registry.address}/base:v1", "builtin:python", "localhost/own"}
    assert own.endswith(digests["localhost/own"])

    second = builder.builds.submit_harness("default", request, wait=200)
    assert "Using cache" in log(builder, second)
    assert (second.image, second.release) == (first.image, first.release)
    assert refusal(builder.images.remove, first.image).code == "image_in_use"
    builder.images.remove(own)


@pytest.mark.slow
def test_the_layer_cache_and_own_images_are_one_tenants(daemon, builder, registry):
    dockerfile = f"FROM {registry.address}/base:v1\nRUN head -c 9 /dev/urandom > /random"
    mine, other = built(builder, dockerfile, name="registry.invalid/cached:v2"), daemon.tenant()
    assert built(other, dockerfile).runtime_digest != mine.runtime_digest
    assert built(builder, dockerfile).runtime_digest == mine.runtime_digest
    for name in ("cached:v2", "registry.invalid/cached:v2"):
        assert output(builder, name, "cat", "/base") == "from the registry"
    assert build(builder, "FROM localhost/cached:v2\nLABEL a=b").state == "succeeded"
    assert build(builder, "FROM localhost/cached:v3").failure.code == "image_not_found"
    assert build(other, f"FROM {mine.image}").failure.code == "image_not_found"
    assert refusal(other.builds.get, mine.id).status == refusal(other.builds.log, mine.id).status == 404
    request = {"repository": "https://host/name", "entrypoint": "a"}
    assert refusal(other.builds.submit_harness, "default", request).status == 404


@pytest.mark.slow
def test_a_persons_snapshot_is_a_base_for_them_alone_and_what_they_build_is_shared(daemon, builder, registry):
    alice, bob = (colleague(daemon, builder, name) for name in ("alice", "bob"))
    image = alice.images.pull(f"{registry.address}/base:v1", wait=60).image
    sandbox = alice.sandboxes.create({"image": image, "limits": {"memory_mb": 64}}).id
    snapshot = alice.sandboxes.snapshot(sandbox, "hers").image
    alice.sandboxes.remove(sandbox)
    for base in ("localhost/hers", snapshot):
        assert build(bob, f"FROM {base}").failure.code == "image_not_found"
    assert bob.images.get(built(alice, "FROM localhost/hers\nLABEL a=b").image).person is None


@pytest.mark.slow
def test_a_step_cannot_read_the_state_or_reach_the_api_or_an_unlisted_address(daemon, builder, plain_host):
    plain_host.pages["/hello"] = lambda request: request.reply(200)
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        urls = {"api": f"{daemon.url}/healthz", "listed": f"{plain_host.url}/hello"}
        urls["unlisted"] = f"http://127.0.0.1:{unlisted.getsockname()[1]}/"
        probe = f"""
import glob, os, urllib.request as web
for name, url in {urls}.items():
    for way, proxies in ("proxy", None), ("direct", {{}}):
        try:
            print(name, way, web.build_opener(web.ProxyHandler(proxies)).open(url, timeout=5).status)
        except OSError as error:
            print(name, way, getattr(error, "code", "unreachable"))
roots = ["", *glob.glob("/proc/*/root")]
print("state", any(os.path.exists(root + {str(daemon.state_dir)!r}) for root in roots))
"""
        source = repository(
            plain_host, {"Dockerfile": "FROM builtin:python\nCOPY p /p\nRUN python3 /p", "p": probe}
        )
        lines = log(builder, built(builder, source)).splitlines()
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()
    expected = {"api proxy 403", "unlisted proxy 403", "listed proxy 200", "state False"}
    assert expected | {f"{name} direct unreachable" for name in urls} <= set(lines)
    assert any("[egress] build" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "fields", "code"),
    [
        ("echo the cause; exit 3", {}, "build_failed"),
        ("echo the cause; tail /dev/zero", {"shape": "small"}, "out_of_memory"),
        (
            "echo the cause; for n in 1 2 3; do head -c 50000000 /dev/zero >$n; done; sleep 600",
            {"shape": "narrow"},
            "out_of_disk",
        ),
        ("echo the cause; sleep 600", {"timeout_seconds": 10}, "timeout"),
    ],
)
def test_a_step_that_fails_or_passes_a_limit_is_named_with_its_output(
    client, registry, command, fields, code
):
    made = build(client, f"FROM {registry.address}/base:v1\nRUN {command}\nRUN true", **fields)
    assert (made.state, made.failure.code, made.image) == ("failed", code, None)
    assert made.failure.step == f"STEP 2/3: RUN {command}"
    assert "the cause" in made.failure.output


@pytest.mark.slow
def test_output_streams_live_and_a_cancel_ends_the_build(daemon, client, registry):
    made = build(client, f"FROM {registry.address}/base:v1\nRUN echo begun; sleep 600", wait=0)
    until_printed(client, made, "begun")
    assert client.builds.get(made.id).state == "running"
    assert client.builds.cancel(made.id).state == "cancelled"
    assert [run.state for run in client.runs.list(job=made.id).items] == ["finished"] * 2
    eventually(lambda: not list(daemon.state_dir.glob("cache/folders/.drafts/*")))


@pytest.mark.slow
def test_a_credential_fetches_for_its_tenant_and_reaches_no_step_layer_or_log(daemon, builder, host):
    look = "env; cat /proc/*/environ /proc/*/cmdline; find /source -type f | xargs cat; ls -A /source"
    dockerfile = f"FROM builtin:python\nCOPY . /source\nRUN ({look}) 2>&1 | tr '\\0' ' ' | tee /seen"
    source = host.repository("private", {"Dockerfile": dockerfile}, token="s3cret-token")
    made = built(builder, source)
    seen = log(builder, made) + output(builder, made.image, "cat", "/seen")
    database = b"".join(path.read_bytes() for path in daemon.state_dir.glob("data/*.*"))
    assert "HTTP_PROXY" in seen
    assert source.head.encode() in database
    for secret in ("s3cret-token", base64.b64encode(b"x-access-token:s3cret-token").decode()):
        assert secret not in seen + daemon.log()
        assert secret.encode() not in database
    assert not {".git", "[redacted]"} & set(seen.split())
    assert refusal(build, daemon.tenant(), source).code == "repository_not_found"


def holders(daemon):
    """The files of the daemon's state, with its layers, caches and database, that hold any of the secret."""
    search = ["grep", "-rlsF", "--devices=skip", *(f"-e{line}" for line in SECRET_LINES), daemon.state_dir]
    return subprocess.run(search, capture_output=True, text=True).stdout.split()


@pytest.fixture
def given(builder):
    builder.secrets.set("deploy", "\n".join(SECRET_LINES))
    return {"secrets": {"key": "deploy"}}


@pytest.mark.slow
def test_a_secret_reaches_the_steps_that_mount_it_and_no_layer_cache_or_log(daemon, builder, given):
    dockerfile = f"""
        FROM builtin:python
        {MOUNT} cat /run/secrets/key && echo && wc -c < /run/secrets/key > /length
        USER 1000
        {MOUNT},uid=1000,target=/tmp/key echo last is $(tail -n1 /tmp/key)
        RUN echo unmounted $(cat /run/secrets/key /tmp/key 2>&- | wc -c)
    """
    made = built(builder, dockerfile, **given)
    assert {"***", "last is ***", "unmounted 0"} <= set(log(builder, made).splitlines())
    assert output(builder, made.image, "sh", "-c", "cat /length /run/secrets/* /tmp/key 2>&-; true") == "44\n"
    assert not any(line in log(builder, made) + daemon.log() for line in SECRET_LINES)
    eventually(lambda: not holders(daemon))
    assert refusal(build, daemon.tenant(), dockerfile, **given).code == "secret_not_found"


@pytest.mark.slow
def test_a_buildah_that_dies_leaves_no_secret_in_the_cache(daemon, builder, given):
    crash = "for p in /proc/[0-9]*; do if grep -qa iid[f]ile $p/cmdline; then kill -9 ${p#/proc/}; fi; done"
    failure = build(
        builder, f"FROM builtin:python\n{MOUNT} cat /run/secrets/key; echo; {crash}", **given
    ).failure
    assert failure.code == "build_failed"
    assert not any(line in failure.output for line in SECRET_LINES)
    eventually(lambda: not holders(daemon))


def with_submodule(host, url, commit):
    source = repository(host, {"Dockerfile": "FROM scratch\nCOPY sub/note /note"})
    source.git("update-index", "--add", "--cacheinfo", f"160000,{commit},sub")
    source.commit({".gitmodules": f'[submodule "sub"]\npath = sub\nurl = {url}\n'})
    return source


@pytest.mark.slow
def test_submodules_are_opt_in_and_never_local(builder, host):
    inner = repository(host, {"note": "inner"})
    outer = with_submodule(host, inner.url, inner.head)
    assert build(builder, outer).failure.code == "build_failed"
    built(builder, outer, submodules=True)
    failure = build(builder, with_submodule(host, "file:///work/tree", inner.head), submodules=True).failure
    assert (failure.code, "transport 'file' not allowed" in failure.output) == ("fetch_failed", True)


@pytest.mark.slow
def test_a_private_submodule_is_fetched_only_for_a_repository_that_is_bound_too(builder, host):
    inner = host.repository("library", {"note": "inner"}, token="s3cret-token")
    stranger = with_submodule(host, inner.url, inner.head)
    assert build(builder, stranger, submodules=True).failure.code == "fetch_failed"
    stranger.folder.rename(host.folder / "product")
    stranger.url = f"{host.url}/git/product"
    built(builder, stranger, submodules=True)


@pytest.mark.slow
def test_another_repositorys_broken_credential_stops_only_a_build_that_needs_it(builder, host):
    public, lapsed = repository(host, {"note": ""}), host.repository("lapsed", {"note": ""}, token="new")
    source = with_submodule(host, public.url, public.head)
    source.folder = source.folder.rename(host.folder / "service")
    source.url = f"{host.url}/git/service"
    built(builder, source, submodules=True)
    source.commit({".gitmodules": f'[submodule "sub"]\npath = sub\nurl = {lapsed.url}\n'})
    assert f"credential for {lapsed.url}" in build(builder, source, submodules=True).failure.detail


@pytest.mark.slow
def test_a_github_credential_serves_any_spelling_of_a_repository_or_a_submodule(builder, host):
    host.pages["/app/installations/7/access_tokens"] = lambda request: request.reply(201, b'{"token": "ghs"}')
    inner = host.repository("Inner", {"note": "inner"}, token="ghs")
    middle = with_submodule(host, "../INNER.git", inner.head)
    outer = with_submodule(host, middle.url, middle.git("rev-parse", "HEAD"))
    outer.commit({"Dockerfile": "FROM scratch\nCOPY sub/sub/note /note"})
    outer.folder.rename(host.folder / "Outer")
    (host.folder / "outer").symlink_to("Outer")
    host.tokens |= {"Outer": "ghs", "outer": "ghs"}
    outer.url = f"{host.url}/git/outer"
    built(builder, outer, submodules=True)


@pytest.mark.slow
def test_a_context_counts_against_the_storage_quota(daemon, host):
    source = repository(host, {"Dockerfile": SCRATCH, "note": bytes(3 << 19)})
    assert build(daemon.tenant(max_stored_mb=1), source).failure.code == "storage_quota"


@pytest.mark.slow
def test_bases_that_do_not_fit_the_disk_are_not_copied(client):
    shared = tar(entry("noise", secrets.token_bytes(3 << 20)))
    images = [
        client.images.upload(pack({"/n": n}, base=None, layers=[shared]).archive()).image for n in "abc"
    ]
    failure = build(client, "".join(f"FROM {image}\n" for image in images), shape="cramped").failure
    assert (failure.code, "base images do not fit" in failure.detail) == ("out_of_disk", True)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["old", "plain"])
def test_an_older_commit_is_fetched_from_a_host_without_protocol_2(builder, host, style):
    source = repository(host, {"Dockerfile": SCRATCH, "note": "1"})
    source.commit({"Dockerfile": "broken"})
    source.url = source.url.replace("/git/", f"/{style}/")
    assert built(builder, source, ref=source.head).commit == source.head


def test_users_owners_deletions_and_the_images_own_command_survive_a_build(builder):
    dockerfile = """
        FROM builtin:python AS wanted
        SHELL ["bash", "-c"]
        RUN --mount=type=cache,target=/c [[ -d /c ]] && install -d -o 1000 /home/me && rm /usr/bin/yes
        USER 1000
        WORKDIR /home/me
        RUN id -u > me
        ENV WORD=set
        ENTRYPOINT ["sh", "-c", "echo $(cat me) $(stat -c %u me) $WORD $(which yes) $HTTP_PROXY"]
        FROM wanted
        RUN false
    """
    assert (
        output(builder, built(builder, dockerfile, target="wanted", no_cache=True).image) == "1000 1000 set\n"
    )


@pytest.mark.slow
def test_a_step_makes_a_user_who_can_open_the_standard_streams(builder):
    programs = LayerBuilder()
    programs.programs(["useradd"], required=True)
    programs.add_libraries(below=[])
    base = builder.images.upload(pack(base="builtin:sh", layers=[b"".join(programs.chunks())]).archive())
    dockerfile = f"""
        FROM {base.image}
        RUN useradd app
        USER app
        RUN cat /dev/stdin && id -un > /dev/stdout && echo $((6 * 7)) > /dev/stderr
    """
    assert {"app", "42"} <= set(log(builder, built(builder, dockerfile)).splitlines())


@pytest.mark.slow
def test_what_the_hosts_buildah_cannot_build_is_refused_before_any_image_is_looked_for(builder):
    # Debian 12 and 13 and Ubuntu 24.04 all have a buildah before 1.41.
    failure = build(builder, "FROM localhost/none\nRUN <<EOF\necho a\nEOF\nCOPY --link a b").failure
    assert failure.code == "buildah_too_old"
    assert "line 5 uses COPY --link, which needs buildah 1.41" in failure.detail


@pytest.mark.slow
def test_steps_see_todays_files_and_none_that_an_ignore_file_in_utf_16_lists(builder, host):
    steps = (
        "RUN --mount=type=bind,target=/bound echo bound $(ls /bound)\nCOPY . /all\nRUN echo copied $(ls /all)"
    )
    files = {"Dockerfile": f"FROM builtin:python\n{steps}", "secret.env": "", "a": ""}
    source = repository(host, files | {".dockerignore": "secret.env\r\nDockerfile\r\n".encode("utf-16")})
    assert {"bound a", "copied a"} <= set(log(builder, built(builder, source)).splitlines())
    source.commit({"b": ""})
    assert {"bound a b", "copied a b"} <= set(log(builder, built(builder, source)).splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_dockerfile_builds_however_it_was_saved(builder, host, encoding, end):
    text = f"FROM scratch{end}COPY \\{end}  é /note{end}"
    built(builder, repository(host, {"Dockerfile": text.encode(encoding), "é": "1"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"ref": "nowhere"},
        {"ref": "--upload-pack=touch"},
        {"repository": "--upload-pack=touch"},
        {"repository": "file:///etc"},
        {"context": "../up"},
        {"dockerfile": "/etc/passwd"},
        {"shape": "huge"},
        {"timeout_seconds": 1e9},
        {"platform": "linux/s390x"},
    ],
    ids=str,
)
def test_a_bad_request_is_refused_by_its_field_and_stores_nothing(client, host, fields):
    request = {"repository": repository(host, {}).url, "entrypoint": "a", **fields}
    problem = refusal(client.builds.submit_harness, client.tokens.identity().tenant.name, request)
    assert (problem.status, [error.field for error in problem.errors]) == (422, list(fields))
    assert client.builds.list().items == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "fields", "code"),
    [
        ({"README": ""}, {}, "dockerfile_not_found"),
        ({"Dockerfile": SCRATCH}, {"context": "none"}, "context_not_found"),
        ({"Dockerfile": SCRATCH, "out": Path("/etc")}, {"context": "out"}, "path_leaves_source"),
        ({"Dockerfile": Path("/proc/self/environ")}, {}, "path_leaves_source"),
        ({"Dockerfile": SCRATCH, "note": bytes(3 << 20)}, {}, "source_too_large"),
        ({"Dockerfile": "#" * (1 << 20) + "\n"}, {}, "invalid_dockerfile"),
        ({"Dockerfile": SCRATCH, ".dockerignore": "[a"}, {}, "invalid_source"),
        ({"Dockerfile": "RUN true"}, {}, "invalid_dockerfile"),
        ({"Dockerfile": "FROM localhost/none"}, {}, "image_not_found"),
    ],
)
def test_a_bad_source_fails_clearly_and_mints_nothing(client, host, files, fields, code):
    request = {"repository": repository(host, files).url, "entrypoint": "a", **fields}
    made = client.builds.submit_harness(client.tokens.identity().tenant.name, request, wait=200)
    assert (made.state, made.failure.code) == ("failed", code)
    assert client.releases.list().items == []


@pytest.mark.slow
def test_a_build_waits_for_a_pool_keeps_its_commit_and_resumes_after_a_crash(start_daemon, plain_host):
    config = f'[egress]\nbuild = ["{plain_host.address}"]\n'
    daemon = start_daemon(config)
    wait = (
        f"until python3 -c 'import urllib.request as u; u.urlopen(\"{plain_host.url}/go\")' 2>&-; do :; done"
    )
    dockerfile = f"FROM builtin:python\nCOPY note /note\nRUN echo begun; {wait}"
    source = repository(plain_host, {"Dockerfile": dockerfile, "note": "first"})
    source.git("branch", "a-moving-branch")
    request = {"repository": source.url, "ref": "a-moving-branch", "entrypoint": "a"}
    reply = daemon.http().post("/v1/organizations/default/harness-builds", json=request)
    assert (reply.status_code, reply.json()["waiting_for"]["code"]) == (202, "no_pool")
    source.git("branch", "--force", "a-moving-branch", source.commit({"note": "second"}))
    client = daemon.client()
    eventually(lambda: client.runs.list(job=reply.json()["id"]).items)
    made = client.builds.get(reply.json()["id"])
    assert (made.state, made.waiting_for.code) == ("pending", "no_pool")

    assert daemon.reload(config + POOL)
    until_printed(client, made, "begun")
    daemon.kill()
    plain_host.pages["/go"] = lambda request: request.reply(200)
    client = daemon.start().client()
    done = daemon.cli("harness", "build", "status", made.id, "--json")
    made = json.loads(done.stdout)
    assert (done.returncode, made["commit"]) == (0, source.head), done.stderr
    assert output(client, made["image"], "cat", "/note") == "first"
    assert not any(b"a-moving-branch" in path.read_bytes() for path in daemon.state_dir.glob("data/*.*"))


@pytest.mark.slow
def test_a_base_with_a_refused_layer_makes_no_image(client, registry):
    base = registry.push(pack(base=None, layers=[tar(entry("pipe", type=tarfile.CHRTYPE, devmajor=1))]))
    made = build(client, f"FROM {base}\nENV A=b")
    assert (made.state, made.image, "is a device" in made.failure.detail) == ("failed", None, True), made
    assert "build" not in [view.source for view in client.images.list().items]


@pytest.mark.slow
def test_an_own_image_that_is_named_as_a_registrys_is_pointed_out(client, registry):
    own = client.images.upload(pack({"/a": ""}, base=None).archive(), name=f"{registry.address}/mine").image
    assert f"write {own}" in build(client, f"FROM {registry.address}/mine").failure.detail
