import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import images
from tests.support.daemon import Daemon
from tests.support.git_host import git_host, private_pem

POOL = '[pools.builders]\nkinds = ["build"]\n'
SHAPES = """
[shapes.small]
vcpu = 1
memory_mb = 300
disk_mb = 2048
[shapes.cramped]
vcpu = 1
memory_mb = 300
disk_mb = 8
[shapes.narrow]
vcpu = 1
memory_mb = 300
disk_mb = 100
[shapes.standard-1]
vcpu = 1
memory_mb = 2048
disk_mb = 4000
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with git_host(tmp_path_factory.mktemp("git"), tls=True) as running:
        yield running


@pytest.fixture(scope="module")
def plain_host(tmp_path_factory):
    with git_host(tmp_path_factory.mktemp("git")) as running:
        yield running


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as running:
        running.push(images.pack({"/base": "from the registry"}, base="builtin:sh"), "base", "v1")
        yield running


@pytest.fixture(scope="module")
def daemon(host, plain_host, registry):
    """It has a TCP listener, so that a guest has an address of the API to try."""
    with Daemon(tcp=True) as own:
        token = own.write("token", "s3cret-token\n")
        credentials = ", ".join(
            f'{{tenant = "default", repository = "{host.url}/git/{name}", token_file = "{token}"}}'
            for name in ("private", "product", "library", "service")
        )
        credentials += (
            f', {{tenant = "default", repository = "{host.url}/git/lapsed", token_file = "{token}.gone"}}'
        )
        key = own.write(
            "app.pem", private_pem(rsa.generate_private_key(65537, 2048)).decode().encode("utf-16")
        )
        app = f'{{app_id = 1, installation_id = 7, private_key_file = "{key}", api_url = "{host.url}"}}'
        for name in ("Outer", "Inner"):
            credentials += (
                f', {{tenant = "default", repository = "{host.url}/git/{name}", github_app = {app}}}'
            )
        config = f"""
            {POOL}{SHAPES}
            [images]
            plain_http = ["{registry.address}"]
            [egress]
            build = ["{host.address}", "{plain_host.address}"]
            [builds]
            ca_file = "{own.write("authority.pem", host.ca_file.read_bytes())}"
            max_source_mb = 2
            credentials = [{credentials}]
        """
        own.write("pinfold.toml", config)
        yield own.start()


@pytest.fixture(scope="module")
def builder(daemon):
    """The tenant `default`. Tests share it for its layer cache."""
    return daemon.client()
