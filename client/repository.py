"""What a gate takes from a git repository. Only commits are read, never the working copy."""

import io
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.api.gates import GateRequest
from pinfold.protocols.gate.packages import PACKAGE_FILES
from pinfold.protocols.gate.rounds import CHECKS_FOLDER, round_numbers
from pinfold.protocols.problems import Problem


@dataclass(frozen=True, slots=True)
class Revision:
    """An entry's commit and tree, and whether its checks differ from the base's."""

    commit: str
    tree: str
    checks_touched: bool


def _refusal(code: str, detail: str) -> Problem:
    return Problem(422, code, detail)


class _Repository:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Move to the repository's top, since paths are relative to it.
        self._folder /= self._git("rev-parse", "--show-cdup").stdout.decode().strip()

    def _git(
        self, *arguments: str, stdin: bytes = b"", stdout: IO[bytes] | None = None, answers: bool = False
    ) -> subprocess.CompletedProcess[bytes]:
        """Run git, and raise Problem if it fails. With `answers`, exit status 1 means "no" and is not a failure."""
        command = ["git", "-C", str(self._folder), *arguments]
        try:
            done = subprocess.run(
                command, input=stdin, stdout=stdout or subprocess.PIPE, stderr=subprocess.PIPE
            )
        except FileNotFoundError:
            raise _refusal("git_missing", "git is not on PATH; install it") from None
        if done.returncode not in (0, int(answers)):
            why = done.stderr.decode(errors="replace").strip()
            raise _refusal("git_failed", f"git {arguments[0]} failed in {self._folder} (see --repo): {why}")
        return done

    def commit(self, name: str) -> str:
        arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        if not (found := self._git(*arguments, answers=True).stdout):
            raise _refusal("unknown_commit", f"{name!r} is not a commit here; check the name, or fetch it")
        return found.decode().strip()

    def revision(self, name: str, base: str) -> Revision:
        commit = self.commit(name)
        if self._git("merge-base", "--is-ancestor", base, commit, answers=True).returncode:
            raise _refusal(
                "not_a_descendant",
                f"{name} {commit[:10]} does not build on the base {base[:10]}; "
                "rebase it, or fetch the whole history if this clone is shallow",
            )
        tree = self._git("rev-parse", f"{commit}^{{tree}}").stdout.decode().strip()
        # Spelled out, since the entry's own .gitmodules could otherwise hide a submodule from the diff.
        diff = ("diff-tree", "-r", "--name-only", "--ignore-submodules=none", base, commit)
        return Revision(commit, tree, bool(self._git(*diff, "--", CHECKS_FOLDER).stdout))

    def base_files(self, base: str) -> dict[str, bytes]:
        """Read the base's checks and package files exactly as stored. `git archive` would apply attributes to them."""
        listing = self._git("ls-tree", "-r", "-z", base, "--", CHECKS_FOLDER, *PACKAGE_FILES).stdout
        objects = {}
        for line in listing.split(b"\0")[:-1]:
            details, _, path = line.partition(b"\t")
            _, kind, object_id = details.split()
            if kind != b"blob" or (name := path.decode(errors="replace")).encode() != path:
                raise _refusal("bad_checks", f"{path!r} in the base is a submodule or is not named in UTF-8")
            objects[name] = object_id
        if not any(name.startswith(f"{CHECKS_FOLDER}/") for name in objects):
            raise _refusal(
                "no_checks", f"the base {base[:10]} has no checks under {CHECKS_FOLDER}; commit them first"
            )
        batch = io.BytesIO(self._git("cat-file", "--batch", stdin=b"\n".join(objects.values())).stdout)
        files = {}
        for name in objects:
            if not (size := batch.readline().split()[-1]).isdigit():
                raise _refusal("git_failed", f"this clone lacks the content of {name}; fetch it")
            files[name] = batch.read(int(size) + 1)[:-1]
        return files

    def archive(self, commit: str, out: IO[bytes]) -> None:
        self._git("archive", "--format=tar", commit, stdout=out)


def _tar_of(files: dict[str, bytes]) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", encoding="utf-8") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return out.getvalue()


class Entry:
    """A commit, and the base whose checks judge it. The constructor raises Problem if either is unusable."""

    def __init__(self, folder: Path, base: str, commit: str = "HEAD") -> None:
        self._repository = _Repository(folder)
        self._base = self._repository.commit(base)
        with ThreadPoolExecutor(1) as beside:
            base_files = beside.submit(self._repository.base_files, self._base)
            self._revision = self._repository.revision(commit, self._base)
        self._base_files = base_files.result()
        self.newest_round = max(round_numbers(self._base_files), default=0)

    def request(
        self, upload: Callable[[IO[bytes]], StoredBlob], project: str, round: int, image: str | None = None
    ) -> GateRequest:
        """The body for `client.gates.submit`. `upload` is `client.blobs.upload`."""
        with tempfile.TemporaryFile() as archive, ThreadPoolExecutor(1) as beside:
            base_tar = beside.submit(upload, io.BytesIO(_tar_of(self._base_files)))
            self._repository.archive(self._revision.commit, archive)
            archive.seek(0)
            entry_tar = upload(archive).blob
        return GateRequest(
            project=project,
            round=round,
            base=self._base,
            commit=self._revision.commit,
            tree=self._revision.tree,
            checks_touched=self._revision.checks_touched,
            entry_tar=entry_tar,
            base_tar=base_tar.result().blob,
            image=image,
        )
