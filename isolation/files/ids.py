"""How user and group ids look from the daemon's user namespace.

There, 0 is the daemon's own account and 1 to 65,536 are its subordinate ids. Every sandbox maps its
own 0 to 65,535 onto those, so no guest id is ever the daemon's.
"""

GUEST_IDS = 65536
FIRST_GUEST_ID = 1
NOBODY = 65534


def host_id(guest_id: int) -> int:
    """The owner to give a file so that a guest sees `guest_id`. An id out of range becomes nobody."""
    return FIRST_GUEST_ID + (guest_id if 0 <= guest_id < GUEST_IDS else NOBODY)
