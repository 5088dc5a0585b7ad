"""A Debian 13 machine under qemu, with what most users have and CI hosts may lack: systemd and cgroup v2.

It has no network but an ssh port on the host's loopback, so each command runs in a real login session.
Its disk is built once and cached; each boot starts from that disk and leaves it unchanged. Its processor is
emulated and very slow, so the host does whatever it can: it installs the dependencies, and compiles the bytecode.

    python -m tests.system.guest 'COMMAND'

boots it, installs this checkout in /srv/checkout as a service, and runs COMMAND there as an ordinary user.
"""

import contextlib
import hashlib
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path

from tests.system.wheels import CACHE, CHECKOUT, CONSTRAINTS, build_wheel, call, pip, setup_step

SUITE, PYTHON = "trixie", "3.13"
PACKAGES = (
    "systemd-sysv,dbus-user-session,libpam-systemd,linux-image-cloud-amd64,tiny-initramfs,"
    "openssh-server,sudo,apparmor,procps,curl,crun,runc,uidmap,libseccomp2,git,python3-venv,busybox-static,"
    "nats-server,tzdata"
)
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pytest-trio"]
ROOT_SCRIPT = Path(__file__).with_name("guest_root.sh")
INSTALL = "sudo scripts/install --wheels /srv/wheels"
#: Fixed addresses let qemu use its translated code again.
FOR_SPEED = (
    "norandmaps nokaslr mitigations=off cryptomgr.notests init_on_alloc=0 audit=0 nowatchdog preempt=none "
    "hardened_usercopy=off randomize_kstack_offset=off"
)
#: On a busy host, systemd's own services may need more than its 90 s.
PATIENCE = "systemd.default_timeout_start_sec=600"
#: The tests that run inside, and what they import.
COMPILED_TESTS = ("conftest.py", "support", "isolation/worker")
#: Without a journal, and with no tables left for the guest's kernel to fill in.
EXT4 = ("-t", "ext4", "-O", "^has_journal", "-N", "200000", "-E", "lazy_itable_init=0")
BOOT_SECONDS = 600
COMMAND_SECONDS = 1500


def disk():
    """The folder that holds the guest's disk, kernel, initrd and /usr, built anew when its recipe changes."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + TEST_TOOLS
    recipe = repr((SUITE, PACKAGES, requirements, ROOT_SCRIPT.read_text(), CONSTRAINTS.read_text()))
    folder = CACHE / f"guest-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        for older in CACHE.glob("guest-*"):
            shutil.rmtree(older)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            build_disk(Path(work), requirements).rename(folder)
    return folder


def build_disk(work, requirements):
    root, wheels, built = work / "root", work / "wheels", work / "built"
    # cgroupspy is published only as source, and pip fetches for another Python only from wheels.
    pip("wheel", "-c", CONSTRAINTS, "--use-pep517", "--no-deps", "--wheel-dir", wheels, "cgroupspy")
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_17", "_2_28", "_2_34")]
    target = [f"--python-version={PYTHON}", "--only-binary=:all:", *platforms]
    pip("download", "-c", CONSTRAINTS, *target, "--find-links", wheels, "--dest", wheels, *requirements)
    call(
        *("unshare", "--mount", "--propagation=private", "mmdebstrap", "--mode=root", "--variant=apt"),
        *("--dpkgopt=force-unsafe-io", f"--include={PACKAGES}"),
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
        f"--customize-hook=copy-in {shlex.quote(str(wheels))} {shlex.quote(str(ROOT_SCRIPT))} /srv",
        f'--customize-hook=env -i PATH=/usr/sbin:/usr/bin chroot "$1" sh /srv/{ROOT_SCRIPT.name}',
        *(SUITE, root),
    )
    built.mkdir()
    call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", built / "key")
    shutil.copy(built / "key.pub", root / "etc/ssh/authorized_keys")
    shutil.copy(root / "boot/initrd", built)
    shutil.copy(next(root.glob("boot/vmlinuz-*")), built / "kernel")
    call("mke2fs", "-q", *EXT4, "-d", root, built / "disk", "32G")
    (root / "usr").rename(built / "usr")
    return built


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Guest:
    def __init__(self, key, port, work):
        self.work = work
        options = [
            "BatchMode=yes",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=ERROR",
        ]
        options += ["KexAlgorithms=curve25519-sha256", "ConnectTimeout=30"]
        # A login takes seconds, so each user keeps one. It ends with the guest.
        options += ["ControlMaster=auto", f"ControlPath={work}/%r", "ControlPersist=yes"]
        self.ssh = [
            "ssh",
            "-F",
            "none",
            "-i",
            str(key),
            "-p",
            str(port),
            *(f"-o{option}" for option in options),
        ]

    def login(self, script, user="tester"):
        """The command line that runs a shell script in that user's login session."""
        return [*self.ssh, f"{user}@127.0.0.1", f"cd /srv/checkout 2>/dev/null; set -e; {script}"]

    def run(self, script, user="tester"):
        return call(*self.login(script, user), timeout=COMMAND_SECONDS).strip()

    def attempt(self, script, user="tester"):
        """Run a script that may fail, and give its status and all of its output."""
        return subprocess.run(
            self.login(script, user),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=COMMAND_SECONDS,
        )

    def forward(self, outside, inside):
        """Make the host's address lead to the guest's. Each is host:port, or a Unix socket's path."""
        call(*self.ssh, "-O", "forward", "-L", f"{outside}:{inside}", "tester@127.0.0.1")

    def url(self, address):
        """Where the host reaches an HTTP server of the guest."""
        path = self.work / Path(address).name.replace(":", "-")
        if not path.exists():
            self.forward(path, address)
        return f"unix:{path}"

    def receive(self, folder):
        """Copy a folder's contents into the user's home."""
        call("bash", "-c", 'tar -C "$0" -c . | "$@"', folder, *self.login("tar -C ~ -x"))


def compile_for_guest(built, *paths):
    """Write bytecode beside the sources, with the guest's own Python running on the host's processor."""
    libraries = built / "usr/lib/x86_64-linux-gnu"
    python = [
        libraries / "ld-linux-x86-64.so.2",
        "--library-path",
        libraries,
        built / f"usr/bin/python{PYTHON}",
    ]
    call(*python, "-I", "-m", "compileall", "-q", "--invalidation-mode=checked-hash", *paths)


def add_bytecode(built, wheel):
    """The guest's pip compiles nothing, and installs these files like any other."""
    with tempfile.TemporaryDirectory() as work, zipfile.ZipFile(wheel, "a") as archive:
        archive.extractall(work)
        compile_for_guest(built, work)
        for file in Path(work).rglob("*.pyc"):
            archive.write(file, file.relative_to(work))


def pack_checkout(built, image):
    """Make the disk that the guest mounts on /srv. It holds this checkout's files, and its wheel."""
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work, "srv")
        (folder / "wheels").mkdir(parents=True)
        add_bytecode(built, shutil.move(build_wheel(Path(work)), folder / "wheels"))
        setup_step("copy_source", folder / "checkout")
        compile_for_guest(built, *(folder / "checkout/tests" / name for name in COMPILED_TESTS))
        call("mke2fs", "-q", *EXT4, "-d", folder, image, "1G")


@contextlib.contextmanager
def boot():
    """A running guest that holds this checkout, and has not installed it."""
    built, port = disk(), free_port()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        pack_checkout(built, work / "srv")
        command = [
            # With a plain share of the processors, it would go on long after the tests beside it.
            *("nice", "-n", "-2"),
            *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-nodefaults", "-display", "none"),
            *("-accel", "tcg", "-smp", "1", "-m", "4G", "-no-reboot", "-serial", f"file:{work}/console"),
            *("-kernel", built / "kernel", "-initrd", built / "initrd", "-device", "virtio-rng-pci"),
            *("-append", f"root=/dev/vda rw console=ttyS0 quiet panic=-1 {PATIENCE} {FOR_SPEED}"),
            *("-drive", f"file={built}/disk,format=raw,if=virtio,snapshot=on"),
            *("-drive", f"file={work}/srv,format=raw,if=virtio,snapshot=on"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
        ]
        # Where the kernel shares the processors out by session, `nice` counts only within one.
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as qemu:
            try:
                guest = Guest(built / "key", port, work)
                deadline = time.monotonic() + BOOT_SECONDS
                while guest.attempt("true").returncode:
                    alive = qemu.poll() is None and time.monotonic() < deadline
                    assert alive, f"the guest did not boot:\n{(work / 'console').read_text(errors='replace')}"
                    time.sleep(1)
                guest.run("sudo mount /dev/vdb /srv")
                yield guest
            finally:
                if qemu.poll() is not None:
                    console = (work / "console").read_text(errors="replace")
                    print(f"qemu ended with status {qemu.returncode}:\n{console[-8000:]}", file=sys.stderr)
                qemu.kill()


if __name__ == "__main__":
    with boot() as guest:
        print(f"To log in meanwhile: {shlex.join(guest.ssh)} tester@127.0.0.1", flush=True)
        # The command runs even if the service fails to start, since that may be what it is to look into.
        script = f"{INSTALL} || true; PATH=/opt/pinfold/bin:$PATH; {' '.join(sys.argv[1:])}"
        sys.exit(subprocess.call(guest.login(script)))
