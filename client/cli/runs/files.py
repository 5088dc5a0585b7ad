"""Uploads a run's workspace folder, and downloads its outputs."""

import io
from pathlib import Path

from pinfold.cli import terminal
from pinfold.client import Client
from pinfold.protocols.api.runs import Run
from pinfold.protocols.problems import invalid


def upload(client: Client, folder: Path) -> str:
    """Upload a folder as a tar, and return the blob's digest. Symbolic links are not followed."""
    from pinfold.cli.packing import packed

    with packed(lambda archive: archive.add(folder.resolve(), ".")) as tar:
        return client.blobs.upload(tar).blob


def deliver(client: Client, run: Run, folder: Path | None) -> None:
    """Download a run's outputs into `folder`. The guest chose their names, so no link there is followed."""
    for missing in run.missing_outputs:
        terminal.note(f"pinfold: output {terminal.one_line(missing.path)}: {missing.detail}")
    if folder is None:
        if run.evidence:
            terminal.note(f"pinfold: the outputs are kept with {run.id}. --output-dir would download them.")
        return
    from pinfold.isolation.files.trees import BadTree, Tree

    folder.mkdir(parents=True, exist_ok=True)
    for file in run.evidence:
        content = io.BytesIO(b"".join(client.runs.evidence(run.id, file.path)))
        try:
            Tree(folder).write(file.path, content, 0o644)
        except BadTree as error:
            raise invalid("--output-dir", f"{error} The outputs are kept with {run.id}.") from None
