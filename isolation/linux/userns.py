"""The daemon's own user and mount namespace. ids.py says how ids look from inside it."""

import errno
import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pinfold.isolation.files.ids import FIRST_GUEST_ID, GUEST_IDS
from pinfold.isolation.linux import syscalls
from pinfold.isolation.linux.errors import UnsupportedHost

#: The first id for a root that has no subordinate ids: above what useradd and systemd hand out, and below 2**31.
ROOT_RANGE = 0x7000_0000
#: Where useradd starts handing out ranges.
FIRST_SUBORDINATE_ID = 100_000

APPARMOR_FIX = (
    "Load the profile etc/apparmor.d/pinfold, which allows them for Pinfold alone: `sudo scripts/install` "
    "does so for the service, and `scripts/demo` offers it for a checkout."
)


@dataclass(frozen=True, slots=True)
class IdMap:
    uid: int
    gid: int
    first_subuid: int
    first_subgid: int

    @property
    def rootless(self) -> bool:
        return self.uid != 0


def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _ranges(file: Path) -> list[tuple[str, int, int]]:
    lines = file.read_text(errors="replace").splitlines() if file.exists() else []
    rows = [line.strip().split(":") for line in lines]
    return [(row[0], int(row[1]), int(row[2])) for row in rows if len(row) == 3 and _numbers(row[1:])]


def _numbers(words: list[str]) -> bool:
    return all(word.isdecimal() for word in words)


def first_subordinate(file: Path, uid: int) -> int:
    name, ranges = _account(uid), _ranges(file)
    for owner, first, count in ranges:
        if owner in (name, str(uid)) and count >= GUEST_IDS:
            return first
    if uid == 0:
        return ROOT_RANGE
    free = max([FIRST_SUBORDINATE_ID, *(first + count for _, first, count in ranges)])
    span = f"{free}-{free + GUEST_IDS - 1}"
    raise UnsupportedHost(
        f"{file} gives {name} no range of {GUEST_IDS} subordinate ids, which guests run as.",
        f"Run: sudo usermod --add-subuids {span} --add-subgids {span} {name}",
    )


def id_map() -> IdMap:
    uid = os.geteuid()
    firsts = [first_subordinate(Path(file), uid) for file in ("/etc/subuid", "/etc/subgid")]
    if uid != 0 and not (shutil.which("newuidmap") and shutil.which("newgidmap")):
        raise UnsupportedHost(
            "newuidmap and newgidmap are not installed.", "Run: sudo apt-get install uidmap"
        )
    return IdMap(uid, os.getegid(), *firsts)


def _setting(name: str, root: Path) -> str | None:
    with suppress(OSError):
        return (root / name.replace(".", "/")).read_text().strip()
    return None


def apparmor_restricts(root: Path = Path("/proc")) -> bool:
    """Whether this process is under a profile, or under Ubuntu's restriction on those that have none."""
    label = _setting("self.attr.apparmor.current", root) or ""
    restricted = _setting("sys.kernel.apparmor_restrict_unprivileged_userns", root) == "1"
    return label.endswith("(enforce)") or (restricted and label == "unconfined")


def explain_refusal(refusal: OSError, root: Path = Path("/proc")) -> UnsupportedHost:
    """The likeliest reason why this process could not set up its namespaces."""
    error = refusal.strerror or str(refusal)
    # Of the reasons for which unshare fails, only a security module's is EACCES.
    if refusal.errno == errno.EACCES or apparmor_restricts(root):
        return UnsupportedHost(f"AppArmor forbids unprivileged user namespaces ({error}).", APPARMOR_FIX)
    for name, value in (("user.max_user_namespaces", 65536), ("kernel.unprivileged_userns_clone", 1)):
        if _setting(f"sys.{name}", root) == "0":
            return UnsupportedHost(
                f"User namespaces are turned off ({error}).",
                f"Run `sudo sysctl {name}={value}`, and keep the setting in /etc/sysctl.d.",
            )
    if "NoNewPrivs:\t1" in (_setting("self.status", root) or ""):
        return UnsupportedHost(
            f"NoNewPrivileges is set, so newuidmap cannot map subordinate ids ({error}).",
            "Remove it from the unit, with the settings that imply it: SystemCallFilter, Restrict*, "
            "ProtectKernel*, PrivateDevices and LockPersonality. systemd/pinfold.service shows what works.",
        )
    return UnsupportedHost(
        f"The daemon could not set up its user namespace ({error}).",
        "Check /etc/subuid and /etc/subgid, and that newuidmap is setuid root. "
        "A container that holds the daemon must allow user namespaces and mounts.",
    )


def _write_maps(pid: int, ids: IdMap) -> None:
    for kind, own, first in (("uid", ids.uid, ids.first_subuid), ("gid", ids.gid, ids.first_subgid)):
        rows = f"0 {own} 1\n{FIRST_GUEST_ID} {first} {GUEST_IDS}\n"
        if ids.rootless:
            done = subprocess.run([f"new{kind}map", str(pid), *rows.split()], capture_output=True, text=True)
            if done.returncode:
                raise OSError(done.stderr.strip())
        else:
            Path(f"/proc/{pid}/{kind}_map").write_text(rows)


def enter(ids: IdMap) -> None:
    """Enter new user and mount namespaces. A child stays outside to map the ids, as only an outsider can map many."""
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError("a process can enter a user namespace only before it starts a thread")
    pid = os.getpid()
    go_reader, go_writer = os.pipe()
    answer_reader, answer_writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(go_writer)
            if os.read(go_reader, 1):
                _write_maps(pid, ids)
        except OSError as error:
            os.write(answer_writer, str(error).encode())
        finally:
            os._exit(0)
    os.close(go_reader)
    os.close(answer_writer)
    try:
        with open(answer_reader) as answer:
            with open(go_writer, "wb") as go:
                syscalls.unshare(syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS)
                go.write(b"!")
            if failure := answer.read():
                raise OSError(errno.EPERM, failure)
        # The host's unmounts still arrive, so the daemon keeps no removed disk busy. Nothing goes back.
        syscalls.mount("", Path("/"), flags=syscalls.MS_REC | syscalls.MS_SLAVE)
    except OSError as error:
        raise explain_refusal(error) from error
    finally:
        os.waitpid(child, 0)
