"""Applies a session's patch to the user's folder. It refuses the same files that a mirror would."""

import os
import subprocess
import tempfile
from pathlib import Path

from pinfold.cli.sessions.folder import Folder
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.workspace import mirroring, patches
from pinfold.protocols.workspace.privacy import Privacy


def _git_apply(root: Path, patch: bytes, failure: str, *options: str) -> bytes:
    # Below a repository's top, git skips the patch's paths in silence. And its settings and attributes
    # would convert bytes that the patch has exactly as they are on disk. So it is given none of these.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    with tempfile.TemporaryDirectory() as store:

        def git(*words: str, stdin: bytes = b"") -> bytes:
            command = ["git", f"--git-dir={store}", "--work-tree=.", *words]
            try:
                done = subprocess.run(command, cwd=root, env=env, input=stdin, capture_output=True)
            except FileNotFoundError:
                raise Problem(422, "git_missing", "git is not on PATH; install it") from None
            if done.returncode:
                raise Problem(409, "git_failed", f"{failure}\n{done.stderr.decode(errors='replace').strip()}")
            return done.stdout

        git("init", "--template=", "--object-format=sha1")
        Path(store, "info").mkdir()
        Path(store, "info/attributes").write_text("* -text -ident -working-tree-encoding\n")
        return git("-c", "core.fileMode=true", "apply", "--whitespace=nowarn", *options, stdin=patch)


def apply_patch(patch: bytes, root: Path, privacy: Privacy | None = None) -> tuple[list[str], dict[str, str]]:
    """Apply the patch. Return the changed paths, and the paths that were left out, each with the reason."""
    if not root.is_dir():
        raise invalid("FOLDER", f"{root} is not a folder")
    if not patch:
        return [], {}
    rows = _git_apply(root, patch, "Nothing was changed, since git cannot read the patch:", "--numstat", "-z")
    paths = [os.fsdecode(row.split(b"\t", 2)[2]) for row in rows.split(b"\0")[:-1]]
    parts = list(zip(paths, patches.parts(patch), strict=True))
    folder = Folder(root, privacy)
    folder.listing()
    ignored = folder.ignored_among(paths)
    left_out = {}
    for path, part in parts:
        if why := mirroring.refusal(path, patches.LINK if patches.makes_link(part) else None):
            left_out[path] = why
        elif path in ignored:
            left_out[path] = "git ignores it here, or did during the session"
    if wanted := b"".join(part for path, part in parts if path not in left_out):
        misfit = (
            f"Nothing was changed, since {root} is not as it was when the session opened. Perhaps it has the "
            "changes already. To merge by hand, take `pinfold session patch` or `pinfold session workspace`."
        )
        _git_apply(root, wanted, misfit, "--check")
        _git_apply(root, wanted, f"Only some of the changes may have reached {root}:")
    return [path for path in dict.fromkeys(paths) if path not in left_out], left_out
