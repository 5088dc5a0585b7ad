"""Real matplotlib, as an MCP client sees it."""

import base64
import io
import tarfile

import pytest

from pinfold import Sandbox
from tests.support.mcp_host import ask, connect
from tests.system.wheels import pip

pytestmark = pytest.mark.system


def install_matplotlib(box, folder):
    version = box.run_code("import sys; print('%d.%d' % sys.version_info[:2], end='')").stdout
    packages = box.run_code("import site; print(site.getsitepackages()[-1], end='')").stdout
    wanted = ("--python-version", version, "--only-binary=:all:", "matplotlib>=3.8,<4")
    pip("install", "--quiet", "--no-compile", "--target", folder, *wanted)
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.add(folder, ".", filter=lambda entry: None if "/tests" in entry.name else entry)
    box.client.sandboxes.write_tar(box.id, packages, tar.getvalue())


async def test_the_official_client_keeps_a_variable_and_receives_plots(daemon, client, tmp_path):
    async def shown(tool, **arguments):
        result = await host.call_tool(tool, arguments)
        assert not result.is_error, result
        images = [base64.b64decode(block.data) for block in result.content if block.type == "image"]
        assert all(each.startswith(b"\x89PNG") and len(each) > 2000 for each in images)
        return images

    async with connect(daemon.environment(client.link.token)) as host:
        assert "run_code" in [tool.name for tool in (await host.list_tools()).tools]
        await ask(host, "run_code", code="squares = [1, 4, 9]")
        install_matplotlib(Sandbox(client, id=client.sandboxes.list().items[0].id), tmp_path)
        assert len(await shown("run_code", code="import matplotlib.pyplot as plt; plt.plot(squares)")) == 1
        code = (
            "plt.switch_backend('agg'); plt.plot(squares); plt.show(); plt.bar(squares, squares); plt.show()"
        )
        assert len(set(await shown("run_code", code=code))) == 2
        code = "figure, axes = plt.subplots(); axes.plot(squares); figure.savefig('a.png'); figure"
        assert len(await shown("run_code", code=code)) == 1
        assert len(await shown("read_file", path="a.png")) == 1
        assert await ask(host, "run_code", code="squares") == (False, "[1, 4, 9]")
