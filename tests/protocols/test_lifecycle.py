from pathlib import Path

from pinfold.protocols import lifecycle


def test_the_manual_shows_the_diagram_that_the_table_draws():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert f"```mermaid\n{lifecycle.diagram()}\n```" in manual
