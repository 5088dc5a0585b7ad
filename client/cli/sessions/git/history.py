"""Copies a folder's git history for a sandbox. The copy is a new repository, with only what this module puts in it."""

import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from pinfold.cli.sessions.git.command import Git, joined
from pinfold.protocols.problems import invalid

#: These settings say how files on disk relate to committed ones. Without them, every file could look changed.
_CARRIED = ("core.autocrlf", "core.eol", "core.filemode", "core.symlinks")
_SUBMODULE = "160000"
#: The copy is made without the user's config, which has already let git read the repository.
_UPLOAD_PACK = "--upload-pack=git -c 'safe.directory=*' upload-pack"
#: A reflog would name the user's folder and host.
_NO_REFLOG = ("-c", "core.logAllRefUpdates=false")


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


class History:
    """The checked-out branch with its tags, and the index. Raises Problem unless `root` is a repository's top."""

    def __init__(self, root: Path, depth: int | None = None) -> None:
        self._git = git = Git(root)
        self._depth = depth
        #: Notes to show the user once the history is sent.
        self.notes: list[str] = []
        top = Path(git.run("rev-parse", "--show-toplevel", failure=f"--git needs a repository at {root}:"))
        if not top.samefile(root):
            why = f"{root} is inside the repository {top}, whose history has files from outside that folder"
            raise invalid("--git", f"{why}. Give {top} as the workspace")
        promisors = git.ask("config", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$")
        if promisors and depth is None:
            self._depth = 1
            self.notes.append("This is a partial clone, so only its newest commit was sent.")

    def append_to(self, tar: IO[bytes]) -> None:
        """Add a `.git` folder to `tar`, an uncompressed archive of the folder's files."""
        with tempfile.TemporaryDirectory(prefix="pinfold-history-") as folder:
            env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
            copy = Git(Path(folder), env | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"})
            self._begin(copy)
            self._copy_commits(copy)
            submodules = self._copy_index(copy)
            tar.seek(0)
            with tarfile.open(fileobj=tar, mode="a", encoding="utf-8") as archive:
                archive.add(copy.folder / ".git", ".git", filter=_anonymous)
                # Without its folder, a submodule that is not checked out would look deleted.
                for path in submodules:
                    archive.add(folder, path, recursive=False, filter=_anonymous)

    def _begin(self, copy: Git) -> None:
        hash_name = self._git.run("rev-parse", "--show-object-format")
        copy.run("init", "--quiet", "--template=", f"--object-format={hash_name}")
        # `init` describes the disk that it ran on, which is not the sandbox's.
        for key in ("core.ignorecase", "core.precomposeunicode", *_CARRIED):
            copy.ask("config", "--unset", key)
        for key in _CARRIED:
            if value := self._git.ask("config", "--get", key):
                copy.run("config", key, value)

    def _copy_commits(self, copy: Git) -> None:
        git, store = self._git, copy.folder / ".git"
        branch, head = git.ask("symbolic-ref", "--quiet", "HEAD"), git.commit("HEAD")
        if head:
            merging = git.path("MERGE_HEAD")
            commits = [head, *(merging.read_text().split() if merging.exists() else ())]
            # Only a commit that is fetched into a ref brings its tags along.
            refs = {f"refs/pinfold/{number}": commit for number, commit in enumerate(commits)}
            options = [
                "--quiet",
                "--keep",
                "--no-auto-gc",
                "--no-write-fetch-head",
                "--no-recurse-submodules",
            ]
            options += [_UPLOAD_PACK, f"--depth={self._depth}" if self._depth else "--update-shallow"]
            wanted = [f"{commit}:{ref}" for ref, commit in refs.items()]
            failure = (
                "git cannot read the history. A partial clone must have every file of its newest commit."
            )
            copy.run("fetch", *options, str(git.folder.absolute()), *wanted, failure=failure)
            changes = [f"delete {ref}" for ref in refs] + ([f"create {branch} {head}"] if branch else [])
            copy.run(*_NO_REFLOG, "update-ref", "--stdin", stdin=joined(changes))
            for name in ("MERGE_HEAD", "MERGE_MSG") if merging.exists() else ():
                if git.path(name).exists():
                    (store / name).write_bytes(git.path(name).read_bytes())
        (store / "HEAD").write_bytes(os.fsencode(f"ref: {branch}\n" if branch else f"{head}\n"))

    def _copy_index(self, copy: Git) -> list[str]:
        """Copy the index, and return the submodules' folders."""
        git = self._git
        # `git add --intent-to-add` stages no content, so such a file arrives as an untracked one.
        intended = set(git.items("diff-files", "--diff-filter=A", "--name-only", "--ignore-submodules", "-z"))
        rows, blobs, files, submodules, unwatched = [], set(), set(), [], set()
        for row in git.items("ls-files", "--stage", "-v", "-z"):
            details, _, path = row.partition("\t")
            tag, mode, name, stage = details.split()
            if path in intended:
                continue
            rows.append(f"{mode} {name} {stage}\t{path}")
            if mode == _SUBMODULE:
                submodules.append(path)
                continue
            blobs.add(name)
            if stage == "0":
                files.add(path)
                # The user told git not to watch it, or its name is not UTF-8 and so it was not uploaded.
                if tag != "H" or path.encode(errors="replace").decode() != path:
                    unwatched.add(path)
        self._copy_blobs(copy, blobs)
        copy.run("update-index", "-z", "--index-info", stdin=joined(rows, "\0"))
        unwatched |= self._filtered(files)
        copy.run("update-index", "--skip-worktree", "-z", "--stdin", stdin=joined(unwatched, "\0"))
        return [p for p in submodules if (git.folder / p).is_dir() and not (git.folder / p).is_symlink()]

    def _copy_blobs(self, copy: Git, names: set[str]) -> None:
        found = copy.run("cat-file", "--batch-check", stdin=joined(names)).splitlines()
        if missing := [row.split()[0] for row in found if row.endswith(" missing")]:
            alternates = copy.path("objects/info/alternates")
            alternates.write_bytes(os.fsencode(self._git.path("objects")))
            copy.run("pack-objects", "--quiet", ".git/objects/pack/pack", stdin=joined(missing))
            alternates.unlink()

    def _filtered(self, paths: set[str]) -> set[str]:
        """Return the paths that a filter such as Git LFS converts.

        The sandbox lacks the filter, so a commit there would store the large or decrypted file.
        """
        keys = self._git.ask("config", "--name-only", "--get-regexp", r"^filter\..*\.(clean|process)$")
        if not keys:
            return set()
        filters = {key.partition(".")[2].rpartition(".")[0] for key in keys.splitlines()}
        fields = self._git.items("check-attr", "-z", "--stdin", "filter", stdin=joined(paths, "\0"))
        found = {path for path, name in zip(fields[::3], fields[2::3], strict=True) if name in filters}
        if found:
            self.notes.append(
                f"The agent cannot commit changes to files that have a filter, such as {min(found)}."
            )
        return found
