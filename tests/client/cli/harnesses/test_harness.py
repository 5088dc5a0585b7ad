import codecs
import json
import re
import shlex

import pytest

from pinfold.cli.harnesses.releases import read_object
from pinfold.protocols.problems import Problem
from tests.support.agents import REFERENCE, ROOT
from tests.support.images import pack

ENTRY = ("--entrypoint", "python3", "--arg", "/opt/agent.py")


@pytest.fixture
def cli(daemon, client):
    return lambda *words: daemon.cli(*words, token=client.link.token)


def image_of(client, program, note=""):
    return client.images.upload(pack({"/opt/agent.py": program.read_text() + note}).archive()).image


@pytest.mark.slow
def test_harness_test_exits_by_its_result_and_its_evidence_checks_offline(daemon, client, cli, tmp_path):
    trial = (
        "harness",
        "test",
        "oci",
        "--image",
        image_of(client, ROOT / "tests/daemon/areas/harnesses/faulty.py"),
        *ENTRY,
    )
    failed = cli(*trial, "--configuration", '{"fault": "framing"}')
    assert failed.returncode == 1
    assert re.search("framing +FAILED .*Starting up", failed.stdout)
    assert cli("harness", "test", "oci", "--image", "example.org/a:1", *ENTRY).returncode == 2
    passed = cli(*trial, "--name", "mine", "--json")
    assert (passed.returncode, json.loads(passed.stdout)["state"]) == (0, "passed")

    def check(text):
        (file := tmp_path / "evidence.json").write_text(text, encoding="utf-16")
        key, nowhere = client.host.signing_key().public_key, {"PINFOLD_URL": f"unix:{tmp_path}/none"}
        return daemon.cli("harness", "check", file, "--key", key, env=nowhere).returncode

    assert [check(passed.stdout), check(passed.stdout.replace("mine", "other")), check("{}")] == [0, 1, 2]


@pytest.mark.slow
def test_an_update_inherits_checks_its_version_first_and_prints_a_rollback_that_works(client, cli):
    old, new = image_of(client, REFERENCE), image_of(client, REFERENCE, "# rebuilt")
    terms = (*ENTRY, "--model-wire", "openai-chat", "--no-mcp", "--configuration", '{"a": "it\'s"}')
    assert cli("harness", "add", "oci", "--name", "h", "--image", old, *terms).returncode == 0
    [first] = client.releases.list().items

    stale = cli("harness", "update", "h", "oci", "--image", new, "--expected-version", "2")
    assert (stale.returncode, "is at version 1" in stale.stderr, client.releases.list().items) == (
        2,
        True,
        [first],
    )

    update = ("harness", "update", "h", "oci", "--image", new, "--expected-version", "1")
    stopped = cli(*update, "--configuration-schema", '{"required": ["b"]}')
    [recovery] = re.findall("recover with: pinfold (.*)", stopped.stderr)
    assert (stopped.returncode, client.profiles.get("h").version) == (2, 1)
    moved = json.loads(cli(*shlex.split(recovery), "--configuration", '{"b": 1}', "--json").stdout)
    second = client.releases.get(moved["release"])
    assert (second.image, second.args, second.model_wires, second.mcp) == (
        new,
        first.args,
        ["openai-chat"],
        False,
    )
    assert (moved["version"], moved["verified"]) == (2, True)

    assert cli(*shlex.split(moved["rollback"])[1:]).returncode == 0
    back = client.profiles.get("h")
    assert (back.version, back.release, back.configuration, back.verified) == (
        3,
        first.id,
        {"a": "it's"},
        True,
    )


@pytest.mark.parametrize(
    ("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_a_configuration_file_is_read_as_people_save_it(tmp_path, mark, encoding):
    (file := tmp_path / "my settings.json").write_bytes(mark + '{\r\n"a": "é"}\r\n'.encode(encoding))
    assert read_object("--configuration", str(file)) == {"a": "é"}
    file.write_text('{\n"a": 1,\n}')
    with pytest.raises(Problem, match=r"line [23]"):
        read_object("--configuration", str(file))
