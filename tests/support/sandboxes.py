"""A kept sandbox whose id need not be given to each call."""

from functools import partial

import pytest

from pinfold import Problem

LIMITS = {"memory_mb": 128, "disk_mb": 64}


class Box:
    def __init__(self, client, **request):
        self.client = client
        created = client.sandboxes.create({"limits": LIMITS} | request, wait=60)
        assert created.state == "running", created
        self.id = created.id

    def __getattr__(self, name):
        return partial(getattr(self.client.sandboxes, name), self.id)

    def run(self, script, **fields):
        return self.exec({"command": ["sh", "-c", script], **fields})

    def sh(self, script, **fields):
        """What it prints. It must succeed."""
        result = self.run(script, **fields)
        assert result.passed, result
        return result.stdout.text.strip()

    def python(self, code, **fields):
        return self.code({"code": code, **fields})

    def spawn(self, script, **fields):
        return self.start({"command": ["sh", "-c", script], **fields}).id

    def read(self, path, **options):
        return b"".join(self.read_file(path, **options))


def refusal(call, *arguments, **options):
    with pytest.raises(Problem) as refused:
        list(call(*arguments, **options))  # A stream asks only when it is read.
    return refused.value.status, refused.value.code
