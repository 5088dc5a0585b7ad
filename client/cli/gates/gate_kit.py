"""`pinfold gate kit`."""

import difflib
import hashlib
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.terminal import Json
from pinfold.protocols.api.gates import MAX_ROUND
from pinfold.protocols.gate.rounds import CHECKS_FOLDER
from pinfold.protocols.problems import invalid

KIT = Path(__file__).parents[2] / "kit"
LIBRARY = ("README.md", "entry.mjs", "harness.mjs", "live.mjs", "xml.mjs")
WORKFLOW = "pinfold-gate.yml"


def _state(target: Path, content: bytes) -> str:
    if not target.exists():
        return "wrote"
    # Git on Windows checks text out with CRLF, and commits it as it was.
    return "same" if target.read_bytes().replace(b"\r\n", b"\n") == content else "differs"


def _show_difference(path: str, target: Path, content: bytes) -> None:
    yours, ours = (data.decode(errors="replace").splitlines() for data in (target.read_bytes(), content))
    terminal.note(
        "\n".join([f"DIFFERS: {path}", *difflib.unified_diff(yours, ours, "yours", "kit", lineterm="")])
    )


def kit(
    round: Annotated[int, typer.Option(min=0, max=MAX_ROUND)],
    repo: Annotated[Path, typer.Option(metavar="DIR", help="The repository's root.")] = Path(),
    workflow: Annotated[
        bool, typer.Option("--workflow", help="Also write a workflow for a self-hosted runner.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
    as_json: Json = False,
) -> None:
    """Write the check kit into a round's lib/ folder."""
    sources = {f"{CHECKS_FOLDER}/round-{round}/lib/{name}": name for name in LIBRARY}
    if workflow:
        sources[f".github/workflows/{WORKFLOW}"] = WORKFLOW
    contents = {path: (KIT / name).read_bytes() for path, name in sources.items()}
    root = repo.resolve(strict=True)
    if not (root / ".git").exists() and (
        top := next((p for p in root.parents if (p / ".git").exists()), None)
    ):
        raise invalid("--repo", f"checks are read only from the repository's root; give --repo {top}")
    if linked := next((path for path in contents if (root / path).resolve() != root / path), None):
        raise invalid(linked, "is reached through a link, which could lead anywhere; remove the link")
    states = {path: _state(root / path, content) for path, content in contents.items()}
    if not force and (differing := [path for path, state in states.items() if state == "differs"]):
        for path in differing:
            _show_difference(path, root / path, contents[path])
        terminal.note("Nothing was written. --force overwrites these files.")
        if as_json:
            terminal.print_json({"differs": differing})
        raise typer.Exit(1)
    rows = []
    for path, content in contents.items():
        if changed := states[path] != "same":
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
        rows.append(
            {
                "sha256": hashlib.sha256(content).hexdigest(),
                "state": "wrote" if changed else "same",
                "path": path,
            }
        )
    if as_json:
        return terminal.print_json({"files": rows})
    for row in rows:
        print(f"{row['sha256']}  {row['state']} {row['path']}")
