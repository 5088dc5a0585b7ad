"""`[builds] buildah`, and the syntax that needs it."""

import pytest

from tests.daemon.areas.builds.conftest import POOL
from tests.daemon.areas.builds.test_workflow import build, built, log
from tests.support import conda
from tests.support.images import output

pytestmark = pytest.mark.system

VERSION = "1.43.0"
MODERN = """\
FROM builtin:python AS first
COPY <<note /
from a here-document
note
RUN <<EOF
word=expanded
echo "$word by the shell" > /made
EOF
FROM builtin:python
COPY --link --from=first /note /made /
USER 1000
RUN echo $((6 * 7)) > /dev/stderr
"""


@pytest.fixture
def newer():
    """Debian's newer builds need a newer C library than Debian 12 has."""
    return conda.prefix("buildah", VERSION) / "bin/buildah"


def test_a_newer_buildah_builds_here_documents_and_linked_copies(start_daemon, newer):
    client = start_daemon(f'{POOL}[builds]\nbuildah = "{newer}"').client()
    made = built(client, MODERN)
    assert "42" in log(client, made).splitlines()
    assert (
        output(client, made.image, "cat", "/note", "/made") == "from a here-document\nexpanded by the shell\n"
    )
    failure = build(client, "FROM localhost/none\nRUN --mount=type=secret,id=a,env=A true").failure
    assert (failure.code, f"has buildah {VERSION}" in failure.detail) == ("buildah_too_old", True)


def test_a_script_in_place_of_buildah_fails_builds_with_the_settings_name(start_daemon):
    client = start_daemon(f'{POOL}[builds]\nbuildah = "/usr/bin/ldd"').client()
    assert "[builds] buildah" in build(client, "FROM scratch").failure.detail
