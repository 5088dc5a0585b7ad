"""Google's Gemini CLI, fetched with npm and set up as its recipe does. It runs only in a sandbox."""

import gzip
import re
from pathlib import Path

from tests.support import npm
from tests.support.images import pack

RECIPE = Path(__file__).parents[2] / "examples/agents/gemini"
SHA512 = "xPmxRGr5Aur4/Kru8qdLNYxpXgc68UcHeQiu4Kt96HqH+5SMU32ND66tZCtgTkYeCC2uKrGP6MzIepOk/yl5ww=="
TERMS = {"entrypoint": "node", "args": ["/package/bundle/gemini.js", "--acp"], "model_wires": ["gemini"]}


def image():
    dockerfile = (RECIPE / "Dockerfile").read_text()
    package = npm.fetch(re.search(r"@google/gemini-cli@\S+", dockerfile)[0], SHA512)
    files = {to: RECIPE / name for name, to in re.findall(r"^COPY (\S+) (\S+)$", dockerfile, re.M)}
    environment = ["PATH=/usr/bin", *" ".join(re.findall(r"^ENV (.*)", dockerfile, re.M)).split()]
    return pack(
        files, base="builtin:node", layers=[gzip.decompress(package)], compression="", Env=environment
    )
