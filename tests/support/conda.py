"""Programs from conda-forge, for when Debian's are too old. They are kept in the tests' cache."""

from tests.system.wheels import CACHE, call


def prefix(package, version):
    """The folder that holds the package and all that it needs."""
    folder = CACHE / f"{package}-{version}"
    if not (folder / "complete").exists():
        options = ("--yes", "--always-copy", "--override-channels", "--channel=conda-forge")
        call("micromamba", "create", *options, f"--prefix={folder}", f"{package}={version}")
        (folder / "complete").touch()
    return folder
