"""`[fleet]`: the NATS servers through which workers on other hosts join."""

import os
import re
import shutil
import subprocess
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from pinfold.protocols.addresses import join_endpoint, split_endpoint
from pinfold.protocols.fleet.nodes import route_address
from pinfold.protocols.model import Model

OLDEST_SERVER = (2, 9, 10)
MAX_SERVERS = 16
#: For each wildcard address, the loopback address at which the daemon dials its own server.
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _check_listen(address: str) -> str:
    try:
        host, port = split_endpoint(address)
    except ValueError:
        host = "*"
    if "*" in host:
        raise ValueError("must be host:port with no scheme, such as daemon.example.org:7422")
    if port == 65535:
        raise ValueError("must have a port below 65535, since a cluster also uses the next one")
    return join_endpoint(host, port)


def _check_dialled(address: str) -> str:
    host, _ = split_endpoint(address := _check_listen(address))
    if host in _LOOPBACK_OF:
        raise ValueError(f"no worker can dial {host}; give a name or an address of that host")
    return address


Dialled = Annotated[str, AfterValidator(_check_dialled)]


class FleetSettings(Model):
    #: The address at which the daemon runs its own server.
    listen: Annotated[str, AfterValidator(_check_listen)] | None = None
    #: Where workers dial that server. By default, `listen`.
    advertise: Dialled | None = None
    #: The servers that the operator runs. With `listen`, they and the daemon's are one cluster.
    servers: tuple[Dialled, ...] = Field(default=(), max_length=MAX_SERVERS)

    @model_validator(mode="after")
    def _workers_can_dial(self) -> Self:
        if self.advertise and not self.listen:
            raise ValueError("advertise is the address of the daemon's own server, so set listen too")
        if self.listen and not self.advertise and split_endpoint(self.listen)[0] in _LOOPBACK_OF:
            raise ValueError(f"no worker can dial {self.listen}; set advertise to this host's name and port")
        if clash := set(self.cluster) & set(map(route_address, self.cluster)):
            raise ValueError(f"a server also uses the port after its own, so {min(clash)} is taken")
        return self

    @property
    def own_server(self) -> str | None:
        """The address at which workers dial the daemon's own server, if it has one."""
        return self.advertise or self.listen

    @property
    def other_servers(self) -> tuple[str, ...]:
        return tuple(server for server in dict.fromkeys(self.servers) if server != self.own_server)

    @property
    def cluster(self) -> tuple[str, ...]:
        """The addresses at which workers dial all the servers. Empty if there is no fleet."""
        return (self.own_server, *self.other_servers) if self.own_server else self.other_servers

    @property
    def dialled_by_daemon(self) -> tuple[str, ...]:
        if self.listen is None:
            return self.other_servers
        host, port = split_endpoint(self.listen)
        return (join_endpoint(_LOOPBACK_OF.get(host, host), port), *self.other_servers)


def find_server() -> tuple[str, str]:
    """The path and the version of nats-server. Raises ValueError with the cause and the fix."""
    oldest = ".".join(map(str, OLDEST_SERVER))
    fix = f"install nats-server {oldest} or later; on Debian and Ubuntu, with `sudo apt install nats-server`"
    # Debian puts it where only root's PATH looks.
    program = shutil.which("nats-server", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
    if program is None:
        raise ValueError(f"there is no nats-server on this host: {fix}")
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"{program} does not run ({error}): {fix}") from None
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", said)
    if version is None or tuple(map(int, version.groups())) < OLDEST_SERVER:
        raise ValueError(f"{program} is {version[0] if version else 'of no known version'}: {fix}")
    return program, version[0]
