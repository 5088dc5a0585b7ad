"""Clones and bundles. Each is a run, and what it makes is that run's evidence."""

from typing import Annotated

from pydantic import Field

from pinfold.protocols.api.builds import Ref, RepositoryUrl
from pinfold.protocols.model import Model, Reply

#: The names of the evidence.
CLONE_FILE = "workspace.tar"
BUNDLE_FILE = "commits.bundle"
SUMMARY_FILE = "summary.json"

MAX_KNOWN_COMMITS = 2000
#: In each list of a summary.
MAX_NAMES = 100

Commit = Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]


class NewClone(Model):
    repository: RepositoryUrl
    ref: Ref = Field(default="HEAD", description="What is checked out: a branch, a tag, a ref or a commit.")
    depth: int | None = Field(
        default=None, ge=1, lt=2**31, description="Only so many commits, and no other branch."
    )
    submodules: bool = False


class NewBundle(Model):
    ref: Ref = Field(default="HEAD", description="In the workspace's repository.")
    have: list[Commit] = Field(
        default=[], max_length=MAX_KNOWN_COMMITS, description="These and their ancestors are left out."
    )
    status: bool = Field(
        default=True, description="Look for uncommitted changes, which takes a copy of the whole workspace."
    )


class BundleSummary(Reply):
    """It is read from the agent's repository, so it is the agent's word."""

    commit: Commit
    #: None if they were not looked for, or git could not tell.
    uncommitted: list[str] | None = Field(default=None, max_length=MAX_NAMES)
    #: Branches, and `stash`, whose commits are neither in the bundle nor known to the caller.
    other_refs: list[str] = Field(default=[], max_length=MAX_NAMES)
