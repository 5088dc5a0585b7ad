import random
import subprocess

from pinfold.protocols.workspace.ignores import Ignores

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
