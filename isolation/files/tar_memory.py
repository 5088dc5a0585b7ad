"""The one use of tarfile's internals. Before Python 3.13 it has no public way to stream without remembering."""

import tarfile


def forget_entries(archive: tarfile.TarFile) -> None:
    """Clear the headers and global keys that tarfile keeps, whose number a guest chooses. Call it after each entry."""
    archive.members.clear()  # type: ignore[attr-defined]
    archive.pax_headers = {}  # Go's reader ignores the global keys too.
