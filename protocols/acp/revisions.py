"""How a harness moves forward: what a new release inherits, and when a profile may be patched."""

from collections.abc import Mapping
from typing import Any

from pinfold.protocols.api.harnesses import NewRelease, Profile, ProfilePatch, Release, Revision
from pinfold.protocols.problems import Problem


def inherit(current: Release, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the next release's fields. What is not given is inherited, so a new image drops no capability."""
    fields = current.model_dump(mode="json", include=set(NewRelease.model_fields))
    return fields | {"model_wires": [dialect.value for dialect in current.dialects]} | dict(given)


def expect_version(profile: Profile, expected: int) -> None:
    if profile.version != expected:
        raise Problem(
            409,
            "version_conflict",
            f"Profile {profile.name!r} is at version {profile.version}, not {expected}. Review it with "
            f"`pinfold harness show {profile.name}`, then pass --expected-version {profile.version}.",
        )


def revise(profile: Profile, patch: ProfilePatch, now: str) -> Revision:
    """Apply a patch, which always makes a new, unverified version. Even a rollback is verified again."""
    expect_version(profile, patch.expected_version)
    return Revision(
        version=profile.version + 1,
        release=patch.release or profile.release,
        driver=patch.driver or profile.driver,
        configuration=profile.configuration if patch.configuration is None else patch.configuration,
        revised_at=now,
    )
