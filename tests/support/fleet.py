"""A daemon, three NATS servers and workers, as on hosts of their own.

The daemon and the servers share one private network namespace, which has a bridge. Each worker has another, with a
cable to that bridge, and an account of its own. Nothing in them can reach this machine's network.
"""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import leaks
from tests.support.daemon import WORKER_ACCOUNTS, Daemon, eventually
from tests.support.nats import Node
from tests.support.remote_worker import WorkerHost

HUB = "192.0.2.1"
#: The daemon runs the first itself.
SERVERS = [f"{HUB}:{port}" for port in (7422, 7424, 7426)]
CONFIG = f"""
[fleet]
listen = "{SERVERS[0]}"
servers = {SERVERS[1:]}

[scheduler]
local_worker = false
cpu_overcommit = 16
"""
#: A time namespace moves every clock but the wall's, so this is preloaded to move that one.
_WALL_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && clock == CLOCK_REALTIME) now->tv_sec += 3600;
    return failed;
}
time_t time(time_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return out ? *out = now.tv_sec : now.tv_sec;
}
"""


class Namespace:
    """Of the network. It lasts until it is closed, or the tests die."""

    def __init__(self):
        script = "ip link set lo up && echo && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "no network namespace can be made"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def ip(self, *commands):
        subprocess.run([*self.enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self):
        self._holder.communicate()


class Fleet(Daemon):
    """`settings` are lines of `[scheduler]`."""

    def __init__(self, settings=""):
        super().__init__(CONFIG + settings)
        self._parts = ExitStack()
        self.hub = self._namespace()
        self.hub.ip("link add name hub type bridge", f"address add {HUB}/24 dev hub", "link set hub up")
        #: The servers that the daemon does not run.
        self.nodes = []
        self.workers = {}

    def _namespace(self):
        self._parts.callback((namespace := Namespace()).close)
        return namespace

    def command(self):
        return [*self.hub.enter, *super().command()]

    def _an_hour_ahead(self):
        library = self.folder / "clock.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=_WALL_CLOCK.encode(), check=True
        )
        return ["unshare", "--time", "--monotonic=3600", "--boottime=3600", "env", f"LD_PRELOAD={library}"]

    def prepare(self, *names):
        """Start everything. The clocks of a worker named `ahead` are an hour ahead of all others."""
        self.operator = self.start().client()
        for server, files in self.operator.workers.server_files().servers.items():
            (folder := self.folder / server).mkdir()
            for name, text in files.items():
                (folder / name).write_text(text)
            self.nodes.append(node := Node(folder, self.hub.enter))
            self._parts.callback(node.kill)
            node.start()
        for number, name in enumerate(names, 2):
            own, prefix = self._namespace(), self._an_hour_ahead() if name == "ahead" else []
            self.hub.ip(
                f"link add name {name} type veth peer name cable netns {own.pid}",
                f"link set dev {name} master hub up",
            )
            own.ip(f"address add 192.0.2.{number}/24 dev cable", "link set dev cable up")
            join = self.operator.workers.add({"name": name, "trusted": True}).join
            host = WorkerHost(join, prefix=[*own.enter, *prefix], account=WORKER_ACCOUNTS[len(self.workers)])
            self.workers[name] = self._parts.enter_context(host)
        self.await_workers()
        return self

    def configure(self, settings):
        assert self.reload(CONFIG + settings)

    def state_of(self, name):
        return self.operator.workers.get(name).state

    def await_workers(self):
        def all_are_in_contact():
            for host in self.workers.values():
                assert host.process.poll() is None, host.log()
            return all(self.state_of(name) != "away" for name in self.workers)

        eventually(all_are_in_contact, 120)

    # Faults

    @contextmanager
    def cut(self, name):
        """Its packets vanish, and neither side is told."""
        self.hub.ip(f"link set dev {name} nomaster")
        try:
            yield
        finally:
            self.hub.ip(f"link set dev {name} master hub")

    @contextmanager
    def frozen(self, name):
        """Its guests go on."""
        self.workers[name].signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.workers[name].signal(signal.SIGCONT)

    @contextmanager
    def killed(self, name):
        self.workers[name].kill()
        try:
            yield
        finally:
            self.workers[name].start()

    def own_node(self):
        """The process id of the daemon's server, once it has one."""

        def find():
            listing = subprocess.run(
                ["ps", "-opid=,comm=", f"--ppid={self.process.pid}"], capture_output=True
            )
            return [int(line.split()[0]) for line in listing.stdout.splitlines() if b"nats-server" in line]

        return eventually(find)[0]

    def kill_own_node(self):
        os.kill(pid := self.own_node(), signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{pid}").exists())

    def leftovers(self):
        """What the workers hold of sandboxes, spares included. Empty if they hold nothing."""
        return {
            (name, kind): count
            for name, host in self.workers.items()
            for kind, count in leaks.sandboxes(host).items()
            if count
        }

    def close(self):
        logs = [host.log() for host in self.workers.values()]
        with self._parts:
            super().close()
        assert not [log for log in logs if "Traceback" in log]
