"""The one use of tarfile's internals. Before Python 3.13 it has no public way to stream without remembering."""

import tarfile


def forget_entries(archive: tarfile.TarFile) -> None:
    """Call this after each entry. tarfile would keep every header and global key, and a guest chooses how many."""
    archive.members.clear()  # type: ignore[attr-defined]
    archive.pax_headers = {}  # Go's reader ignores the global keys too.
