"""The seam between the daemon, which owns records, and a worker, which owns sandboxes.

Only values and byte streams cross it: no host path, no host id, and no fact as prose. This package is between
those two processes alone, and changes with `wire.VERSION`. It is no interface for other programs.
"""
