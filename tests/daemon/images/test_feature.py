import pytest

from pinfold.protocols.problems import Problem
from tests.support.images import pack


def output(client, image, *command):
    run = client.runs.submit({"kind": "command", "image": image, "command": command or None}, wait=120)
    assert run.outcome.exit_code == 0, run
    return client.runs.log(run.id).decode()


def test_imported(client):
    view = client.images.upload(pack({"/a": "hi"}, base="builtin:sh").archive())
    assert output(client, view.image, "cat", "/a") == "hi"
    assert client.images.get(view.image) == view
    client.images.upload(b"".join(client.images.export(view.image)))
    client.images.remove(view.image)
    with pytest.raises(Problem):
        output(client, view.image)
    assert output(client, "builtin:python", "echo") == "\n"


def test_pulled(client, registry):
    assert output(client, registry.push(pack({"/a": "ho"}, base="builtin:sh")), "cat", "/a") == "ho"
