"""The commands that the manual shows work as written. CONTRIBUTING.md says how they are marked."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def blocks(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```$", page.read_text(), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_a_pages_commands_succeed(page, start_daemon, tmp_path):
    daemon = start_daemon("\n".join(blocks(page, "toml test")), tcp=True)
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    env = daemon.environment() | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
    }
    argv = ["bash", "-e", "-x", "-o", "pipefail", "-c", "\n".join(blocks(page, "sh"))]
    done = subprocess.run(
        argv, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere_and_the_readme_lists_every_page():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    ]
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), (page.name, link)
        assert not anchor or anchor in anchors(target), (page.name, link)
    assert set(PAGES[1:]) <= {CHECKOUT / link for page, link in links if page == PAGES[0]}
