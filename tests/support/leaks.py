"""What a daemon and its worker hold of the host, for tests and benchmarks that look for leaks."""

import json
import os
import re
from pathlib import Path

from pinfold.daemon.state import StateDir
from pinfold.isolation.linux.bootstrap import RECORD


def _cgroups(daemon):
    roots = json.loads((daemon.state_dir / "scratch" / RECORD).read_text())["cgroups"]
    return [
        Path(top, name)
        for root in roots
        for top, names, _ in os.walk(root)
        for name in names
        if name.startswith("box_")
    ]


def resident_mb(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def memory_mb(daemon, field="VmRSS"):
    """Of the daemon and its worker together."""
    return sum(resident_mb(pid, field) for pid in (daemon.process.pid, daemon.worker_pid()))


def _children(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}").glob("task/*")
        for child in _read(task / "children").split()
    ]


def sandboxes(daemon):
    """Counts that are all zero when the daemon has no sandbox, spares included."""
    return {
        "cgroups": len(_cgroups(daemon)),
        "folders": len(os.listdir(daemon.state_dir / "scratch/sandboxes")),
        # Zombies too: each pins a dying memory cgroup.
        "children": len(_children(daemon.worker_pid())),
    }


def strays(daemon):
    """Counts that are all zero when the daemon is idle, whatever died before."""
    return {
        "dead workers": len(set(_children(daemon.process.pid)) - {daemon.worker_pid()}),
        "temporary files": len(os.listdir(StateDir(daemon.state_dir, None).temporary)),
    }


def holdings(daemon):
    """Counts that must not grow with the number of runs."""
    own, workers = (Path(f"/proc/{pid}") for pid in (daemon.process.pid, daemon.worker_pid()))
    # Each line is a user id, a reference count, and then that user's keys.
    keys = re.findall(r"^ *\d+: +\d+ (\d+)/", _read("/proc/key-users"), re.M)
    return {
        "fds": len(os.listdir(own / "fd")) + len(os.listdir(workers / "fd")),
        "mounts": len(_read(workers / "mountinfo").splitlines()),
        "keyrings": sum(map(int, keys)),
    }


def _read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""
