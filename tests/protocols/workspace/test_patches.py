import os
import random
import subprocess

from pinfold.protocols.workspace.patches import EXECUTABLE, FILE, LINK, Version, diff

NAMES = ["plain", "with space", 'q"uote\\', "é\t\n", os.fsdecode(b"\xff"), "deep/er"]


def read(path):
    if path.is_symlink():
        return Version(LINK, os.fsencode(os.readlink(path)))
    if path.exists():
        return Version(EXECUTABLE if path.stat().st_mode & 0o100 else FILE, path.read_bytes())
    return None


def test_git_applies_random_patches_to_give_the_new_files(tmp_path):
    chance = random.Random(7)

    def version(lines):
        lines = list(lines)
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(lines) + 1)
            lines[at : at + chance.randrange(3)] = chance.choices([b"\n", b"-- x\n", b"y\r\n", b"\r"], k=2)
        text = b"".join(lines) + chance.choice([b"", b"", b"no newline"])
        others = [
            None,
            Version(LINK, b"to%d" % chance.randrange(3)),
            Version(FILE, b"\0" + chance.randbytes(150)),
        ]
        return chance.choice(
            [*others, Version(FILE, b""), Version(EXECUTABLE, text), *[Version(FILE, text)] * 5]
        )

    patch, wanted = b"", {}
    for case in range(400):
        name = f"{case}{chance.choice(NAMES)}"
        lines = [b"%d\n" % chance.randrange(40) for _ in range(chance.randrange(40))]
        old, wanted[name] = version(lines), version(lines)
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if old and old.mode == LINK:
            path.symlink_to(old.content.decode())
        elif old:
            path.write_bytes(old.content)
            path.chmod(int(old.mode[3:], 8))
        patch += b"".join(diff(name, old, wanted[name]))
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=tmp_path, check=True)
    assert {name: read(tmp_path / name) for name in wanted} == wanted


def test_two_edits_far_apart_give_two_small_hunks():
    old = b"".join(b"line %d\n" % n for n in range(50_000))
    new = old.replace(b"line 10\n", b"ten\n").replace(b"line 49000\n", b"")
    patch = b"".join(diff("f", Version(FILE, old), Version(FILE, new)))
    assert (patch.count(b"@@ -"), patch.count(b"\n")) == (2, 21)
