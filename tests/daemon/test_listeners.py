import pytest

from pinfold.daemon.config.host import ServerSettings
from pinfold.daemon.listeners import tls_context
from pinfold.daemon.state import CannotStart
from tests.support.git_host import certify


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A certificate and its key."""
    certify(path := tmp_path_factory.mktemp("tls") / "good.pem")
    return path


@pytest.mark.parametrize("key", ["tls_certificate", "tls_key"])
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path, text: path.write_text(text, "utf-16"), "is in UTF-16"),
        (lambda path, text: path.write_text(text, newline="\r"), "ends its lines with CR"),
        (lambda path, text: path.write_bytes(b"0\x82\x01\x00"), "is not PEM"),
        (lambda path, text: None, "cannot be read: No such file"),
    ],
)
def test_a_tls_file_that_cannot_be_loaded_is_named_with_the_cause(pem, tmp_path, key, save, cause):
    save(bad := tmp_path / "bad.pem", pem.read_text())
    with pytest.raises(CannotStart, match=f"server.{key}: {bad} {cause}"):
        tls_context(ServerSettings(**{"tls_certificate": pem, "tls_key": pem, key: bad}), [])


def test_a_byte_order_mark_that_hides_the_key_is_named(pem, tmp_path):
    (saved := tmp_path / "saved.pem").write_text(pem.read_text(), "utf-8-sig")
    with pytest.raises(CannotStart, match="begins with a byte order mark"):
        tls_context(ServerSettings(tls_certificate=saved, tls_key=saved), [])
