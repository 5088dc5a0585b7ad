"""Safe paths and archives. They need no privilege, so the daemon and the client use them too."""
