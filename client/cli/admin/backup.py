"""`pinfold backup` and `pinfold restore`."""

import os
import tempfile
from pathlib import Path

from pinfold.cli import terminal
from pinfold.cli.admin.daemon import StateFolder, refusals, state_folder
from pinfold.cli.terminal import Json, size
from pinfold.client import Client
from pinfold.protocols.api.secrets import command_to_set
from pinfold.protocols.problems import Problem

#: The progress line changes after this many bytes.
STEP_BYTES = 256 << 20


def backup(file: Path, as_json: Json = False) -> None:
    """Save a running daemon's data to a tar file. The file holds every tenant's data and the signing key."""
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise Problem(400, "bad_path", f"{file} cannot be a backup. Name a file in a folder that exists.")
    # Write to a draft, so that an older backup of this name is replaced only by a complete one.
    with Client() as client, tempfile.TemporaryDirectory(dir=file.parent, prefix=".pinfold-") as work:
        draft = Path(work, "backup")
        with draft.open("wb") as target, terminal.progress("Saving") as say:
            os.fchmod(target.fileno(), 0o600)
            for chunk in client.host.backup():
                target.write(chunk)
                if steps := target.tell() // STEP_BYTES:
                    say(f"Saving: {size(steps * STEP_BYTES)}")
            target.flush()
            os.fsync(target.fileno())
        draft.rename(file)
    count = file.stat().st_size
    terminal.show({"file": file, "size_bytes": count}, as_json, file=file, size=size(count))


def restore(file: Path, state_dir: StateFolder = None, as_json: Json = False) -> None:
    """Restore a backup into a state directory that has no data yet. Run this as the daemon's account."""
    from pinfold.daemon.areas.admin.backup import restore
    from pinfold.daemon.state import StateDir

    state = StateDir(state_folder(state_dir))
    with refusals(), terminal.progress("Restoring"):
        unusable = restore(file, state)
    to_set = [{"tenant": tenant, "name": name} for tenant, name in unusable]
    terminal.show({"state_dir": state.root, "secrets_to_set": to_set}, as_json, restored=state.root)
    if unusable and not as_json:
        terminal.note(
            f"A backup holds no key for secrets. Copy the old daemon's secrets.key to {state.secrets_key_file} "
            "before the start, or have each tenant set these again:"
        )
        terminal.print_table(
            ("tenant", "secret", "command"), [(t, n, command_to_set(n)) for t, n in unusable]
        )
