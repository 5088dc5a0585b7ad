import pytest

from tests.support.sandboxes import Box


@pytest.fixture
def box(client):
    return Box(client)
