import pytest
from pydantic import ValidationError

from pinfold.daemon.config.fleet import FleetSettings, find_server


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"listen": "0.0.0.0:7422"}, "set advertise"),
        ({"listen": "[::]:7422"}, "set advertise"),
        ({"advertise": "a.example.org:7422"}, "set listen too"),
        ({"listen": "0.0.0.0:7422", "advertise": "0.0.0.0:7422"}, "no worker can dial"),
        ({"listen": "nats://a.example.org:7422"}, "no scheme"),
        ({"listen": "a.example.org"}, "host:port"),
        ({"listen": "a.example.org:0"}, "host:port"),
        ({"servers": ["*.example.org:7422"]}, "host:port"),
        ({"servers": ["a.example.org:65535"]}, "below 65535"),
        ({"servers": ["a.example.org:7422", "a.example.org:7423"]}, "a.example.org:7423 is taken"),
    ],
)
def test_an_address_that_cannot_work_is_refused_with_the_fix(settings, said):
    with pytest.raises(ValidationError, match=said):
        FleetSettings(**settings)


def test_the_daemons_server_is_one_of_the_cluster_once_and_is_dialled_on_loopback():
    settings = FleetSettings(
        listen="[::]:7000", advertise="a.example:7422", servers=["b.example:1", "A.example:7422"]
    )
    assert settings.cluster == ("a.example:7422", "b.example:1")
    assert settings.dialled_by_daemon == ("[::1]:7000", "b.example:1")


def test_a_server_that_is_too_old_is_refused(tmp_path, monkeypatch):
    (tmp_path / "nats-server").write_text("#!/bin/sh\necho nats-server: v2.9.9\n")
    (tmp_path / "nats-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"is 2\.9\.9: install nats-server 2\.9\.10 or later"):
        find_server()
