"""Clones and bundles. Each is a run, and what it makes is that run's evidence."""

from typing import Annotated

from pydantic import Field

from pinfold.protocols.api.builds import Ref, RepositoryUrl
from pinfold.protocols.model import Model, Reply

#: The names of the evidence files.
CLONE_FILE = "workspace.tar"
BUNDLE_FILE = "commits.bundle"
SUMMARY_FILE = "summary.json"

MAX_KNOWN_COMMITS = 2000
#: The most names in each list of a `BundleSummary`.
MAX_NAMES = 100

Commit = Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]


class NewClone(Model):
    repository: RepositoryUrl
    ref: Ref = Field(default="HEAD", description="What is checked out: a branch, a tag, a ref or a commit.")
    depth: int | None = Field(
        default=None, ge=1, lt=2**31, description="Clone only this many commits, and no other branch."
    )
    submodules: bool = False


class NewBundle(Model):
    ref: Ref = Field(default="HEAD", description="The ref to bundle, in the workspace's repository.")
    have: list[Commit] = Field(
        default=[],
        max_length=MAX_KNOWN_COMMITS,
        description="Commits that the caller has. They and their ancestors are left out.",
    )
    status: bool = Field(
        default=True, description="Look for uncommitted changes, which takes a copy of the whole workspace."
    )


class BundleSummary(Reply):
    """Describes a bundle. It is read from the agent's repository, so the agent controls what it says."""

    commit: Commit
    #: The uncommitted changes. None if they were not looked for, or git could not tell.
    uncommitted: list[str] | None = Field(default=None, max_length=MAX_NAMES)
    #: Branches, and `stash`, whose commits are neither in the bundle nor known to the caller.
    other_refs: list[str] = Field(default=[], max_length=MAX_NAMES)
