"""What ordinary programs expect of the built-in images."""

import base64
import io
import zipfile

import pytest

from tests.support.guests import output, python, shell


def wheel():
    members = {
        "answer.py": "def main(): print(42)",
        "answer-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: answer\nVersion: 1\n",
        "answer-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "answer-1.dist-info/entry_points.txt": "[console_scripts]\nanswer = answer:main\n",
        "answer-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return {"filename": "answer-1-py3-none-any.whl", "base64": base64.b64encode(content.getvalue()).decode()}


def test_they_know_time_zones_and_keep_utc(client):
    script = """
        python3 -c 'import datetime as d, zoneinfo as z
for name in "UTC", "Asia/Tokyo": print(d.datetime.fromtimestamp(0, z.ZoneInfo(name)).hour)'
        bash -c 'TZ=America/New_York date -d @0 +%H%Z; date +%Z'
    """
    assert output(shell(client, script, limits={"vcpu": 1})).split() == ["0", "9", "19EST", "UTC"]


def test_the_libraries_that_most_wheels_assume_are_there(client):
    source = """
        import ctypes
        for name in "libstdc++.so.6", "libz.so.1", "libresolv.so.2", "libgcc_s.so.1", "libnsl.so.1":
            ctypes.CDLL(name)
    """
    assert output(python(client, source, limits={"vcpu": 1})) == ""


@pytest.mark.slow
def test_pip_installs_a_wheel_although_the_root_is_read_only(client):
    script = "pip install -q --no-index *.whl 2>/dev/null && python3 -c 'import answer; answer.main()'"
    assert output(shell(client, script, files=[wheel()], limits={"vcpu": 1})) == "42"


@pytest.mark.system
def test_a_virtual_environment_has_its_own_pip(client):
    script = "python3 -m venv v && . v/bin/activate && pip install -q --no-index *.whl && answer"
    assert output(shell(client, script, files=[wheel()], limits={"vcpu": 1})) == "42"
