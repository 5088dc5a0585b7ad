import ssl

import pytest

from pinfold.daemon.config import BadConfig, load_to_serve
from tests.support.git_host import certify


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.toml").write_text(text)
        return load_to_serve(tmp_path / "c.toml")

    return load


@pytest.mark.parametrize("section", ["network", "builds", "gate"])
def test_an_empty_ca_file_is_refused(load, section):
    with pytest.raises(BadConfig, match=rf"{section}\.ca_file: must name a file"):
        load(f'{section}.ca_file = ""')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_guests_get_the_certificates_of_the_host_and_the_operator_and_no_key(
    load, tmp_path, monkeypatch, encoding
):
    certify(hosts := tmp_path / "host.pem")
    certify(own := tmp_path / "own.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(hosts))
    text = f"# Soci\xe9t\xe9\n{own.with_suffix('.key').read_text()}{own.read_text().strip()}"
    (saved := tmp_path / "saved.pem").write_text(text, encoding, newline="\r\n")
    assert load(f'network.ca_file = "{saved}"').network.guest_bundle == hosts.read_bytes() + own.read_bytes()
    assert load("").network.guest_bundle == hosts.read_bytes()


def test_a_ca_file_that_is_missing_binary_or_damaged_is_refused_with_the_cause(load, tmp_path):
    config = f'network.ca_file = "{(file := tmp_path / "ca.pem")}"'
    with pytest.raises(BadConfig, match=r"network\.ca_file: .* cannot be read: No such file"):
        load(config)
    certify(file)
    pem = file.read_text()
    for content in (b"", ssl.PEM_cert_to_DER_cert(pem), pem.replace("MII", "AAA").encode()):
        file.write_bytes(content)
        with pytest.raises(BadConfig, match="holds no PEM certificate, or a damaged one"):
            load(config)


def test_a_proxys_password_is_in_no_error_and_no_repr(load):
    with pytest.raises(BadConfig, match=r"network\.proxy: must be http://") as refusal:
        load('network.proxy = "socks5://u:s3cret@proxy.test"')
    config = load('network.proxy = "http://u:s3cret@proxy.test"')
    assert "s3cret" not in f"{refusal.value} {config!r} {config.network.upstream}"
