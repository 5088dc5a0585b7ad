import json
from contextlib import closing

import pytest

from pinfold import Problem
from tests.support import leaks
from tests.support.daemon import eventually
from tests.support.guests import request

TRUE = request("true")
CHECK = {"kind": "check", "script": "pass"}


def refused(daemon, client, **options):
    response = daemon.http(client.link.token).post(options.pop("path", "/v1/runs"), **options)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    assert client.runs.list().items == []
    assert client.tokens.identity().tenant.usage.stored_bytes == 0
    return response.status_code, response.json()


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({"command": ["true"]}, "kind", "is required"),
        ({"kind": "session"}, "kind", "must be one of"),
        (TRUE | {"comand": []}, "comand", "not a known key"),
        (TRUE | {"command": "true"}, "command", "array"),
        (TRUE | {"command": ["a\0b"]}, "command[0]", "NUL"),
        (TRUE | {"limits": {"memory_mb": 12289}}, "limits.memory_mb", "12288"),
        (TRUE | {"limits": {"timeout_seconds": "5"}}, "limits.timeout_seconds", "number"),
        (TRUE | {"limits": {"vcpu": 0}}, "limits.vcpu", "greater than 0"),
        (TRUE | {"image": "python:3.12"}, "image", "digest"),
        (TRUE | {"pool": "nowhere"}, "pool", "no pool"),
        (TRUE | {"files": [{"filename": "../x", "text": ""}]}, "files[0].filename", "not a path"),
        (TRUE | {"files": [{"filename": "x"}]}, "files[0]", "exactly one"),
        (TRUE | {"stdin": {"base64": "%"}}, "stdin.base64", "not base64"),
        (
            CHECK | {"artifacts": [{"role": "a/b", "filename": "x", "text": ""}]},
            "artifacts[0].role",
            "not a path",
        ),
    ],
)
def test_a_bad_field_is_named_with_its_cause_and_nothing_is_stored(daemon, client, body, field, cause):
    status, problem = refused(daemon, client, json=body)
    assert (status, problem["errors"][0]["field"]) == (422, field)
    assert cause in problem["detail"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"kind": }', "line 2"),
        (b"[" * 100_000, "nested"),
        (b'{"kind": "command", "kind": "check"}', "twice"),
        (b'{"priority": NaN}', "finite"),
        (b'{"script": "\\ud800"}', "surrogate"),
        (b'{\n\n"script": "\xe9"}', "line 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_json_is_refused_with_the_place(daemon, client, content, cause):
    status, problem = refused(daemon, client, content=content)
    assert (status, problem["code"]) == (400, "malformed_json")
    assert cause in problem["detail"]


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_the_cap_is_refused_whether_or_not_its_length_is_declared(daemon, client, declared):
    chunks = [b" " * (1 << 20)] * 17
    status, problem = refused(daemon, client, content=b"".join(chunks) if declared else iter(chunks))
    assert (status, problem["code"]) == (413, "too_large")
    assert "/v1/blobs" in problem["detail"]


def test_a_body_of_too_many_values_is_refused_and_commas_in_text_are_not_values(daemon, client):
    status, problem = refused(daemon, client, json=TRUE | {"env": dict.fromkeys(range(100_000), 1)})
    assert (status, "100000 JSON values" in problem["detail"]) == (413, True)
    run = client.runs.submit(request("wc -c", stdin={"text": '\\",[{' * 100_000}), wait=60)
    assert client.runs.log(run.id) == b"500000\n"


def test_files_that_could_never_fit_the_shapes_disk_are_refused(client):
    blob = client.blobs.upload(bytes(5 << 20)).blob
    files = [{"filename": str(number), "blob": blob} for number in range(801)]
    with pytest.raises(Problem, match=r"raise limits\.disk_mb"):
        client.runs.submit(TRUE | {"files": files})


def test_a_bad_query_is_named(daemon, client):
    assert refused(daemon, client, path="/v1/runs?wait=soon", json=TRUE)[1]["errors"][0]["field"] == "wait"


@pytest.mark.slow
def test_a_shape_that_can_never_fit_is_refused_at_once(start_daemon):
    daemon = start_daemon("[shapes.huge]\nvcpu = 4096\nmemory_mb = 1024\ndisk_mb = 4000")
    client = daemon.tenant()
    assert refused(daemon, client, json=TRUE)[1]["code"] == "shape_too_large"
    assert (
        refused(daemon, client, json=TRUE | {"limits": {"memory_mb": 2000}})[1]["code"] == "no_covering_shape"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_body_saved_on_windows_is_read_the_same(daemon, client, encoding):
    content = (
        json.dumps(request("echo é"), indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    run = daemon.http(client.link.token).post("/v1/runs?wait=60", content=content).json()
    assert client.runs.log(run["id"]).decode() == "é\n"


def test_an_unknown_route_or_method_is_a_problem_document(daemon):
    http = daemon.http()
    assert http.get("/v1/nothing").json()["code"] == "not_found"
    response = http.put("/v1/runs")
    assert (response.status_code, response.json()["code"]) == (405, "method_not_allowed")
    assert "POST" in response.headers["Allow"]


@pytest.mark.slow
def test_a_connection_is_let_go_as_soon_as_its_peer_leaves(daemon):
    before = leaks.holdings(daemon)["fds"]
    for _ in range(200):
        with closing(daemon.http()) as http:
            assert http.get("/healthz").status_code == 200
    eventually(lambda: leaks.holdings(daemon)["fds"] < before + 100, 20)
