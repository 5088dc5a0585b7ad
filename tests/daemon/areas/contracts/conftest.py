import json
import shutil
from pathlib import Path

import pytest

from pinfold.packages import package_request, read_package

EXAMPLES = Path(__file__).parents[4] / "examples" / "checkers"


class Package:
    """A copy of an example, to change and upload."""

    def __init__(self, folder):
        self.folder = folder
        self.document = json.loads((folder / "verifier-contract.json").read_text())

    def save(self):
        (self.folder / "verifier-contract.json").write_text(json.dumps(self.document))
        return self.folder

    def request(self, client):
        return package_request(read_package(self.save()), client.blobs.upload)

    def upload(self, client, wait=120):
        return client.contracts.upload(self.request(client), wait=wait)


@pytest.fixture
def example(tmp_path):
    return lambda name: Package(shutil.copytree(EXAMPLES / name, tmp_path / name))
