"""The root of a sandbox with the profile DEV: an overlay whose upper folder holds all that the guest changes."""

import os
import sys
from itertools import accumulate
from pathlib import Path

from pinfold.isolation.files.ids import host_id
from pinfold.isolation.images import layer
from pinfold.isolation.linux import accounts, rootfs
from pinfold.isolation.linux.accounts import Account, Login
from pinfold.isolation.linux.rootfs import Root
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.protocols.worker.facts import TreeSize
from pinfold.protocols.worker.specs import GIVEN, GUEST_HOME, SandboxSpec, StoredBlob

_ROOT = Account(0, 0)
#: Users are looked up on the event loop, so only this much of each table is read.
MAX_TABLE_BYTES = 64 * 1024
MAX_TABLE_LINES = 1000


def _head(lines: list[bytes]) -> list[bytes]:
    sizes = accumulate(map(len, lines[:MAX_TABLE_LINES]))
    return [line for line, size in zip(lines, sizes, strict=False) if size <= MAX_TABLE_BYTES]


class WritableRoot:
    def __init__(self, root: Root, upper: str, work: str, spec: SandboxSpec) -> None:
        self._root = root
        self._upper = Path(upper)
        self._work = work
        self._spec = spec
        self._image_login: tuple[str | None, Login | None] | None = None
        #: The device that the guest sees its new files on.
        self.device = 0

    def login(self, named: str | None) -> Login | None:
        """Look a user up in the guest's own passwd and group files, as they are now."""
        named = named or self._spec.login
        if os.path.lexists(f"{self._upper}/etc"):
            return self._look_up(named)
        # The guest has changed nothing there, so the last answer holds.
        if self._image_login is None or self._image_login[0] != named:
            self._image_login = named, self._look_up(named)
        return self._image_login[1]

    def _look_up(self, named: str | None) -> Login | None:
        own = self._root.key.image.account
        passwd, group = map(_head, self._tables())
        if not named and own:
            found = accounts.login(str(own.user), passwd, group)
            return found and Login(own, found.name, found.home)
        return accounts.login(named or "0", passwd, group)

    def _tables(self) -> tuple[list[bytes], list[bytes]]:
        layers = self._root.top, self._upper
        return accounts.read_lines(layers, "etc/passwd"), accounts.read_lines(layers, "etc/group")

    def fill(self, blobs: LocalBlobs) -> None:
        """Fill the upper folder, from a saved root if there is one. Blocks."""
        if self._spec.saved_root:
            with blobs.open(StoredBlob(self._spec.saved_root)) as saved:
                layer.unpack(saved, self._upper, TreeSize(sys.maxsize, sys.maxsize))  # type: ignore[arg-type]
            return
        found = self.login(None)
        is_new = self._spec.login and (found is None or found.home == GUEST_HOME)
        if is_new:
            self._add_user(self._spec.login or "")
        login = self.login(None)
        account = login.account if login else _ROOT
        self._make("tmp", _ROOT, 0o1777)
        self._make("workspace", account, 0o755)
        if is_new:
            self._make("home", _ROOT, 0o755)
            self._make(f"home/{self._spec.login}", account, 0o755)

    def _add_user(self, name: str) -> None:
        self._make("etc", _ROOT, 0o755)
        tables = self._tables()
        for file, lines in zip(("passwd", "group"), accounts.with_home(name, *tables), strict=True):
            (self._upper / "etc" / file).write_bytes(b"\n".join([*lines, b""]))
            self._own(f"etc/{file}", _ROOT, 0o644)

    def _make(self, path: str, account: Account, mode: int) -> None:
        (self._upper / path).mkdir()
        self._own(path, account, mode)

    def _own(self, path: str, account: Account, mode: int) -> None:
        os.chown(self._upper / path, host_id(account.user), host_id(account.group))
        os.chmod(self._upper / path, mode)

    def mount(self, point: Path) -> None:
        rootfs.overlay(point, self._root.layers, (str(self._upper), self._work))

    def find_device(self, point: Path) -> None:
        """Find the device of new files, with a probe beneath a mount point, where no guest or layer sees it."""
        (probe := point / GIVEN.path.lstrip("/") / "probe").touch()
        self.device = probe.stat().st_dev
