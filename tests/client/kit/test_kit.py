"""The kit under the host's Node. Its programs are these tests' own; entries run in tests/daemon/gates."""

import json
import os
import random
import subprocess
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import pytest

KIT = Path(str(files("pinfold") / "kit"))
UNFINISHED = ("the checks ran to the end", "failed")


@pytest.fixture
def run(tmp_path):
    def run(program, stdin=""):
        report = tmp_path / "report.json"
        done = subprocess.run(
            ["node", program, KIT.as_uri()],
            cwd=tmp_path,
            env={**os.environ, "LAUNCHPAD_GATE_OUT": str(report), "SECRET": "s"},
            input=stdin,
            capture_output=True,
            text=True,
            umask=0o077,
        )
        tests = json.loads(report.read_text())["tests"] if report.exists() else []
        return done, [(test["name"], test["status"]) for test in tests]

    return run


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("done()", [("the checks ran at least one test", "failed")]),
        ("await test('a', () => {}); throw new Error('x')", [("a", "passed"), UNFINISHED]),
        ("await test('a', () => new Promise(() => {})); done()", [UNFINISHED]),
        ("await test('a', () => process.exit(0)); done()", [UNFINISHED]),
        ("await test('a', () => {}); test('b', async () => {}); done()", [("a", "passed"), UNFINISHED]),
        ("await test('a', () => {}); await test('a', () => {}); done()", [("a", "passed"), ("a", "failed")]),
        ("await test('a', () => { throw undefined }); done()", [("a", "failed")]),
    ],
)
def test_a_report_is_never_empty_or_green_by_accident(run, tmp_path, body, expected):
    start = f"import {{ harness }} from '{KIT.as_uri()}/harness.mjs'; const {{ test, done }} = harness();"
    (tmp_path / "run.mjs").write_text(start + body)
    done, tests = run(tmp_path / "run.mjs")
    assert (done.returncode, tests) == (1, expected)


def test_the_entry_helpers_keep_their_guarantees(run):
    done, tests = run(Path(__file__).with_name("guarantees.mjs"))
    assert done.returncode == 0, done.stderr
    assert [status for _, status in tests] == ["passed"] * 10


def test_the_xml_reader_agrees_with_expat(run):
    rng = random.Random(5)
    seeds = [
        "<a x=\"1 &amp;\n2\" y='&#x41;'>t&lt;<b/><![CDATA[<&]]>&#233;<!-- c --><?p q?>\r\n<c>é</c ></a>\n",
        "<!-- c --> <a><a>]] > &quot;</a></a>",
    ]
    pieces = [*"<>/&;\"'=!-?[] ax#1\0", "", "", "]]>", "<b>", "</b>", ' x="1"', "&#0;", "<?xml ?>"]
    documents = ['<?xml version="1.0" encoding="UTF-8"?>\n' + seeds[0], ""]
    for _ in range(3000):
        seed = rng.choice(seeds)
        at = rng.randrange(len(seed))
        documents.append(seed[:at] + rng.choice(pieces) + seed[at + rng.randrange(3) :])

    def expat(document):
        try:
            root = ElementTree.fromstring(document.encode())
        except (ElementTree.ParseError, ValueError):
            return None
        return [[node.tag, node.attrib, "".join(node.itertext())] for node in root.iter()]

    done, _ = run(Path(__file__).with_name("read_xml.mjs"), json.dumps(documents))
    ours = dict(zip(documents, json.loads(done.stdout), strict=True))
    assert ours == {document: expat(document) for document in documents}
    assert 100 < sum(tree is not None for tree in ours.values()) < len(ours) - 100
