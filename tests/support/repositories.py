"""Git repositories for gates."""

import json
import os
import subprocess
from pathlib import Path

from pinfold.repository import Entry
from tests.support.daemon import LAUNCHER

EXAMPLE = Path(__file__).parents[2] / "examples" / "gate"


class Repository:
    def __init__(self, folder):
        self.folder = folder
        if not folder.exists():
            folder.mkdir()
            self.git("init", "--quiet")

    @classmethod
    def example(cls, folder):
        env = os.environ | {"PATH": f"{Path(LAUNCHER).parent}:{os.environ['PATH']}"}
        subprocess.run(
            ["sh", EXAMPLE / "make-repo.sh", folder], check=True, env=env, stdout=subprocess.DEVNULL
        )
        return cls(folder)

    def git(self, *arguments):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *who, *arguments], cwd=self.folder, text=True).strip()

    def commit(self, files):
        """A dict is written as JSON, and a Path as a link to it. Gives the commit's id."""
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content))
        self.git("add", "--all", "--force")
        self.git("commit", "--quiet", "--allow-empty", "-m", "A commit")
        return self.git("rev-parse", "HEAD")

    def submit(self, client, base, round=1, commit="HEAD", wait=240):
        request = Entry(self.folder, base, commit).request(client.blobs.upload, "test", round)
        return client.gates.submit(request, wait=wait)


def round_of(script, number=1, **fields):
    """The files of a round whose check is a CommonJS script. It calls `report({name: passed})`."""
    folder = f".launchpad/checks/round-{number}"
    prelude = """
        const fs = require("fs"), cp = require("child_process");
        const report = (results) => fs.writeFileSync(process.env.LAUNCHPAD_GATE_OUT, JSON.stringify({
          tests: Object.entries(results).map(([name, ok]) => ({ name, status: ok ? "passed" : "failed" })) }));
    """
    return {
        f"{folder}/check.json": {"run": f"node {folder}/run.cjs", **fields},
        f"{folder}/run.cjs": prelude + script,
    }
