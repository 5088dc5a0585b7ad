"""Neither a start nor a stop waits for files to be deleted."""

import json
import os

import pytest

from pinfold.isolation.files import removal, safe_paths
from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, shell


def test_a_stopping_worker_gives_up_deleting(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setattr(removal, "STOP_SECONDS", -1)
    (patience := removal.Patience()).run_out()
    with pytest.raises(InterruptedError):
        safe_paths.remove(tmp_path / "a", patience.check)
    safe_paths.remove(tmp_path / "a", removal.Patience().check)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_what_an_earlier_release_left_is_deleted_while_the_daemon_serves():
    with Daemon() as daemon:
        assert daemon.start().stop() == 0
        scratch, temporary = daemon.state_dir / "scratch", daemon.state_dir / "scratch-daemon"
        record = json.loads((scratch / ".pinfold").read_text())
        del record["ids"]
        (scratch / ".pinfold").write_text(json.dumps(record))
        for folder in (guests := scratch / "sandboxes/old", transfer := temporary / "transfer"):
            folder.mkdir()
            daemon.account.give(folder)
        # Root's, so a start that had to delete it would never end well.
        (temporary / "stuck/inner").mkdir(parents=True)
        watched = os.open(guests, os.O_PATH)
        try:
            assert output(shell(daemon.start().client(), "echo served")) == "served"
            eventually(lambda: os.fstat(watched).st_nlink == 0 and not transfer.exists())
            assert "/sandboxes/stale-" in os.readlink(f"/proc/self/fd/{watched}")
        finally:
            os.close(watched)
