import os
import subprocess

import pytest

from pinfold.isolation.files import contexts
from pinfold.protocols.builds.dockerignore import Rules
from pinfold.protocols.text import Unreadable

FILES = [
    "a.md",
    "a.log",
    "b+c",
    "é.env",
    "keep.md",
    "src/a.md",
    "src/a.py",
    "src/deep/a.log",
    "src/deep/b.py",
    "tmp1/x",
    "tmp22/x",
]


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    root = tmp_path_factory.mktemp("context")
    for name in (*FILES, ".git/config", "src/.git"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    os.mkfifo(root / "pipe")
    return root


def left_out(context, data):
    return " ".join(sorted(set(FILES) - set(contexts.paths(context, Rules(data)))))


CASES = {
    "*.md": "a.md keep.md",
    "*.md\n!keep.md": "a.md",
    "!keep.md\n*.md": "a.md keep.md",
    "/src/\n!src/deep/*.py": "src/a.md src/a.py src/deep/a.log",
    "src\n!**/*.py\nsrc/deep": "src/a.md src/deep/a.log src/deep/b.py",
    "**/*.log": "a.log src/deep/a.log",
    "*/*.md\n./tmp?": "src/a.md tmp1/x",
    "src/**/a.*": "src/a.md src/a.py src/deep/a.log",
    "# a.md\n\n  a.log  \ntmp[0-1]\ntmp[^1]*": "a.log tmp1/x tmp22/x",
    "*\n!src\n!*.*\n!b*": "tmp1/x tmp22/x",
}


@pytest.mark.parametrize(("rules", "expected"), [*CASES.items(), ("**.log\nb+c", "a.log b+c src/deep/a.log")])
def test_patterns_mean_what_they_do_to_docker(context, rules, expected):
    assert left_out(context, rules.encode()) == expected


@pytest.mark.slow
def test_buildah_leaves_out_the_same_files(context, tmp_path):
    buildah = ["unshare", "--mount", "buildah", f"--root={tmp_path}/root", f"--runroot={tmp_path}/run"]
    buildah.append("--storage-driver=vfs")

    def run(*arguments):
        return subprocess.check_output([*buildah, *arguments], text=True).strip()

    container = run("from", "scratch")
    # buildah does not look inside an ignored folder for a pattern that begins with a wildcard.
    for number, rules in enumerate(rules for rules in CASES if "!**" not in rules):
        (tmp_path / "rules").write_text(f"{rules}\npipe")
        options = (f"--contextdir={context}", f"--ignorefile={tmp_path}/rules")
        run("copy", *options, container, context, f"/case{number}")
        [copied] = tmp_path.glob(f"root/vfs/dir/*/case{number}")
        assert " ".join(sorted(name for name in FILES if not (copied / name).exists())) == CASES[rules]


def test_a_folder_comes_once_before_what_is_kept_in_it(context):
    rules = Rules(b"*\n!src/*.md\n!**/b.py\n!pipe\n!.git")
    assert list(contexts.paths(context, rules)) == ["src", "src/a.md", "src/deep", "src/deep/b.py"]


def test_an_ignored_folder_is_listed_only_if_something_in_it_could_be_kept():
    rules = Rules(b"!data/old\n*\n!*.py\n!src/*/keep")
    folders = ("data", "src", "src/a", "src/a/b")
    assert [rules.may_keep_some_of(folder) for folder in folders] == [False, True, True, False]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_rules_hold_however_they_were_saved(context, encoding, end):
    assert left_out(context, f"a.log{end}é.env{end}".encode(encoding)) == "a.log é.env"


def test_a_comment_may_be_in_any_encoding(context):
    assert left_out(context, "# Zoë's\na.log".encode("cp1252")) == "a.log"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.log\n" + "secret.env\r\n".encode("utf-16-le"), "changes its encoding on line 2"),
        ("a\né.env".encode("cp1252"), "not valid UTF-8 on line 2"),
        (b"a\nb\n[a", "on line 3, which is no pattern"),
        (b"[z-a]", "no pattern"),
        (b"a\n" * 600_000, "is over"),
    ],
    ids=range(5),
)
def test_rules_that_could_let_a_listed_file_through_are_refused(data, message):
    with pytest.raises(Unreadable, match=message):
        Rules(data)


def test_a_dockerfiles_own_ignore_file_comes_first(tmp_path):
    assert contexts.ignore_file(tmp_path, tmp_path / "Other") is None
    for name in (".dockerignore", ".containerignore", "Other.containerignore", "Other.dockerignore"):
        (tmp_path / name).touch()
        assert contexts.ignore_file(tmp_path, tmp_path / "Other") == tmp_path / name
