import random
import subprocess

import pytest

from pinfold.protocols.workspace.ignores import Ignores, text_of

NAMES = ["a", "b", "ab", "a.c", "#a", "!a", "a b", "*"]
STEPS = ["a", "b", "*", "**", "a*", "*.c", "?", "[ab]", "[^a]", "[!b]b", "\\#a", "\\!a", "a\\ b", "\\*"]


def test_random_rules_ignore_what_git_ignores(tmp_path):
    chance = random.Random(5)
    for case in range(150):
        for _ in range(8):
            folder = tmp_path.joinpath(str(case), *chance.choices(NAMES[:2], k=chance.randrange(3)))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / chance.choice(NAMES[2:])).touch()
            if chance.random() < 0.4:
                rules = [
                    chance.choice(["", "", "/", "!", "#"])
                    + "/".join(chance.choices(STEPS, k=chance.choice([1, 1, 2, 3])))
                    + chance.choice(["", "", "/", " ", "\r"])
                    for _ in range(3)
                ]
                (folder / ".gitignore").write_text("\n".join(rules) + "\n")
    ignored = Ignores(
        lambda path: (tmp_path / path).read_bytes().decode() if (tmp_path / path).exists() else ""
    )

    def kept(folder):
        for item in folder.iterdir():
            if not ignored(path := str(item.relative_to(tmp_path)), item.is_dir()):
                yield from kept(item) if item.is_dir() else [path]

    ours = set(kept(tmp_path))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-zo", "--exclude-per-directory=.gitignore"], cwd=tmp_path
    )
    assert ours == set(listed.decode().split("\0")[:-1])


def test_a_pattern_made_to_backtrack_is_answered():
    ignored = Ignores(lambda _: "*a" * 100 + "b\n" + "**/a*/" * 50 + "b")
    assert not ignored("/".join(["a" * 200] * 60), False)


RULES = "# Private\n.env\n\n\nclé*\n!clé.pub\n"


@pytest.mark.parametrize(
    "saved",
    [
        *(RULES.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        RULES.replace("\n", "\r").encode(),
        RULES.replace("\n", "\r\n").encode("utf-16"),
        "clé*\n!clé.pub\n".encode() + ".env\r\n".encode("utf-16-le"),
    ],
)
def test_rules_hold_however_their_file_was_saved(saved):
    ignored = Ignores(lambda _: text_of(saved))
    assert [name for name in (".env", "clé", "clé.pub", "a.py") if ignored(name, False)] == [".env", "clé"]


@pytest.mark.parametrize("saved", [b"Icon\r\r\n", b"Icon[\r]\n"])
def test_a_cr_that_is_part_of_a_name_ends_no_line(saved):
    ignored = Ignores(lambda _: text_of(saved))
    assert ignored("Icon\r", False)
    assert not ignored("Icon", True)
