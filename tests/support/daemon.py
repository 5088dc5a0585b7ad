"""A real daemon for tests and benchmarks: its own process, state directory, socket and, if need be, account."""

import os
import pwd
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from pinfold import Client
from pinfold.isolation.linux import cgroups, hierarchy
from tests.support import prepared_state

LAUNCHER = str(Path(sys.executable).with_name("pinfold"))
ACCOUNT = "pinfold-test"
#: For workers that stand for other hosts. Each has subordinate ids of its own.
WORKER_ACCOUNTS = tuple(f"{ACCOUNT}-{number}" for number in (1, 2, 3))
START_SECONDS = 120


def eventually(look, seconds=60):
    """The first true value that `look` gives."""
    start = time.monotonic()
    while not (found := look()):
        waited = time.monotonic() - start
        assert waited < seconds, "it never happened"
        # A look may cost as much as a request, which would slow down what is waited for.
        time.sleep(min(max(0.02, waited / 20), 0.2))
    return found


class Account:
    """Whom a process runs as. Root hands the unprivileged account a cgroup beneath the tests' own."""

    def __init__(self, root=False, name=ACCOUNT):
        self.switch = os.geteuid() == 0 and not root
        entry = pwd.getpwnam(name) if self.switch else pwd.getpwuid(os.geteuid())
        self.uid, self.gid = entry.pw_uid, entry.pw_gid
        self.cgroups = []
        own = hierarchy.current()
        self.delegated = own.version == 2 and self.switch
        if own.version == 1 and os.geteuid() == 0:
            cgroup = f"pinfold-test-{secrets.token_hex(4)}"
            self.cgroups = sorted({folder / cgroup for folder in own.own.values()})
            for folder in self.cgroups:
                folder.mkdir()
                for path in (folder, folder / "tasks", folder / "cgroup.procs"):
                    self.give(path)

    def give(self, path):
        os.chown(path, self.uid, self.gid)

    def command(self, *argv):
        """`argv`, to be run as this account in its cgroup."""
        argv = list(map(str, argv))
        if self.switch:
            argv = ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", "--clear-groups", *argv]
        if self.delegated:
            # On v2 only systemd may hand out a cgroup.
            script = f'chown -R {self.uid} "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"; exec "$@"'
            return [
                "systemd-run",
                "--scope",
                "-q",
                "--collect",
                "-pDelegate=yes",
                "sh",
                "-c",
                script,
                "-",
                *argv,
            ]
        join = "".join(f"echo $$ > {folder}/cgroup.procs && " for folder in self.cgroups)
        return ["sh", "-c", join + 'exec "$@"', "-", *argv]

    def close(self):
        for folder in self.cgroups:
            cgroups.destroy(str(folder))


class Endpoint:
    """A daemon that is running already."""

    def __init__(self, url, token):
        self.url, self.token = url, token
        self._stack = ExitStack()

    def client(self, token=None):
        """By default, the operator's."""
        return self._stack.enter_context(Client(self.url, token or self.token))

    def tenant(self, name=None, **settings):
        """A client of a new tenant. `client.link.token` is its token."""
        with Client(self.url, self.token) as operator:
            made = operator.tenants.create({"name": name or f"t{secrets.token_hex(6)}", **settings})
        return self.client(made.token)

    def http(self, token=None):
        """For raw requests. `token=False` sends none."""
        path = self.url.removeprefix("unix:") if self.url.startswith("unix:") else None
        client = httpx.Client(
            base_url="http://pinfold" if path else self.url,
            transport=httpx.HTTPTransport(uds=path, verify=False),
            headers={} if token is False else {"Authorization": f"Bearer {token or self.token}"},
            timeout=120,
            trust_env=False,
        )
        self._stack.callback(client.close)
        return client

    def environment(self, token=None):
        return os.environ | {"PINFOLD_URL": self.url, "PINFOLD_TOKEN": token or self.token}

    def cli(self, *arguments, token=None, env=None, **options):
        """Run the real command line against this daemon, and give the finished process."""
        options = {"capture_output": True, "text": True, "timeout": 240} | options
        return subprocess.run(
            [LAUNCHER, *map(str, arguments)], env=self.environment(token) | (env or {}), **options
        )

    def close(self):
        self._stack.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Daemon(Endpoint):
    """Runs unprivileged unless `root`. It cannot read pytest's `tmp_path`, so give it files with `write`.

    Unless `fresh`, an empty state directory is given builtin:python at the first start. Its files are hard
    links that other daemons share, so a test that writes to them must ask for a fresh state.
    """

    def __init__(self, config="", *, root=False, env=None, tcp=False, fresh=False):
        # Not /tmp, which may be memory.
        self.folder = Path(tempfile.mkdtemp(prefix="pinfold-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.state_dir = self.folder / "state"
        super().__init__(f"unix:{self.folder}/socket/api", None)
        self.account = Account(root)
        for folder in (self.state_dir, self.folder / "socket"):
            folder.mkdir()
            self.account.give(folder)
        self.config = self.write("pinfold.toml", config)
        self.listen = ["127.0.0.1:0"] if tcp else [self.url]
        self.env = env or {}
        self.process = None
        self._faults = []
        self._root, self._fresh = root, fresh

    def write(self, name, content):
        """A file that the daemon can read."""
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o644)
        return path

    def command(self):
        listen = [f"--listen={address}" for address in self.listen]
        return self.account.command(
            LAUNCHER, "serve", "--config", self.config, "--state-dir", self.state_dir, *listen
        )

    def cgroup(self, controller):
        """The folder beneath which the running daemon makes its cgroups."""
        found = hierarchy.locate(
            *(
                Path(f"/proc/{pid}/{name}").read_text()
                for pid, name in ((self.process.pid, "cgroup"), ("self", "mountinfo"))
            )
        )
        return found.own[controller].parent if found.version == 2 else found.own[controller]

    def log(self):
        """Of the latest start."""
        return (self.folder / "log").read_text(errors="replace")

    def _logged_faults(self):
        lines = self.log().splitlines() if self.process else []
        return [line.replace("\\n", "\n") for line in lines if "traceback=" in line]

    @contextmanager
    def _prepare_state(self):
        with Daemon(root=self._root, fresh=True) as first:
            assert first.start().client().images.get("builtin:python").state == "available"
            assert first.stop() == 0
            yield first.state_dir

    def _seed(self):
        # Only root can copy what subordinate ids own.
        cache = os.environ.get("PINFOLD_TEST_CACHE")
        if cache and os.geteuid() == 0 and not any(self.state_dir.iterdir()):
            prepared_state.copy_into(self.state_dir, Path(cache), self.account, self._prepare_state)

    def start(self):
        if self.process is None and not self._fresh:
            self._seed()
        self._faults += self._logged_faults()
        with (self.folder / "log").open("wb") as log:
            env = os.environ | {"HOME": str(self.folder)} | self.env
            self.process = subprocess.Popen(
                self.command(), stdin=subprocess.DEVNULL, stderr=log, env=env, cwd="/"
            )
        eventually(lambda: "message=ready" in self.log() or self.process.poll() is not None, START_SECONDS)
        assert self.process.poll() is None, self.log()
        self.url = re.search(r'urls="?([^\s"]+)', self.log())[1]
        self.listen[0] = re.sub("^https?://", "", self.url)
        self.token = (self.state_dir / "admin.token").read_text().strip()
        return self

    def stop(self, number=signal.SIGTERM):
        """Gives the exit status."""
        self.process.send_signal(number)
        return self.process.wait(START_SECONDS)

    def kill(self):
        """The daemon alone. Its worker and guests go on."""
        self.stop(signal.SIGKILL)

    def restart(self):
        """With `pinfold restart`."""
        done = self.cli("restart")
        assert done.returncode == 0, done.stderr

    def worker_pid(self):
        """None if no worker is running."""
        with suppress(FileNotFoundError, ValueError, ProcessLookupError):
            pid = int((self.state_dir / "worker.lock").read_text())
            if os.fsencode(self.state_dir) in Path(f"/proc/{pid}/cmdline").read_bytes():
                return pid
        return None

    def kill_worker(self):
        if pid := self.worker_pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            eventually(lambda: self.worker_pid() != pid)

    def reload(self, config):
        """Replace the config file and send SIGHUP. Gives whether the daemon took it."""
        before = len(self.log())
        self.write("pinfold.toml", config)
        self.process.send_signal(signal.SIGHUP)
        return "not reloaded" not in eventually(lambda: re.search(".*reloaded.*", self.log()[before:]))[0]

    def close(self):
        super().close()
        if self.process is not None:
            with suppress(subprocess.TimeoutExpired):
                self.process.terminate()
                self.process.wait(1)
            self.kill()
            self.kill_worker()
        faults = self._faults + self._logged_faults()
        if os.geteuid() != 0 and (self.state_dir / "data").exists():
            subprocess.run(
                [LAUNCHER, "reset", "--state-dir", self.state_dir], check=True, capture_output=True
            )
        self.account.close()
        shutil.rmtree(self.folder)
        assert not faults, "the daemon logged a fault:\n" + "\n".join(faults[:3])


class Offline(Daemon):
    """It has a network namespace of its own, with only loopback and `ADDRESS`, so it can reach nothing."""

    ADDRESS = "192.0.2.1"

    def command(self):
        network = f'ip link set lo up && ip address add {self.ADDRESS} dev lo && exec "$@"'
        return ["unshare", "--net", "sh", "-c", network, "-", *super().command()]

    def beside(self, *argv):
        """`argv`, to be run in that namespace."""
        return ["nsenter", f"--net=/proc/{self.process.pid}/ns/net", *map(str, argv)]
