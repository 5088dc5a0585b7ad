import pytest

from pinfold.cli.admin.worker_run import read_join_file
from pinfold.protocols.fleet.authority import Authority

TOKEN = Authority(bytes(32)).join_token("wrk_1", "one", ("daemon.example.org:7422",))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_join_file_may_be_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "join").write_text(f"{TOKEN.encode()}\n", encoding, newline="\r\n")
    assert read_join_file(path) == TOKEN
