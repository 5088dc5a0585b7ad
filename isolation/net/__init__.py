"""Dialling, TLS trust, and HTTP/1 for guests. They need no privilege, so the daemon uses them too."""
